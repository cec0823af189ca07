"""After an exception at an evaluation's last batch, the unit's next evaluation returns without a step."""

import contextlib

import torch
from torchtnt.framework.auto_unit import AutoUnit
from torchtnt.framework.evaluate import evaluate


class Unit(AutoUnit):
    def configure_optimizers_and_lr_scheduler(self, module):
        return torch.optim.SGD(module.parameters()), None

    def compute_loss(self, state, data):
        seen.append(1 / data)
        return torch.zeros(()), None


seen = []
unit = Unit(module=torch.nn.Linear(1, 1), device=torch.device("cpu"))
with contextlib.suppress(ZeroDivisionError):
    evaluate(unit, [0])
evaluate(unit, [1, 1, 1])

print(f"an evaluation after a failed one: expected 3 steps, seen {len(seen)}")
assert seen == []

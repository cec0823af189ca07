"""Training puts a frozen part in training mode, and a failed evaluation leaves the module in eval mode."""

import contextlib

import torch
from torchtnt.framework.auto_unit import AutoUnit
from torchtnt.framework.evaluate import evaluate
from torchtnt.framework.train import train


class Unit(AutoUnit):
    def configure_optimizers_and_lr_scheduler(self, module):
        return torch.optim.SGD(module.parameters()), None

    def compute_loss(self, state, data):
        self.part_was_training = self.module[1].training
        if data == "broken":
            raise ValueError
        return self.module(torch.ones(1)).sum(), None


model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout().eval())
unit = Unit(module=model, device=torch.device("cpu"))
train(unit, [0], max_epochs=1)
thawed = unit.part_was_training
with contextlib.suppress(ValueError):
    evaluate(unit, ["broken"])
print(f"a part that was put in eval mode: expected training=False in the step, seen {thawed}")
print(f"after a failed evaluation: expected training=True, seen {model.training}")
assert (thawed, model.training) == (True, False)

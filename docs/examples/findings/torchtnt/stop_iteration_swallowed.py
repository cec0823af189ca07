"""A `StopIteration` from a step is taken for the end of the data."""

import torch
from torchtnt.framework.auto_unit import AutoUnit
from torchtnt.framework.train import train


class Unit(AutoUnit):
    def configure_optimizers_and_lr_scheduler(self, module):
        return torch.optim.SGD(module.parameters()), None

    def compute_loss(self, state, data):
        if data == 1:
            next(iter([]))
        return self.module(torch.ones(1)).sum(), None


unit = Unit(module=torch.nn.Linear(1, 1), device=torch.device("cpu"))
train(unit, range(3), max_epochs=1)
steps = unit.train_progress.num_steps_completed
print(f"expected an exception, seen a normal return after {steps} of 3 steps")
assert steps == 1

"""An empty loader, or a generator that one epoch spends, ends in a normal return."""

import torch
from torchtnt.framework.auto_unit import AutoUnit
from torchtnt.framework.train import train


class Unit(AutoUnit):
    def configure_optimizers_and_lr_scheduler(self, module):
        return torch.optim.SGD(module.parameters()), None

    def compute_loss(self, state, data):
        return self.module(torch.ones(1)).sum(), None


def steps(data):
    unit = Unit(module=torch.nn.Linear(1, 1), device=torch.device("cpu"))
    train(unit, data, max_epochs=2)
    return unit.train_progress.num_steps_completed


empty, spent = steps([]), steps(iter(range(3)))
print(f"an empty loader: expected an error, seen a normal return after {empty} steps")
print(f"2 epochs on a generator of 3 batches: expected an error, seen a normal return after {spent} steps")
assert (empty, spent) == (0, 3)

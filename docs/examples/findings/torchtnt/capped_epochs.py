"""With `max_steps_per_epoch`, the batch that `AutoUnit` fetched ahead opens the next epoch."""

import torch
from torchtnt.framework.auto_unit import AutoUnit
from torchtnt.framework.train import train


class Unit(AutoUnit):
    def configure_optimizers_and_lr_scheduler(self, module):
        return torch.optim.SGD(module.parameters()), None

    def compute_loss(self, state, data):
        self.batches.append(data)
        return self.module(torch.ones(1)).sum(), None


def batches(length, cap):
    unit = Unit(module=torch.nn.Linear(1, 1), device=torch.device("cpu"))
    unit.batches = []
    train(unit, range(length), max_epochs=2, max_steps_per_epoch=cap)
    return unit.batches


control, below, equal = batches(3, None), batches(4, 2), batches(3, 3)
print(f"control, 3 batches and no cap: expected [0, 1, 2, 0, 1, 2], seen {control}")
print(f"4 batches, a cap of 2: expected [0, 1, 0, 1] or [0, 1, 2, 3], seen {below}")
print(f"3 batches, a cap of 3: expected [0, 1, 2, 0, 1, 2], seen {equal}")
assert (control, below, equal) == ([0, 1, 2, 0, 1, 2], [0, 1, 2, 0], [0, 1, 2])

"""Resumed after `max_steps` ended a run inside an epoch, the unit leaves out the rest of that epoch."""

import tempfile

import torch
from torchtnt.framework.auto_unit import AutoUnit
from torchtnt.framework.callbacks.dcp_saver import DistributedCheckpointSaver
from torchtnt.framework.train import train


class Unit(AutoUnit):
    def configure_optimizers_and_lr_scheduler(self, module):
        return torch.optim.SGD(module.parameters(), momentum=0.5), None

    def compute_loss(self, state, data):
        return self.module.weight.sum(), None


def new_unit(**options):
    return Unit(module=torch.nn.Linear(1, 1, bias=False), device=torch.device("cpu"), **options)


with tempfile.TemporaryDirectory() as folder:
    train(new_unit(), range(5), max_steps=1, callbacks=[DistributedCheckpointSaver(folder)])
    unit = new_unit()
    DistributedCheckpointSaver.restore_from_latest(folder, unit)
    train(unit, range(5), max_epochs=2)

print(f"two epochs of five batches: expected 10 steps, seen {unit.train_progress.num_steps_completed}")
assert unit.train_progress.num_steps_completed == 6

"""A checkpoint from before the first update lacks the optimizer state that restoring it asks for."""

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
    saver = DistributedCheckpointSaver(folder)
    train(new_unit(gradient_accumulation_steps=2), range(4), max_steps=1, callbacks=[saver])
    try:
        seen = DistributedCheckpointSaver.restore_from_latest(folder, new_unit(gradient_accumulation_steps=2))
    except BaseException as error:  # torch's own is no `Exception`.
        seen = type(error).__name__

print(f"expected a restored unit, seen {seen}")
assert seen == "CheckpointException"

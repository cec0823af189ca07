"""Resumed inside an epoch, a loader without state gives the whole epoch again while the counters go on."""

import tempfile
from pathlib import Path

import torch
from torchtnt.framework.auto_unit import AutoUnit
from torchtnt.framework.callbacks.dcp_saver import DistributedCheckpointSaver
from torchtnt.framework.train import train


class Unit(AutoUnit):
    def __init__(self, **options):
        super().__init__(module=torch.nn.Linear(1, 1), device=torch.device("cpu"), **options)
        self.seen = []

    def configure_optimizers_and_lr_scheduler(self, module):
        return torch.optim.SGD(module.parameters()), None

    def compute_loss(self, state, data):
        self.seen.append(int(data))
        return self.module(torch.ones(1)).sum(), None


with tempfile.TemporaryDirectory() as folder:
    train(
        Unit(),
        torch.arange(4),
        max_epochs=1,
        callbacks=[DistributedCheckpointSaver(folder, save_every_n_train_steps=2)],
    )
    resumed, loader = Unit(), torch.arange(4)
    DistributedCheckpointSaver.restore(str(next(Path(folder).glob("epoch_0*step_2"))), resumed, train_dataloader=loader)
    train(resumed, loader, max_epochs=1)

print(f"resumed after 2 of 4 batches: expected [2, 3], seen {resumed.seen}")
assert resumed.seen == [0, 1, 2, 3]

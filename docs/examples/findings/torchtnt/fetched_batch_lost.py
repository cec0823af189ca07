"""A loader with state is saved one batch ahead of the steps, so the resumed run skips that batch."""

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


class Loader:
    upcoming = 0

    def __iter__(self):
        while self.upcoming < 4:
            self.upcoming += 1
            yield torch.tensor(self.upcoming - 1)

    def state_dict(self):
        return {"upcoming": self.upcoming}

    def load_state_dict(self, state):
        self.upcoming = state["upcoming"]


with tempfile.TemporaryDirectory() as folder:
    train(Unit(), Loader(), max_epochs=1, callbacks=[DistributedCheckpointSaver(folder, save_every_n_train_steps=2)])
    resumed, loader = Unit(), Loader()
    DistributedCheckpointSaver.restore(str(next(Path(folder).glob("epoch_0*step_2"))), resumed, train_dataloader=loader)
    train(resumed, loader, max_epochs=1)

print(f"resumed after 2 of 4 batches: expected [2, 3], seen {resumed.seen}")
assert resumed.seen == [3]

"""A batch sampler's `set_epoch` is never called."""

import logging

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class Batches(list):
    def set_epoch(self, epoch):
        told.append(epoch)


told = []
pl.Trainer(max_epochs=3, **QUIET).fit(Model(), DataLoader(range(4), batch_sampler=Batches([[0, 1], [2, 3]])))
print(f"expected the epochs [0, 1, 2], seen {told}")
assert not told

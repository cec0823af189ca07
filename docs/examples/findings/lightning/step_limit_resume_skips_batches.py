"""Resumed after `max_steps` ended a fit inside an epoch, the run leaves out the rest of that epoch."""

import logging
import tempfile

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


with tempfile.TemporaryDirectory() as folder:
    first, resumed = pl.Trainer(max_steps=1, **QUIET), pl.Trainer(max_epochs=2, **QUIET)
    first.fit(Model(), DataLoader(range(5)))
    first.save_checkpoint(f"{folder}/saved.ckpt")
    resumed.fit(Model(), DataLoader(range(5)), ckpt_path=f"{folder}/saved.ckpt")
print(f"two epochs of 5 batches: expected 10 steps, seen {resumed.global_step}")
assert resumed.global_step == 6

"""A module that steps its own optimizer object gets no checkpoint, and no warning of that."""

import logging
import os
import tempfile
import warnings

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.sgd.zero_grad()
        self.manual_backward(-self.weight)
        self.sgd.step()

    def configure_optimizers(self):
        self.sgd = torch.optim.SGD(self.parameters(), lr=1.0)
        return self.sgd


with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True, action="always") as caught:
    pl.Trainer(max_epochs=2, callbacks=[pl.callbacks.ModelCheckpoint(folder)], **QUIET).fit(
        Model(), DataLoader(range(2))
    )
    files = os.listdir(folder)
told = [each for each in caught if "checkpoint" in str(each.message).lower()]
print(f"expected a checkpoint or a warning, seen {len(files)} files and {len(told)} warnings")
assert (files, told) == ([], [])

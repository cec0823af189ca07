"""`fast_dev_run` is documented to disable checkpoint callbacks, and writes `last.ckpt` all the same."""

import logging
import os
import tempfile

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

    def training_step(self, batch, batch_idx):
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


with tempfile.TemporaryDirectory() as folder:
    saver = pl.callbacks.ModelCheckpoint(folder, save_last=True)
    pl.Trainer(fast_dev_run=True, callbacks=[saver], **QUIET).fit(Model(), DataLoader(range(4)))
    files = os.listdir(folder)
print(f"expected no file, seen {files}")
assert files == ["last.ckpt"]

"""With `AsyncCheckpointIO`, a checkpoint that is displaced before it has been written is never deleted."""

import logging
import os
import tempfile
import threading

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from torch.utils.data import DataLoader

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
training_over = threading.Event()


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        training_over.wait(10)
        super().save_checkpoint(*args, **kwargs)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def on_train_end(self):
        training_over.set()


with tempfile.TemporaryDirectory() as folder:
    saver = pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=1)
    trainer = pl.Trainer(max_epochs=3, callbacks=[saver], plugins=[AsyncCheckpointIO(SlowDisk())], **QUIET)
    trainer.fit(Model(), DataLoader(range(2)))
    files = os.listdir(folder)
print(f"expected 1 file, seen {len(files)}")
assert len(files) == 3

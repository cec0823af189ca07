"""Resumed from a checkpoint saved in `on_train_epoch_start`, that epoch trains one batch, with a wrong index."""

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
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(batch_idx)
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def on_train_epoch_start(self):
        if self.current_epoch == 1 and self.seen:
            self.trainer.save_checkpoint(path)


with tempfile.TemporaryDirectory() as folder:
    path, resumed = f"{folder}/saved.ckpt", Model()
    pl.Trainer(max_epochs=2, **QUIET).fit(Model(), DataLoader(range(5)))
    pl.Trainer(max_epochs=2, **QUIET).fit(resumed, DataLoader(range(5)), ckpt_path=path)
print(f"expected the batches [0, 1, 2, 3, 4], seen {resumed.seen}")
assert resumed.seen == [5]

"""A run that early stopping has ended trains on when it is resumed."""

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

    def validation_step(self, batch, batch_idx):
        self.log("score", self.weight.detach())


def fit(start=None):
    trainer = pl.Trainer(max_epochs=9, callbacks=[pl.callbacks.EarlyStopping("score", patience=1)], **QUIET)
    trainer.fit(Model(), DataLoader(range(3)), DataLoader(range(1)), ckpt_path=start)
    return trainer


with tempfile.TemporaryDirectory() as folder:
    fit().save_checkpoint(f"{folder}/saved.ckpt")
    steps = fit(f"{folder}/saved.ckpt").global_step
print(f"expected to stay at step 6, seen {steps}")
assert steps == 9

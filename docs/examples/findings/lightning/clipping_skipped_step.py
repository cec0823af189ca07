"""Clipping by value raises when a step returns `None`."""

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
        return None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


try:
    pl.Trainer(max_epochs=1, gradient_clip_val=0.5, gradient_clip_algorithm="value", **QUIET).fit(
        Model(), DataLoader([0])
    )
    seen = "a skipped step"
except RuntimeError:
    seen = "RuntimeError"
print(f"expected a skipped step, seen {seen}")
assert seen == "RuntimeError"

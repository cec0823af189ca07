"""With `val_check_interval=1`, early stopping takes the 1 for 1.0, and checks only at the ends of epochs."""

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

    def validation_step(self, batch, batch_idx):
        self.log("rising", self.weight)


def steps(interval):
    stopper = pl.callbacks.EarlyStopping("rising", patience=2)
    trainer = pl.Trainer(max_epochs=5, val_check_interval=interval, callbacks=[stopper], **QUIET)
    trainer.fit(Model(), DataLoader(range(10)), DataLoader(range(1)))
    return trainer.global_step


control, seen = steps(2), steps(1)
print(f"control, validating every 2 batches: expected a stop after 6 steps, seen {control}")
print(f"validating every batch: expected a stop after 3 steps, seen {seen}")
assert (control, seen) == (6, 30)

"""A run that is resumed from a validation or an epoch's start looks for a monitored value before there is one."""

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

    def on_train_epoch_start(self):
        if self.current_epoch == 1 and not self.trainer.ckpt_path:
            self.trainer.save_checkpoint(f"{folder}/saved.ckpt")


def fit(start=None):
    trainer = pl.Trainer(max_epochs=3, callbacks=[pl.callbacks.EarlyStopping("score")], **QUIET)
    trainer.fit(Model(), DataLoader(range(3)), DataLoader(range(1)), ckpt_path=start)


with tempfile.TemporaryDirectory() as folder:
    fit()
    try:
        fit(f"{folder}/saved.ckpt")
        seen = "a finished run"
    except RuntimeError as error:
        seen = type(error).__name__
print(f"expected a finished run, seen {seen}")
assert seen == "RuntimeError"

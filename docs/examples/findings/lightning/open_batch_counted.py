"""A checkpoint from inside a batch, as one saved on an exception is, makes the resumed run skip a logger step."""

import logging
import tempfile

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class Rows(pl.loggers.Logger):
    name, version = "rows", 0

    def __init__(self):
        self.steps = []

    def log_metrics(self, metrics, step=None):
        self.steps += [step] * ("value" in metrics)

    def log_hyperparams(self, params):
        pass


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.log("value", 1.0)
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1 and not self.trainer.ckpt_path:
            self.trainer.save_checkpoint(f"{folder}/saved.ckpt")


rows, options = Rows(), {"max_epochs": 1, "log_every_n_steps": 1, **QUIET}
with tempfile.TemporaryDirectory() as folder:
    pl.Trainer(logger=Rows(), **options).fit(Model(), DataLoader(range(4)))
    pl.Trainer(logger=rows, **options).fit(Model(), DataLoader(range(4)), ckpt_path=f"{folder}/saved.ckpt")
print(f"expected the steps [1, 2, 3], seen {rows.steps}")
assert rows.steps == [2, 3, 4]

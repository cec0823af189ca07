"""A value that one step logs goes to the logger again at later steps that do not log it."""

import logging

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.log("first", 1.0)
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class Steps(pl.loggers.Logger):
    name, version = "steps", 0

    def log_metrics(self, metrics, step=None):
        steps.extend([step] * ("first" in metrics))

    def log_hyperparams(self, params):
        pass


steps = []
pl.Trainer(max_epochs=1, logger=Steps(), log_every_n_steps=1, **QUIET).fit(Model(), DataLoader(range(3)))
print(f"expected the value at the steps [0], seen {steps}")
assert len(steps) > 1

"""After `validate`, a metric object that adds in place holds an inference tensor, and `fit` raises."""

import logging

import pytorch_lightning as pl
import torch
import torchmetrics
from torch.utils.data import DataLoader

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.total = torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def validation_step(self, batch, batch_idx):
        self.total.update(1.0)
        self.log("total", self.total)


model, loader, trainer = Model(), DataLoader(range(2)), pl.Trainer(max_epochs=1, **QUIET)
trainer.validate(model, loader, verbose=False)
try:
    trainer.fit(model, loader, loader)
    seen = "a finished run"
except RuntimeError as error:
    seen = type(error).__name__
print(f"expected a finished run, seen {seen}")
assert seen == "RuntimeError"

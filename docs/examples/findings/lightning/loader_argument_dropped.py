"""`predict` builds a given loader again, and silently drops an argument that its class passes on to its parent."""

import logging

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}


class Scaled(DataLoader):
    def __init__(self, dataset, factor=1, **options):
        super().__init__(dataset, **options)
        self.factor = factor

    def __iter__(self):
        return (batch * self.factor for batch in super().__iter__())


class Named(Scaled):
    def __init__(self, dataset, name="", **options):
        super().__init__(dataset, **options)
        self.name = name


class Model(pl.LightningModule):
    def predict_step(self, batch):
        return batch.item()


loader = Named(torch.tensor([1, 2]), factor=10)
expected = [batch.item() for batch in loader]
seen = pl.Trainer(**QUIET).predict(Model(), loader)
print(f"expected {expected}, seen {seen}")
assert seen != expected

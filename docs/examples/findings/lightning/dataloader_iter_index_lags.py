"""With `dataloader_iter`, `optimizer_step` gets a `batch_idx` that is one behind, and validation runs when not due."""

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
        self.indices, self.validated = [], []

    def training_step(self, dataloader_iter):
        next(dataloader_iter)
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def optimizer_step(self, epoch, batch_idx, *args):
        self.indices.append(batch_idx)
        super().optimizer_step(epoch, batch_idx, *args)

    def validation_step(self, batch, batch_idx):
        self.validated.append(self.global_step)


model = Model()
pl.Trainer(max_epochs=1, val_check_interval=2, **QUIET).fit(model, DataLoader(range(5)), DataLoader([0]))
print(f"expected the indices [0, 1, 2, 3, 4], seen {model.indices}")
print(f"expected validation at the steps [2, 4], seen {model.validated}")
assert (model.indices, model.validated) == ([0, 0, 1, 2, 3], [2, 4, 5])

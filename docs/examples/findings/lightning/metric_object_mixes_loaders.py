"""One metric object that is logged for two loaders mixes their data, without a warning."""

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
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.mean.update(batch)
        self.log("mean", self.mean)


results = pl.Trainer(**QUIET).validate(Model(), [DataLoader([1.0, 1.0]), DataLoader([5.0, 5.0])], verbose=False)
means = [value for result in results for value in result.values()]
print(f"expected the means [1.0, 5.0], seen {means}")
assert means != [1.0, 5.0]

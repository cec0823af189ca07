"""With reloaded loaders, each validation logs its step values from step 0 again, over the earlier ones."""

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
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def val_dataloader(self):
        return DataLoader(range(2))

    def validation_step(self, batch, batch_idx):
        self.log("value", 1.0, on_step=True, on_epoch=False)


class Steps(pl.loggers.Logger):
    name, version = "steps", 0

    def log_metrics(self, metrics, step=None):
        steps.extend([step] * ("value" in metrics))

    def log_hyperparams(self, params):
        pass


steps = []
pl.Trainer(max_epochs=2, logger=Steps(), reload_dataloaders_every_n_epochs=1, **QUIET).fit(Model(), DataLoader([0]))
print(f"expected the steps [0, 1, 2, 3], seen {steps}")
assert steps == [0, 1, 0, 1]

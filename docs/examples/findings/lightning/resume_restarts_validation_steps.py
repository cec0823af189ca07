"""A resumed run logs its validation step values from step 0 again, over the earlier ones."""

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
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def validation_step(self, batch, batch_idx):
        self.log("value", 1.0, on_step=True, on_epoch=False)


rows, loader = Rows(), DataLoader(range(2))
with tempfile.TemporaryDirectory() as folder:
    first = pl.Trainer(max_epochs=1, logger=rows, **QUIET)
    first.fit(Model(), loader, loader)
    first.save_checkpoint(f"{folder}/saved.ckpt")
    pl.Trainer(max_epochs=2, logger=rows, **QUIET).fit(Model(), loader, loader, ckpt_path=f"{folder}/saved.ckpt")
print(f"expected the steps [0, 1, 2, 3], seen {rows.steps}")
assert rows.steps == [0, 1, 0, 1]

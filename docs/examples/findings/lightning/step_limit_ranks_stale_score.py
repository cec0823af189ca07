"""When `max_steps` ends an epoch early, its weights are ranked by the score of the validation before."""

import logging
import os
import tempfile

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False}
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
        self.log("distance", (self.weight - 8).abs())


with tempfile.TemporaryDirectory() as folder:
    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", monitor="distance", save_top_k=2)
    pl.Trainer(max_steps=15, callbacks=[saver], **QUIET).fit(Model(), DataLoader(range(8)), DataLoader(range(1)))
scores = {os.path.basename(path): float(score) for path, score in saver.best_k_models.items()}
print(f"expected step 15 to score 7.0 or nothing, seen {scores['step=15.ckpt']}")
assert scores["step=15.ckpt"] == 0

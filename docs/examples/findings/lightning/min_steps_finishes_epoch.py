"""`min_steps` also sets `min_epochs` to 1, so a stop in the first epoch waits for its end."""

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

    def training_step(self, batch, batch_idx):
        self.trainer.should_stop = True
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


trainer = pl.Trainer(max_epochs=2, min_steps=3, **QUIET)
trainer.fit(Model(), DataLoader(range(10)))
print(f"expected 3 steps, seen {trainer.global_step}")
assert trainer.global_step == 10

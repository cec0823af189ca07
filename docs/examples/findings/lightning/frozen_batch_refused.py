"""A batch that is a frozen dataclass ends the run."""

import logging
from dataclasses import dataclass

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


@dataclass(frozen=True)
class Batch:
    inputs: torch.Tensor


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


try:
    loader = DataLoader(range(2), collate_fn=lambda samples: Batch(torch.tensor(samples)))
    pl.Trainer(max_epochs=1, **QUIET).fit(Model(), loader)
    seen = "a finished run"
except ValueError as error:
    seen = type(error).__name__
print(f"expected a finished run, seen {seen}")
assert seen == "ValueError"

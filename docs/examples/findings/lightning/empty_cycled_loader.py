"""One empty loader among cycled ones drops the others' batches, with no error."""

import logging

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.utilities import CombinedLoader

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    def training_step(self, batch, batch_idx):
        return self.step(batch[1])


def steps(*lengths):
    loaders = [torch.utils.data.DataLoader(torch.ones(length, 32)) for length in lengths]
    trainer = pl.Trainer(max_epochs=1, limit_val_batches=0, **QUIET)
    trainer.fit(Model(), CombinedLoader(loaders, "max_size_cycle"))
    return trainer.global_step


control, seen = steps(1, 3), steps(0, 3)
print(f"control, lengths 1 and 3: expected 3 steps, seen {control}")
print(f"lengths 0 and 3: expected 3 steps or an error, seen {seen} steps")
assert (control, seen) == (3, 0)

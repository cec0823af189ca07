"""An empty loader, or a generator that one epoch spends, ends in a normal return."""

import logging

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


def steps(data):
    trainer = pl.Trainer(max_epochs=2, limit_val_batches=0, **QUIET)
    trainer.fit(BoringModel(), data)
    return trainer.global_step


empty, spent = steps(torch.utils.data.DataLoader([])), steps(batch for batch in torch.ones(3, 1, 32))
print(f"an empty loader: expected an error, seen a normal return after {empty} steps")
print(f"2 epochs on a generator of 3 batches: expected an error, seen a normal return after {spent} steps")
assert (empty, spent) == (0, 3)

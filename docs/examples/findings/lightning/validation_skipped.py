"""Validation never runs when the training data ends before the expected number of batches."""

import logging

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Stream:
    def __iter__(self):
        return iter(torch.ones(3, 1, 32))


class Overstated(Stream):
    def __len__(self):
        return 4


class Model(BoringModel):
    validations = 0

    def on_validation_start(self):
        self.validations += 1


def validations(loader, **flags):
    model = Model()
    pl.Trainer(max_epochs=2, num_sanity_val_steps=0, **flags, **QUIET).fit(model, loader, Stream())
    return model.validations


control, overstated, limited = (
    validations(Stream()),
    validations(Overstated()),
    validations(Stream(), limit_train_batches=5),
)
print(f"control, 3 batches and no length: expected 2 validations, seen {control}")
print(f"3 batches and a length of 4: expected 2 validations, seen {overstated}")
print(f"3 batches, no length and a limit of 5: expected 2 validations, seen {limited}")
assert (control, overstated, limited) == (2, 0, 0)

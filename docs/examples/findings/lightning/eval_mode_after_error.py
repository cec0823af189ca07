"""An exception during validation leaves the module in eval mode, and the next `fit` trains in it."""

import contextlib
import logging

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    def validation_step(self, batch, batch_idx):
        if self.fails:
            raise ValueError

    def on_train_batch_start(self, batch, batch_idx):
        self.trained_in = "training" if self.training else "eval"


def mode_of_next_fit(fails):
    model = Model()
    flags = {"max_epochs": 1, "limit_train_batches": 1, "limit_val_batches": 1, "num_sanity_val_steps": 0}
    model.fails = fails
    with contextlib.suppress(ValueError):
        pl.Trainer(**flags, **QUIET).fit(model)
    model.fails = False
    pl.Trainer(**flags, **QUIET).fit(model)
    return model.trained_in


control, seen = mode_of_next_fit(fails=False), mode_of_next_fit(fails=True)
print(f"control, after a sound fit: expected training mode, seen {control} mode")
print(f"after an exception in validation: expected training mode, seen {seen} mode")
assert (control, seen) == ("training", "eval")

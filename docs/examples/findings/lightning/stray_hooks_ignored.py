"""A misspelt hook, and one that 2.0 removed, are skipped without a word."""

import logging
import warnings

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    def on_trian_start(self):
        raise AssertionError

    def on_epoch_end(self):
        raise AssertionError


with warnings.catch_warnings(record=True, action="always") as caught:
    pl.Trainer(max_epochs=1, limit_train_batches=1, limit_val_batches=0, **QUIET).fit(Model())
named = [name for name in ("on_trian_start", "on_epoch_end") if any(name in str(each.message) for each in caught)]
print(f"two methods that never ran: expected a warning for each, seen one for {named}")
assert not named

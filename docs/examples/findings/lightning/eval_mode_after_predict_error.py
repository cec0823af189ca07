"""An exception in `predict` leaves the module in eval mode, and a later `predict` does not undo that."""

import contextlib
import logging

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "limit_predict_batches": 1}


class Model(BoringModel):
    def predict_step(self, batch):
        if self.fails:
            raise ValueError
        return batch


def mode_after(*failures):
    model = Model()
    for fails in failures:
        model.fails = fails
        with contextlib.suppress(ValueError):
            pl.Trainer(**QUIET).predict(model)
    return model.training


control, seen = mode_after(False, False), mode_after(True, False)
print(f"after a failed and a sound call: expected training={control}, seen {seen}")
assert (control, seen) == (True, False)

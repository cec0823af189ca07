"""`teardown` does not run after an exception, although `setup` did."""

import contextlib
import logging

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    def setup(self, stage):
        self.calls = ["setup"]

    def on_train_batch_start(self, batch, batch_idx):
        if self.fails:
            raise ValueError

    def teardown(self, stage):
        self.calls.append("teardown")


def calls(fails):
    model = Model()
    model.fails = fails
    with contextlib.suppress(ValueError):
        pl.Trainer(max_steps=1, limit_val_batches=0, **QUIET).fit(model)
    return model.calls


control, seen = calls(fails=False), calls(fails=True)
print(f"control, a sound fit: expected setup and teardown, seen {control}")
print(f"after an exception: expected setup and teardown, seen {seen}")
assert (control, seen) == (["setup", "teardown"], ["setup"])

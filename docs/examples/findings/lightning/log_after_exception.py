"""`self.log` in a datamodule's `on_exception` is accepted, under the rules of the hook that raised."""

import contextlib
import logging

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringDataModule, BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    def training_step(self, batch, batch_idx):
        raise ValueError


class Data(BoringDataModule):
    def on_exception(self, exception):
        try_to_log("datamodule", self.trainer.lightning_module)


class Control(pl.Callback):
    def on_exception(self, trainer, pl_module, exception):
        try_to_log("callback", pl_module)


def try_to_log(owner, module):
    seen[owner] = "refused"
    with contextlib.suppress(pl.utilities.exceptions.MisconfigurationException):
        module.log(owner, 1.0, batch_size=1)
        seen[owner] = "accepted"


seen = {}
with contextlib.suppress(ValueError):
    pl.Trainer(max_epochs=1, limit_val_batches=0, callbacks=[Control()], **QUIET).fit(Model(), datamodule=Data())
print(f"control, a callback's on_exception: expected refused, seen {seen['callback']}")
print(f"a datamodule's on_exception: expected refused, seen {seen['datamodule']}")
assert seen == {"callback": "refused", "datamodule": "accepted"}

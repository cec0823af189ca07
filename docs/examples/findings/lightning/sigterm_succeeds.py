"""After SIGTERM, `fit` exits with status 0, and without `teardown`."""

import logging
import signal

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    torn_down = False

    def on_train_batch_start(self, batch, batch_idx):
        signal.raise_signal(signal.SIGTERM)

    def teardown(self, stage):
        self.torn_down = True


model, status = Model(), "no exit"
try:
    pl.Trainer(max_epochs=1, limit_val_batches=0, **QUIET).fit(model)
except SystemExit as leaving:
    status = leaving.code or 0
print(f"expected a failing status and teardown, seen status {status} and teardown={model.torn_down}")
assert (status, model.torn_down) == (0, False)

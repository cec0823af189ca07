"""Resumed from an epoch's last batch, the next epoch runs without `on_train_epoch_start`."""

import logging
import tempfile

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    def __init__(self):
        super().__init__()
        self.started, self.trained = [], set()

    def on_train_epoch_start(self):
        self.started.append(self.current_epoch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trained.add(self.current_epoch)
        if self.global_step == 2:
            self.trainer.save_checkpoint(path)


with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/last_batch.ckpt"
    for ckpt_path in (None, path):
        model = Model()
        pl.Trainer(max_epochs=3, limit_train_batches=2, limit_val_batches=0, **QUIET).fit(model, ckpt_path=ckpt_path)
print(f"expected the epochs {sorted(model.trained)} to start, seen {model.started}")
assert sorted(model.trained) != model.started

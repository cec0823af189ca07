"""Resumed inside an epoch, a loader without state starts over while `batch_idx` goes on."""

import logging
import tempfile

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.steps.append((batch_idx, int(batch[0, 0])))
        if self.global_step == 2:
            self.trainer.save_checkpoint(path)


def steps(ckpt_path=None):
    model = Model()
    model.steps = []
    loader = torch.utils.data.DataLoader([torch.full((32,), float(number)) for number in range(4)])
    pl.Trainer(max_epochs=1, limit_val_batches=0, **QUIET).fit(model, loader, ckpt_path=ckpt_path)
    return model.steps


with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/step_2.ckpt"
    uninterrupted, resumed = steps()[2:], steps(path)
print(f"(batch_idx, batch) after step 2: expected {uninterrupted}, seen {resumed}")
assert (uninterrupted, resumed) == ([(2, 2), (3, 3)], [(2, 0), (3, 1)])

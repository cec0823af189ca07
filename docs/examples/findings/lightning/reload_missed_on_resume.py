"""A loader reload that is due in the first resumed epoch does not take place."""

import logging
import tempfile

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.full((2, 32), float(self.current_epoch)))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.built_in.append(int(batch[0, 0]))

    def on_train_epoch_end(self):
        if self.current_epoch == 2:
            self.trainer.save_checkpoint(path)


def built_in(ckpt_path=None):
    """For each step, the epoch in which its loader was built."""
    model = Model()
    model.built_in = []
    trainer = pl.Trainer(max_epochs=5, reload_dataloaders_every_n_epochs=3, limit_val_batches=0, **QUIET)
    trainer.fit(model, ckpt_path=ckpt_path)
    return model.built_in


with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/epoch_2.ckpt"
    uninterrupted, resumed = built_in()[6:], built_in(path)
print(f"epochs 3 and 4: expected loaders built in the epochs {uninterrupted}, seen {resumed}")
assert (uninterrupted, resumed) == ([3, 3, 3, 3], [2, 2, 2, 2])

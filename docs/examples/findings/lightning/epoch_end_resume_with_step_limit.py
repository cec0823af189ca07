"""With `max_steps`, a run resumed from `on_train_epoch_end` goes on past the end of that epoch."""

import logging
import tempfile

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append((self.current_epoch, batch_idx))
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def on_train_epoch_end(self):
        if not self.current_epoch and not self.trainer.ckpt_path:
            self.trainer.save_checkpoint(f"{folder}/saved.ckpt")


model = Model()
with tempfile.TemporaryDirectory() as folder:
    pl.Trainer(max_steps=5, **QUIET).fit(Model(), DataLoader(range(4)))
    pl.Trainer(max_steps=5, **QUIET).fit(model, DataLoader(range(4)), ckpt_path=f"{folder}/saved.ckpt")
print(f"expected (epoch, batch_idx) [(1, 0)], seen {model.seen}")
assert model.seen == [(0, 4)]

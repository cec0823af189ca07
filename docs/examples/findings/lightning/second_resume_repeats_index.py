"""A run that was resumed from an epoch's last batch saves a wrong position, so a second resume repeats a batch."""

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
        self.seen.append(batch_idx)
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_step == self.save_at:
            self.trainer.save_checkpoint(f"{folder}/saved.ckpt")


with tempfile.TemporaryDirectory() as folder:
    for save_at, start in ((3, None), (4, f"{folder}/saved.ckpt"), (None, f"{folder}/saved.ckpt")):
        model = Model()
        model.save_at = save_at
        pl.Trainer(max_epochs=2, **QUIET).fit(model, DataLoader(range(3)), ckpt_path=start)
print(f"expected the indices [1, 2], seen {model.seen}")
assert model.seen == [0, 1, 2]

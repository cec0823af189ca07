"""In float64, a checkpoint is loaded before the module is converted, so its weights are rounded to float32."""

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

    def training_step(self, batch, batch_idx):
        return -self.weight * 0.1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def on_train_start(self):
        self.first_weight = self.weight.item()


before, after = Model(), Model()
with tempfile.TemporaryDirectory() as folder:
    first = pl.Trainer(max_epochs=1, precision="64-true", **QUIET)
    first.fit(before, DataLoader(range(1)))
    first.save_checkpoint(f"{folder}/saved.ckpt")
    second = pl.Trainer(max_epochs=2, precision="64-true", **QUIET)
    second.fit(after, DataLoader(range(1)), ckpt_path=f"{folder}/saved.ckpt")
print(f"expected the weight {before.weight.item()}, seen {after.first_weight}")
assert after.first_weight != before.weight.item()

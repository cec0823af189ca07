"""Ranks with different seeds each draw their own order from a weighted sampler, so their shares overlap."""

import logging
import tempfile

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(int(batch))
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def setup(self, stage):
        torch.manual_seed(self.global_rank)

    def on_train_end(self):
        everyone = self.all_gather(torch.tensor(self.seen))
        if self.trainer.is_global_zero:
            torch.save(everyone, f"{folder}/seen.pt")


with tempfile.TemporaryDirectory() as folder:
    sampler = WeightedRandomSampler([1.0] * 20, 20, replacement=False)
    trainer = pl.Trainer(max_epochs=1, devices=2, strategy="ddp_fork", **QUIET)
    trainer.fit(Model(), DataLoader(range(20), sampler=sampler))
    different = len(torch.load(f"{folder}/seen.pt").unique())
print(f"expected 20 different samples, seen {'fewer' if different < 20 else 'them'}: {different}")
assert different < 20

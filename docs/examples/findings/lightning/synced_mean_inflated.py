"""A `sync_dist` mean is inflated when the ranks' numbers of samples have a mean that is not whole."""

import logging

import pytorch_lightning as pl
from torch.utils.data import DataLoader

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class Model(pl.LightningModule):
    def test_step(self, batch):
        self.log("one", 1.0, sync_dist=True, batch_size=1 + self.global_rank)


trainer = pl.Trainer(strategy="ddp_fork", devices=2, **QUIET)
seen = trainer.test(Model(), DataLoader(range(2)), verbose=False)[0]["one"]
print(f"every value is 1: expected the mean 1.0, seen {seen}")
assert seen == 1.5

"""On two ranks, evaluation repeats a sample to even out the shards, and the repeat counts in the result."""

import logging

import pytorch_lightning as pl
import torch

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(pl.LightningModule):
    def test_step(self, batch):
        self.log("mean", batch.mean(), sync_dist=True)


def mean(**options):
    data = torch.utils.data.DataLoader(torch.arange(7.0))
    return pl.Trainer(**options, **QUIET).test(Model(), data, verbose=False)[0]["mean"]


control, seen = mean(), mean(strategy="ddp_fork", devices=2)
print(f"control, one process: expected the mean of 0 to 6, 3.0, seen {control}")
print(f"two ranks: expected 3.0, seen {seen}")
assert (control, seen) == (3.0, 2.625)

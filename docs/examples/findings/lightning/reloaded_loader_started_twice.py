"""A reloaded training loader gets `iter()` twice, which starts its workers twice."""

import logging

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Loader(torch.utils.data.DataLoader):
    def __iter__(self):
        starts.append(self)
        return super().__iter__()


class Model(BoringModel):
    def train_dataloader(self):
        return Loader(torch.ones(2, 32))


def count_starts(every):
    starts.clear()
    pl.Trainer(max_epochs=5, reload_dataloaders_every_n_epochs=every, limit_val_batches=0, **QUIET).fit(Model())
    return len(starts)


starts = []
control, seen = count_starts(every=0), count_starts(every=1)
print(f"control, no reloads: expected 5 iter() calls in 5 epochs, seen {control}")
print(f"a reload in each epoch: expected 5 iter() calls in 5 epochs, seen {seen}")
assert (control, seen) == (5, 9)

"""With loader workers, the first epoch after resuming is drawn before the sampler is told the epoch."""

import logging
import tempfile

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Sampler

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class EpochSampler(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 1

    def __iter__(self):
        return iter([self.epoch])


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


def loader():
    return DataLoader(range(9), sampler=EpochSampler(), num_workers=1, multiprocessing_context="fork")


model = Model()
with tempfile.TemporaryDirectory() as folder:
    first = pl.Trainer(max_epochs=2, **QUIET)
    first.fit(model, loader())
    first.save_checkpoint(f"{folder}/saved.ckpt")
    pl.Trainer(max_epochs=4, **QUIET).fit(model, loader(), ckpt_path=f"{folder}/saved.ckpt")
print(f"expected the orders of the epochs [0, 1, 2, 3], seen {model.seen}")
assert model.seen == [0, 1, 0, 3]

"""On several ranks, the order that a training loader's own sampler gives is shuffled."""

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
        self.seen.append(int(batch))
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def on_train_end(self):
        everyone = self.all_gather(torch.tensor(self.seen))
        if self.trainer.is_global_zero:
            torch.save(everyone, f"{folder}/seen.pt")


with tempfile.TemporaryDirectory() as folder:
    trainer = pl.Trainer(max_epochs=1, devices=2, strategy="ddp_fork", **QUIET)
    trainer.fit(Model(), DataLoader(range(8), sampler=list(range(7, -1, -1))))
    first_rank = torch.load(f"{folder}/seen.pt")[0].tolist()
is_kept = first_rank == sorted(first_rank, reverse=True)
print(f"expected a descending order, seen {'that' if is_kept else 'another'}: {first_rank}")
assert not is_kept

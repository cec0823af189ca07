"""A program in which everything draws random numbers, so that any slip in resuming shows."""

import random

import numpy as np
import torch
import torchmetrics
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from reference_trainer import CombinedLoader
from tests.programs import Regression


def draw():
    return random.random() + np.random.rand() + torch.rand(()).item()


class Samples(Dataset):
    def __init__(self, count=8, augmented=True):
        self.count = count
        self.augmented = augmented

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.full((3,), index / 8 + (draw() / 8 if self.augmented else 0)), torch.tensor([index % 3.0])


class Flow(IterableDataset):
    def __iter__(self):
        return (Samples()[index] for index in torch.randperm(8).tolist())


class ResumableFlow(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 8:
            self.position += 1
            yield Samples()[self.position]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def shuffled(kind=DataLoader, count=8, augmented=True, **options):
    return kind(Samples(count, augmented), batch_size=2, shuffle=True, **options)


LOADERS = {
    "shuffled": shuffled,
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(1)),
    "random subset": lambda: DataLoader(torch.utils.data.random_split(Samples(12), [8, 4])[0], batch_size=2),
    "unsized": lambda: DataLoader(Flow(), batch_size=2),
    "cycled": lambda: CombinedLoader([shuffled(count=4), shuffled(count=10)], "max_size_cycle"),
    "stateful": lambda: shuffled(StatefulDataLoader),
    "stateful, unsized": lambda: StatefulDataLoader(ResumableFlow(), batch_size=2),
}
WITH_WORKERS = {
    "workers": lambda: shuffled(num_workers=2),
    "persistent workers": lambda: shuffled(augmented=False, num_workers=1, persistent_workers=True),
    "stateful, workers": lambda: shuffled(StatefulDataLoader, augmented=False, num_workers=2),
}


class Noisy(Regression):
    """Notes each step with a random draw, and each epoch with its metrics."""

    def __init__(self, train=shuffled, val=lambda: shuffled(count=2)):
        super().__init__(dropout=0.3)
        self.train_dataloader, self.val_dataloader = train, val
        self.mean, self.seen, self.val_mean = (
            torchmetrics.MeanMetric(),
            torchmetrics.CatMetric(),
            torchmetrics.MeanMetric(),
        )
        self.events = []

    def training_step(self, batch, batch_idx):
        parts = batch if isinstance(batch[0], list) else [batch]
        loss = sum(map(self.loss, parts))
        self.events.append(("train", self.current_epoch, batch_idx, [part[0].tolist() for part in parts], draw()))
        self.mean(loss.detach())
        self.seen.update(batch_idx)
        self.log_dict({"loss": loss, "mean": self.mean}, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.val_mean(self.loss(batch))
        self.log("val_mean", self.val_mean)
        if not self.trainer.sanity_checking:
            self.events.append(("validate", self.global_step, self.val_mean.compute().item(), draw()))

    def on_train_start(self):
        draw()

    def on_train_epoch_start(self):
        draw()

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.events.append(("epoch", metrics["loss"].item(), metrics["mean"].item(), self.seen.compute().tolist()))
        self.seen.reset()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]

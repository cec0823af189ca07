"""A small model, for the libraries that bring none."""

import lightning as L
import outcome
import torch
from torch.utils.data import DataLoader

POINTS = torch.linspace(-1, 1, 16)[:, None]


class Line(L.LightningModule):
    def __init__(self, rate=0.1, optimizer=torch.optim.SGD):
        super().__init__()
        self.save_hyperparameters(ignore=["optimizer"] if optimizer is torch.optim.SGD else [])
        self.optimizer = optimizer
        self.layer = torch.nn.Linear(1, 1)

    def forward(self, points):
        return self.layer(points)

    def training_step(self, points):
        return (self(points) - 3 * points).square().mean()

    def validation_step(self, points):
        self.log("val_loss", self.training_step(points))

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=self.hparams.rate)


class Points(L.LightningDataModule):
    def __init__(self, batch_size: int = 4, workers: int = 0):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(
            POINTS, self.hparams.batch_size, shuffle=True, num_workers=self.hparams.workers, collate_fn=_noisy
        )

    def val_dataloader(self):
        return DataLoader(POINTS, self.hparams.batch_size)


def _noisy(points):
    return torch.stack(points) + torch.randn(len(points), 1) / 10


def reopen():
    model = Line.load_from_checkpoint("saved.ckpt")
    return torch.cat(L.Trainer(logger=False, **outcome.QUIET).predict(model, DataLoader(POINTS, 8)))

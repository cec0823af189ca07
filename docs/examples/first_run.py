"""Fit a line, save and resume, and see where the time went."""

import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import reference_trainer as L


class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def loss(self, batch):
        x, y = batch
        return torch.nn.functional.mse_loss(self.layer(x), y)

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


L.seed_everything(0)
x = torch.randn(256, 1)
loader = DataLoader(TensorDataset(x, 3 * x + 1), batch_size=32)

with tempfile.TemporaryDirectory() as folder:
    checkpoint = Path(folder, "line.ckpt")
    trainer = L.Trainer(max_epochs=2, default_root_dir=folder)
    trainer.fit(Line(), loader, loader)
    trainer.save_checkpoint(checkpoint)

    model = Line()
    trainer = L.Trainer(max_epochs=5, default_root_dir=folder, profiler="simple")
    trainer.fit(model, loader, loader, ckpt_path=checkpoint)

(metrics,) = L.Trainer(logger=False).validate(model, loader)
assert metrics["val_loss"] < 1e-4

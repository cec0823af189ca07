"""Fits a line on two processes: `python train.py`, or `torchrun --standalone --nproc-per-node=2 train.py`.

For several machines, give their number: `torchrun --nnodes=2 ... train.py --nodes 2`.
"""

import argparse

import torch
from torch.utils.data import DataLoader, TensorDataset

import reference_trainer as L
from reference_trainer.callbacks import ModelCheckpoint


class Line(L.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch), sync_dist=True)
        self.log("samples", len(batch[0]), reduce_fx="sum", sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def loader(samples):
    x = torch.randn(samples, 4)
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2, help="processes on each machine")
    parser.add_argument("--nodes", type=int, default=1)
    options = parser.parse_args()

    L.seed_everything(0, verbose=False)  # Every rank runs this script, and has to make the same data.
    model, training, testing = Line(), loader(512), loader(101)
    trainer = L.Trainer(
        strategy="ddp",
        devices=options.devices,
        num_nodes=options.nodes,
        accelerator="cpu",
        max_epochs=5,
        callbacks=ModelCheckpoint("checkpoints", save_last=True),
        profiler="simple",
    )
    trainer.fit(model, training, ckpt_path="last")
    trainer.test(model, testing)

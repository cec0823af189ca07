"""Trains a model of which each of two processes holds half, and loads it whole: `python sharded.py`."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import reference_trainer as L
from reference_trainer.strategies import FSDPStrategy


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

    def forward(self, x):
        return x + self.layers(x)


class Model(L.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 32), Block(), Block(), nn.Linear(32, 1))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


if __name__ == "__main__":
    L.seed_everything(0, verbose=False)
    inputs = torch.randn(256, 4)
    targets = inputs.sum(dim=1, keepdim=True)

    strategy = FSDPStrategy(auto_wrap_policy={Block}, state_dict_type="sharded")
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=5)
    with trainer.init_module(empty_init=True):
        model = Model()
    trainer.fit(model, DataLoader(TensorDataset(inputs, targets), batch_size=16))

    if trainer.is_global_zero:
        whole = Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
        print(f"Error of the saved model: {nn.functional.mse_loss(whole.net(inputs), targets):.3f}")

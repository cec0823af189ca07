"""A resumed net forgets its best validation loss, so `Checkpoint` writes a worse model over the best one."""

import tempfile

import torch
from skorch import NeuralNet
from skorch.callbacks import Checkpoint, LoadInitState


class RisingLoss(torch.nn.Module):
    """Each update adds 1 to the weight, which is also the validation loss."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        return -self.weight if self.training else self.weight


class OwnLoss(torch.nn.Module):
    def forward(self, loss, target):
        return loss


with tempfile.TemporaryDirectory() as folder:
    for _ in range(2):
        best = Checkpoint(dirname=folder)
        net = NeuralNet(RisingLoss, OwnLoss, lr=1.0, callbacks=[LoadInitState(best), best], verbose=0)
        net.fit(torch.zeros(5, 1), torch.zeros(5, 1), epochs=1)
    saved = torch.load(f"{folder}/params.pt")["weight"].item()

print(f"after the losses 1 and 2: expected the model with 1.0, seen {saved}")
assert saved == 2.0

"""A resumed net starts the count of `EarlyStopping` again, although its history holds the scores."""

import tempfile

import torch
from skorch import NeuralNet
from skorch.callbacks import Checkpoint, EarlyStopping, LoadInitState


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


def epochs_trained(*epochs_of_each_job):
    with tempfile.TemporaryDirectory() as folder:
        for epochs in epochs_of_each_job:
            last = Checkpoint(monitor=None, dirname=folder)
            callbacks = [LoadInitState(last), last, EarlyStopping(patience=3)]
            net = NeuralNet(RisingLoss, OwnLoss, lr=1.0, callbacks=callbacks, verbose=0)
            net.fit(torch.zeros(5, 1), torch.zeros(5, 1), epochs=epochs)
    return len(net.history)


whole, resumed = epochs_trained(10), epochs_trained(3, 7)
print(f"expected a stop after {whole} epochs, seen {resumed}")
assert (whole, resumed) == (4, 7)

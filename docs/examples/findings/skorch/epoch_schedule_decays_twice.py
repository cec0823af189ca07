"""When training goes on, a `StepLR` that steps with each epoch applies its last decay a second time."""

import torch
from skorch import NeuralNet
from skorch.callbacks import LRScheduler


def rates(*epochs_of_each_fit):
    scheduler = LRScheduler("StepLR", step_size=1, gamma=0.5)
    net = NeuralNet(torch.nn.Linear(1, 1), torch.nn.MSELoss, lr=1.0, train_split=None, callbacks=[scheduler], verbose=0)
    for epochs in epochs_of_each_fit:
        net.partial_fit(torch.zeros(3, 1), torch.zeros(3, 1), epochs=epochs)
    return net.history[:, "event_lr"]


whole, continued = rates(2), rates(1, 1)
print(f"the epochs' rates: expected {whole}, seen {continued}")
assert (whole, continued) == ([1.0, 0.5], [1.0, 0.25])

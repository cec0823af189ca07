"""When training goes on, a scheduler that steps with each batch is set to the number of epochs so far."""

import torch
from skorch import NeuralNet
from skorch.callbacks import LRScheduler


def rates(*epochs_of_each_fit):
    scheduler = LRScheduler("LambdaLR", lr_lambda=lambda batches: 0.5**batches, step_every="batch")
    net = NeuralNet(
        torch.nn.Linear(1, 1),
        torch.nn.MSELoss,
        lr=1.0,
        batch_size=1,
        train_split=None,
        callbacks=[scheduler],
        verbose=0,
    )
    for epochs in epochs_of_each_fit:
        net.partial_fit(torch.zeros(3, 1), torch.zeros(3, 1), epochs=epochs)
    return net.history[-1, "batches", :, "event_lr"]


whole, continued = rates(2), rates(1, 1)
print(f"the second epoch's rates: expected {whole}, seen {continued}")
assert (whole[0], continued[0]) == (0.125, 0.5)

"""A new `fit` restarts the count of `GradientAccumulation` but keeps the open window's gradients."""

import torch
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.learner import Learner


class Watching(Callback):
    order = 100

    def before_step(self):
        gradients.append(self.model.bias.grad.item())


def loss(prediction, target):
    return prediction.sum()  # Each batch's gradient of the bias is 1, and so is a window's mean.


gradients = []
batches = [(torch.ones(1, 1), torch.ones(1, 1))] * 3
learner = Learner(DataLoaders(batches, batches, device="cpu"), torch.nn.Linear(1, 1), loss)
for _ in range(2):
    learner.fit(1, cbs=[GradientAccumulation(2), Watching()])

print(f"the gradient of each fit's update: expected [1.0, 1.0], seen {gradients}")
assert gradients == [1.0, 1.5]

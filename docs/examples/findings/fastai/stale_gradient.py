"""After an exception or Ctrl-C between the backward pass and the step, the next `fit` adds that gradient in."""

import contextlib

import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner


class InterruptedOnce(Callback):
    def before_step(self):
        gradients.append(self.model.bias.grad.item())
        if len(gradients) == 1:
            raise KeyboardInterrupt


gradients = []
loaders = DataLoaders(*[[(torch.ones(1, 1), torch.ones(1, 1))]] * 2, device="cpu")
learner = Learner(loaders, torch.nn.Linear(1, 1), lambda prediction, target: prediction.sum(), cbs=InterruptedOnce())
with contextlib.suppress(KeyboardInterrupt):
    learner.fit(1)
learner.fit(1)

print(f"the second fit's first gradient: expected 1.0, seen {gradients[1]}")
assert gradients == [1.0, 2.0]

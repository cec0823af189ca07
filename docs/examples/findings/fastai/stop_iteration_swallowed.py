"""A `StopIteration` with a message, raised in a callback, silently skips the callbacks after it."""

import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner


class Failing(Callback):
    def after_epoch(self):
        raise StopIteration("a bug")


class Later(Callback):
    def after_epoch(self):
        ran.append(self.epoch)


ran = []
batches = [(torch.ones(1, 1), torch.ones(1, 1))] * 3
learner = Learner(DataLoaders(batches, batches, device="cpu"), torch.nn.Linear(1, 1), torch.nn.MSELoss())
learner.fit(2, cbs=[Failing(), Later()])

print(f"expected an exception, seen a normal return with {len(ran)} of 2 calls of the later callback")
assert not ran

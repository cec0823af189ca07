"""An exception without a message, as from a bare `assert` in a callback, reaches the caller as an `IndexError`."""

import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner


class Failing(Callback):
    def after_batch(self):
        raise NotImplementedError


batches = [(torch.ones(1, 1), torch.ones(1, 1))] * 3
learner = Learner(DataLoaders(batches, batches, device="cpu"), torch.nn.Linear(1, 1), torch.nn.MSELoss())
try:
    learner.fit(1, cbs=Failing())
except Exception as error:
    seen = type(error).__name__

print(f"expected NotImplementedError, seen {seen}")
assert seen == "IndexError"

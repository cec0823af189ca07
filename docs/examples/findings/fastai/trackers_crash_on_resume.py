"""With `start_epoch`, callbacks that track a metric look for it in the skipped epochs, and raise an `IndexError`."""

import tempfile

import torch
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.data.core import DataLoaders
from fastai.learner import Learner

loaders = DataLoaders(*[[(torch.ones(1, 1), torch.ones(1, 1))] * 3] * 2, device="cpu")
errors = []
with tempfile.TemporaryDirectory() as folder:
    for tracker in (EarlyStoppingCallback(), SaveModelCallback()):
        try:
            Learner(loaders, torch.nn.Linear(1, 1), torch.nn.MSELoss(), path=folder).fit(2, cbs=tracker, start_epoch=1)
        except Exception as error:
            errors.append(type(error).__name__)

print(f"expected two resumed runs, seen {errors}")
assert errors == ["IndexError"] * 2

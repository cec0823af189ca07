"""With `start_epoch`, the skipped epochs still run their hooks, so `SaveModelCallback` overwrites their files."""

import tempfile

import torch
from fastai.callback.tracker import SaveModelCallback
from fastai.data.core import DataLoaders
from fastai.learner import Learner

batches = [(torch.ones(1, 1), torch.ones(1, 1))] * 3
learner = Learner(DataLoaders(batches, batches, device="cpu"), torch.nn.Linear(1, 1), torch.nn.MSELoss())
with tempfile.TemporaryDirectory() as folder:
    learner.path, learner.model_dir = type(learner.path)(folder), "."
    learner.fit(2, cbs=SaveModelCallback(every_epoch=True))
    before = torch.load(f"{folder}/model_0.pth")["weight"]
    learner.fit(3, cbs=SaveModelCallback(every_epoch=True), start_epoch=2)
    after = torch.load(f"{folder}/model_0.pth")["weight"]

print(f"epoch 0's file after resuming: expected kept, seen {'kept' if before == after else 'overwritten'}")
assert before != after

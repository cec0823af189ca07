"""When `Checkpoint` cannot save, `fit` returns normally, and its history says that the checkpoint was saved."""

import tempfile
import warnings
from pathlib import Path

import torch
from skorch import NeuralNet
from skorch.callbacks import Checkpoint

with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True, action="always") as heard:
    saver = Checkpoint(monitor=None, dirname=folder, f_params="no such folder/params.pt")
    net = NeuralNet(torch.nn.Linear(1, 1), torch.nn.MSELoss, train_split=None, callbacks=[saver], verbose=0)
    net.fit(torch.zeros(3, 1), torch.zeros(3, 1), epochs=1)
    files = list(Path(folder).rglob("params.pt"))

told = [each for each in heard if "params.pt" in str(each.message)]
print(f"expected an error or a warning, seen {len(files)} files and {len(told)} warnings")
assert (files, told, net.history[-1, "event_cp"]) == ([], [], True)

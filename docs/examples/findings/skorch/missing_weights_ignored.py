"""If the weights' file is missing, `LoadInitState` loads the history alone, and goes on with an untrained model."""

import tempfile
from pathlib import Path

import torch
from skorch import NeuralNet
from skorch.callbacks import Checkpoint, LoadInitState

with tempfile.TemporaryDirectory() as folder:
    for epochs in (3, 1):
        Path(folder, "params.pt").unlink(missing_ok=True)
        last = Checkpoint(monitor=None, dirname=folder)
        callbacks = [LoadInitState(last), last]
        net = NeuralNet(torch.nn.Linear(1, 1), torch.nn.MSELoss, train_split=None, callbacks=callbacks, verbose=0)
        net.fit(torch.zeros(3, 1), torch.zeros(3, 1), epochs=epochs)

print(f"without the weights: expected an error or epoch 1, seen epoch {net.history[-1, 'epoch']}")
assert net.history[-1, "epoch"] == 4

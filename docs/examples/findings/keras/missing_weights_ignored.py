"""If the backup's weights are missing, `BackupAndRestore` skips the saved epochs on an untrained model."""

import os
import tempfile
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch


def new_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


with tempfile.TemporaryDirectory() as folder:
    for epochs in (2, 3):
        Path(folder, "latest.weights.h5").unlink(missing_ok=True)
        backup = keras.callbacks.BackupAndRestore(folder, delete_checkpoint=False)
        history = new_model().fit(torch.ones(1, 1), torch.ones(1, 1), epochs=epochs, callbacks=[backup], verbose=0)

print(f"without the weights: expected an error or the epochs [0, 1, 2], seen {history.epoch}")
assert history.epoch == [2]

"""In the first epoch after resuming, `BackupAndRestore(save_freq=N)` saves the epoch as 0."""

import contextlib
import os
import tempfile

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch


def new_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


class Crash(keras.callbacks.Callback):
    def __init__(self, after_batches):
        self.left = after_batches

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            raise InterruptedError


loader = torch.utils.data.DataLoader([(torch.ones(1), torch.ones(1))] * 4)
with tempfile.TemporaryDirectory() as folder:
    for crash in ([Crash(after_batches=9)], [Crash(after_batches=1)], []):
        model, backup = new_model(), keras.callbacks.BackupAndRestore(folder, save_freq=1, delete_checkpoint=False)
        with contextlib.suppress(InterruptedError):
            model.fit(loader, epochs=3, callbacks=[backup, *crash], shuffle=False, verbose=0)

print(f"after two crashes in the third epoch: expected the epochs [2], seen {model.history.epoch}")
assert model.history.epoch == [0, 1, 2]

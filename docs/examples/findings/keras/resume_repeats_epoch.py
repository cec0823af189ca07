"""A backup from inside an epoch has that moment's weights, and the resumed run trains the whole epoch again."""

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
    for crash in ([Crash(after_batches=3)], []):
        model, backup = new_model(), keras.callbacks.BackupAndRestore(folder, save_freq=1, delete_checkpoint=False)
        with contextlib.suppress(InterruptedError):
            model.fit(loader, callbacks=[backup, *crash], shuffle=False, verbose=0)

print(f"an epoch of 4 batches, resumed after 3: expected 4 updates, seen {int(model.optimizer.iterations)}")
assert int(model.optimizer.iterations) == 7

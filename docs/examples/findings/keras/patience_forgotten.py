"""Resumed by `BackupAndRestore`, `EarlyStopping` forgets its best score and its count."""

import os
import tempfile

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch


def new_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def rising_score(epoch, logs):
    logs["score"] = float(epoch)


def epochs_trained(*epochs_of_each_job):
    with tempfile.TemporaryDirectory() as folder:
        for epochs in epochs_of_each_job:
            callbacks = [
                keras.callbacks.LambdaCallback(on_epoch_end=rising_score),
                keras.callbacks.EarlyStopping("score", patience=3, mode="min"),
                keras.callbacks.BackupAndRestore(folder, delete_checkpoint=False),
            ]
            history = new_model().fit(torch.ones(1, 1), torch.ones(1, 1), epochs=epochs, callbacks=callbacks, verbose=0)
    return history.epoch[-1] + 1


whole, resumed = epochs_trained(10), epochs_trained(3, 10)
print(f"expected a stop after {whole} epochs, seen {resumed}")
assert (whole, resumed) == (4, 7)

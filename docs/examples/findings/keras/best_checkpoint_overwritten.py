"""Resumed by `BackupAndRestore`, `ModelCheckpoint` forgets its best score, and saves a worse model as the best."""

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


with tempfile.TemporaryDirectory() as folder:
    for epochs in (2, 3):
        best = keras.callbacks.ModelCheckpoint(f"{folder}/best.keras", "score", save_best_only=True, mode="min")
        backup = keras.callbacks.BackupAndRestore(f"{folder}/backup", delete_checkpoint=False)
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=rising_score), best, backup]
        new_model().fit(torch.ones(1, 1), torch.ones(1, 1), epochs=epochs, callbacks=callbacks, verbose=0)

print(f"the saved model's score: expected 0.0, seen {best.best}")
assert best.best == 2.0

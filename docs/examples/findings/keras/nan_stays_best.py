"""If the first score is NaN, `ModelCheckpoint(save_best_only=True)` takes it for the best, and never saves again."""

import os
import tempfile

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch


def add_score(epoch, logs):
    logs["score"] = [float("nan"), 2.0, 1.0][epoch]


model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
with tempfile.TemporaryDirectory() as folder:
    best = keras.callbacks.ModelCheckpoint(f"{folder}/{{epoch}}.keras", "score", save_best_only=True, mode="min")
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=add_score), best]
    model.fit(torch.ones(1, 1), torch.ones(1, 1), epochs=3, callbacks=callbacks, verbose=0)
    files = os.listdir(folder)

print(f"expected 3.keras among the files, seen {files}")
assert files == ["1.keras"]

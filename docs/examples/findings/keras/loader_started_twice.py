"""`fit` starts a torch loader twice in each epoch, and each start forks its workers."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch


class Loader(torch.utils.data.DataLoader):
    starts = 0

    def __iter__(self):
        self.starts += 1
        return super().__iter__()


model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
samples = [(torch.ones(1), torch.ones(1))] * 3
model.fit(torch.utils.data.DataLoader(samples), shuffle=False, verbose=0)  # This builds the loss.
loader = Loader(samples)
model.fit(loader, epochs=3, shuffle=False, verbose=0)

print(f"expected 3 iter() calls in 3 epochs, seen {loader.starts}")
assert loader.starts == 6

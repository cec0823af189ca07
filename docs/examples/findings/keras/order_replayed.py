"""Under `initial_epoch`, a sampler is told the first epochs again, so it repeats their order."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch


class Sampler(torch.utils.data.SequentialSampler):
    def set_epoch(self, epoch):
        told.append(epoch)


model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
samples = [(torch.ones(1), torch.ones(1))] * 3
runs = []
for first in (0, 2):
    told = []
    loader = torch.utils.data.DataLoader(samples, sampler=Sampler(samples))
    model.fit(loader, epochs=4, initial_epoch=first, shuffle=False, verbose=0)
    runs.append(told[-2:])

print(f"the sampler in the last two epochs: expected {runs[0]}, seen {runs[1]}")
assert runs == [[3, 4], [1, 2]]

"""Under `initial_epoch`, the validation loader's sampler is told its first epochs again."""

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
training = torch.utils.data.DataLoader(samples)
latest = []
for first in (0, 2):
    told = []
    validation = torch.utils.data.DataLoader(samples, sampler=Sampler(samples))
    model.fit(training, validation_data=validation, epochs=3, initial_epoch=first, shuffle=False, verbose=0)
    latest.append(told[-1])

print(f"the validation sampler after the last epoch: expected {latest[0]}, seen {latest[1]}")
assert latest[1] < latest[0]

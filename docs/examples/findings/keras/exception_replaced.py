"""An exception that cannot be built from a message alone leaves a layer as a `RuntimeError`."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch


class BadBatch(Exception):
    def __init__(self, *, number):
        super().__init__(f"batch {number} is bad")


class Failing(keras.Model):
    def call(self, inputs, training=False):
        if training:
            raise BadBatch(number=0)
        return inputs


model = Failing()
model.compile("sgd", "mse")
try:
    model.fit(torch.ones(1, 1), torch.ones(1, 1), verbose=0)
except Exception as error:
    seen = type(error).__name__

print(f"expected BadBatch, seen {seen}")
assert seen == "RuntimeError"

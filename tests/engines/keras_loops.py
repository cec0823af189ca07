"""Keras on torch, with `fit` and with a loop of the user's. It writes what was found to `found.json`."""

import json
from pathlib import Path

import keras
import torch
from torch.utils.data import DataLoader, TensorDataset

import conformance


def make_model():
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(8),
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(1),
    ]
    return keras.Sequential([keras.Input((4,)), *layers])


def loader():
    return DataLoader(TensorDataset(torch.randn(48, 4), torch.randn(48, 1)), 4)


def fit(data):
    model = make_model()
    model.compile(keras.optimizers.Adam(), "mse")
    model.fit(**data(), epochs=4, verbose=0)
    model.predict(torch.randn(4, 4), verbose=0)
    return model


def own_loop(*, clears=True, trains=True, evaluates_in_training=False):
    model = make_model()
    optimizer = keras.optimizers.Adam()
    batches = loader()
    for _ in range(4):
        for x, y in batches:
            loss = ((model(x, training=True) if trains else model(x)) - y).square().mean()
            if clears:
                model.zero_grad()
            loss.backward()
            with torch.no_grad():
                optimizer.apply([weight.value.grad for weight in model.trainable_weights], model.trainable_weights)
        with torch.no_grad():
            for x, _ in loader():
                model(x, training=evaluates_in_training)
    return model


PROGRAMS = {
    "fit_on_arrays": lambda: fit(lambda: {"x": torch.randn(48, 4), "y": torch.randn(48, 1), "validation_split": 0.25}),
    "fit_on_loaders": lambda: fit(lambda: {"x": loader(), "validation_data": loader()}),
    "none": own_loop,
    "no_zero_grad": lambda: own_loop(clears=False),
    "no_train": lambda: own_loop(trains=False),
    "no_eval": lambda: own_loop(evaluates_in_training=True),
}


def watch(program):
    with conformance.watch(quiet=True) as watched:
        model = program()
    pairs = zip(model.weights, program().weights, strict=True)
    return {
        "results": {result.id: [result.status, result.message] for result in watched.report.results},
        "optimizer_seconds": watched.profile.split()["optimizer"],
        "is_as_alone": all(torch.equal(ours.value, theirs.value) for ours, theirs in pairs),
    }


if __name__ == "__main__":
    Path("found.json").write_text(json.dumps({name: watch(program) for name, program in PROGRAMS.items()}))

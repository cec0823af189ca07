"""A small task that can be learned, and a loop with places to go wrong in."""

import io

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.watch.helpers import watched

_generator = torch.Generator().manual_seed(0)
X = torch.randn(384, 12, generator=_generator)
Y = (X @ torch.randn(12, 4, generator=_generator)).argmax(1)
TRAINED, HELD_OUT = TensorDataset(X[:256], Y[:256]), TensorDataset(X[256:], Y[256:])
STEPS = 16
"""In an epoch."""


def classifier(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 24), *more, nn.ReLU(), nn.Linear(24, 4))


def adam(model, rate=0.01):
    return torch.optim.Adam(model.parameters(), rate)


def nothing(*_):
    pass


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def shuffled():
    return DataLoader(TRAINED, 16, shuffle=True)


def through_a_file(contents):
    file = io.BytesIO()
    torch.save(contents, file)
    file.seek(0)
    return torch.load(file)


def train(model=None, optimizer=None, *, loss=F.cross_entropy, loader=None, epochs=3, **hooks):
    model = classifier() if model is None else model
    optimizer = optimizer or adam(model)
    loader = DataLoader(TRAINED, 16, shuffle=True) if loader is None else loader
    for _ in range(epochs):
        model.train()
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss(model(inputs), targets).backward()
            hooks.get("before_step", nothing)()
            optimizer.step()
            hooks.get("after_step", nothing)()
        hooks.get("after_epoch", nothing)()
    return model


def evaluate(model, loader=None):
    model.eval()
    with torch.no_grad():
        for inputs, _ in DataLoader(HELD_OUT, 32) if loader is None else loader:
            model(inputs)


def findings(program, *args):
    """Return "fail" or "note" by a check's id, and all that the findings say."""
    results = [result for result in watched(program, *args).report.results if result.failed or result.has_note]
    return {result.id: "fail" if result.failed else "note" for result in results}, "\n".join(
        result.message for result in results
    )


class Programs(dict):
    """Collects a file's programs, each with what has to be found in it and with words that the finding has."""

    def add(self, expected, *words):
        def collect(program):
            self[program.__name__] = program, expected, words
            return program

        return collect

    def fails(self, check_id, *words, also=None):
        return self.add({check_id: "fail"} | (also or {}), *words)

    def notes(self, check_id, *words):
        return self.add({check_id: "note"}, *words)

    def sound(self, program):
        return self.add({})(program)

    def judge(self, name):
        program, expected, words = self[name]
        found, said = findings(program)
        assert found == expected, said
        for word in words:
            assert word in said, said
        assert not expected or "/tests/watch/outcomes/" in said

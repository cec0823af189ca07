"""Loaders that shuffle or augment with state of their own, each in another place. Each gives four batches."""

import random
from collections import deque
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from tests.trainer.noisy import Samples

PLAIN = Samples(augmented=False)


class Indexed(Dataset):
    """The module calls `reshuffle`, which a subclass defines, at each epoch's start or end."""

    def __len__(self):
        return 8


class OwnList(Indexed):
    def __init__(self):
        self.order = list(range(8))

    def __getitem__(self, at):
        return PLAIN[int(self.order[at])]

    def reshuffle(self):
        random.shuffle(self.order)


class Resampled(OwnList):
    def reshuffle(self):
        self.order = np.random.randint(0, 100, 8)


class PermutedTensor(OwnList):
    def __init__(self):
        self.order = torch.arange(8)

    def reshuffle(self):
        self.order = self.order[torch.randperm(8)]


class Records(Indexed):
    def __init__(self):
        self.records = [(Path(f"{number}.png"), number) for number in range(8)]

    def __getitem__(self, at):
        return PLAIN[self.records[at][1]]

    def reshuffle(self):
        random.shuffle(self.records)


class Rows(Indexed):
    """Shuffles the samples themselves, with their labels."""

    def __init__(self):
        self.inputs = np.arange(24, dtype=np.float32).reshape(8, 3) / 24
        self.labels = torch.arange(8.0).reshape(8, 1) % 3

    def __getitem__(self, at):
        return torch.tensor(self.inputs[at]), self.labels[at]

    def reshuffle(self):
        order = np.random.permutation(8)
        self.inputs[:] = self.inputs[order]
        self.labels = self.labels[order]


class Curriculum(Indexed):
    def __init__(self):
        self.strength = 0.0
        self.bounds = (0, 1)

    def __getitem__(self, at):
        inputs, label = PLAIN[at]
        return inputs.clamp(*self.bounds) * (1 + self.strength), label

    def reshuffle(self):
        self.strength += 0.25
        self.bounds = (0, self.bounds[1] * 0.75)


class Transformed(Indexed):
    def __init__(self, transform):
        self.transform = transform

    def __getitem__(self, at):
        inputs, label = PLAIN[at]
        return self.transform(inputs), label


class Jitter:
    def __init__(self):
        self.noise = np.random.default_rng(3)

    def __call__(self, inputs):
        return inputs + self.noise.random() / 8


class LazyJitter(torch.nn.Module):
    noise = None

    def forward(self, inputs):
        if self.noise is None:
            self.noise = random.Random(3)
        return inputs + self.noise.random() / 8


class Chain:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, inputs):
        for transform in self.transforms:
            inputs = transform(inputs)
        return inputs


def mixing(rows, generator):
    inputs, labels = default_collate(rows)
    return [inputs * torch.rand((), generator=generator), labels]


def closing_over_a_generator():
    noise = np.random.RandomState(3)
    return lambda inputs: inputs + noise.rand() / 8


class ArraySampler:
    def __init__(self):
        self.order = np.arange(8)

    def __len__(self):
        return 8

    def __iter__(self):
        np.random.shuffle(self.order)
        yield from self.order.tolist()


class ByClass:
    """A batch sampler that takes turns through each class's indices, and shuffles them when they run out."""

    def __init__(self):
        self.indices = {"low": [0, 1, 2], "high": [3, 4, 5, 6, 7]}
        self.left = {"low": deque(), "high": deque()}

    def __len__(self):
        return 4

    def __iter__(self):
        return iter([[self.take(name) for name in self.indices] for _ in range(4)])

    def take(self, name):
        if not self.left[name]:
            random.shuffle(self.indices[name])
            self.left[name].extend(self.indices[name])
        return self.left[name].popleft()


class CountedPasses(IterableDataset):
    def __init__(self):
        self.laps = 0

    def __iter__(self):
        self.laps += 1
        return (PLAIN[index] for index in random.Random(self.laps).sample(range(8), 8))


SHARED = random.Random()
SHARDS = []


class GlobalStream(IterableDataset):
    def __init__(self):
        SHARED.seed(3)  # As a new process would have them.
        SHARDS[:] = ["0", "2", "4", "6"]

    def __iter__(self):
        SHARED.shuffle(SHARDS)
        return (PLAIN[int(shard) + offset] for shard in list(SHARDS) for offset in (0, 1))


class FilesByClass(Indexed):
    def __init__(self):
        self.files = {name: [f"{4 * row + column}.png" for column in range(4)] for row, name in enumerate("ab")}

    def __getitem__(self, at):
        return PLAIN[int(self.files["ab"[at % 2]][at // 2].removesuffix(".png"))]

    def reshuffle(self):
        random.shuffle(self.files["b"])


class Tensors(TensorDataset):
    def __init__(self):
        super().__init__(torch.arange(24.0).reshape(8, 3) / 24, torch.arange(8.0).reshape(8, 1) % 3)

    def reshuffle(self):
        order = torch.randperm(8)
        self.tensors = tuple(tensor[order] for tensor in self.tensors)


class Frame(Indexed):
    def __init__(self):
        self.table = pandas.DataFrame({"number": range(8), "name": list("abcdefgh")})

    def __getitem__(self, at):
        return PLAIN[int(self.table.number[at])]

    def reshuffle(self):
        self.table = self.table.sample(frac=1).reset_index(drop=True)


class Lookup:
    def __init__(self):
        self.places = list(range(8))


class WithHelpers(Indexed):
    """Has a cursor, settings in a namespace, an index of its own class, and a generator for each worker."""

    def __init__(self):
        self.cursor = 0
        self.settings = SimpleNamespace(offset=0)
        self.lookup = Lookup()
        self.generators = {}

    def __getitem__(self, at):
        self.cursor = (self.cursor + 1) % 5
        noise = self.generators.setdefault(0, np.random.default_rng(3))
        return PLAIN[self.lookup.places[at] + self.cursor + self.settings.offset + int(noise.integers(9))]

    def reshuffle(self):
        self.settings.offset += 1
        random.shuffle(self.lookup.places)


class Slotted:
    __slots__ = ("noise",)

    def __init__(self):
        self.noise = random.Random(3)

    def __call__(self, inputs):
        return inputs + self.noise.random() / 8


MADE_LATE, LAPS = None, 0


class AssigningGlobals(IterableDataset):
    def __init__(self):
        globals().update(MADE_LATE=None, LAPS=0)

    def __iter__(self):
        global MADE_LATE, LAPS
        MADE_LATE = MADE_LATE or random.Random(3)
        LAPS += 1
        return (PLAIN[index + LAPS] for index in MADE_LATE.sample(range(8), 8))


SHUFFLING = {
    "files by class": lambda: DataLoader(FilesByClass(), 2),
    "tensors": lambda: DataLoader(Tensors(), 2),
    "frame": lambda: DataLoader(Frame(), 2),
    "helpers": lambda: DataLoader(WithHelpers(), 2),
    "slots": lambda: DataLoader(Transformed(Slotted()), 2),
    "assigned globals": lambda: DataLoader(AssigningGlobals(), 2),
    "dataset's list": lambda: DataLoader(OwnList(), 2),
    "list replaced by an array": lambda: DataLoader(Resampled(), 2),
    "dataset's tensor": lambda: DataLoader(PermutedTensor(), 2),
    "records": lambda: DataLoader(Records(), 2),
    "rows": lambda: DataLoader(Rows(), 2),
    "curriculum": lambda: DataLoader(Curriculum(), 2),
    "chained transform": lambda: DataLoader(Subset(Transformed(Chain(abs, Jitter())), range(8)), 2, shuffle=True),
    "lazy generator": lambda: DataLoader(Transformed(torch.nn.Sequential(LazyJitter())), 2),
    "closure": lambda: DataLoader(ConcatDataset([Transformed(closing_over_a_generator())]), 2),
    "collate": lambda: DataLoader(PLAIN, 2, collate_fn=partial(mixing, generator=torch.Generator().manual_seed(3))),
    "sampler's array": lambda: DataLoader(PLAIN, 2, sampler=ArraySampler()),
    "queues by class": lambda: DataLoader(PLAIN, batch_sampler=ByClass()),
    "stream's counter": lambda: DataLoader(CountedPasses(), 2),
    "globals": lambda: DataLoader(GlobalStream(), 2),
}

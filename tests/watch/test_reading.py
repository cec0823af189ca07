"""Lengths are worked out from their code, which never runs."""

import math

import numpy as np
import pytest
import torch
from torch.utils import data

from conformance.watching.runtime.reading import length_of

ROWS = data.TensorDataset(torch.zeros(11, 2))


def sized(length):
    members = {"__len__": length, "items": [1, 2, 3], "array": np.zeros((5, 2)), "size": property(lambda self: 7)}
    return type("Sized", (), members)()


@pytest.mark.parametrize(
    "value",
    [
        ROWS,
        data.Subset(ROWS, range(4)),
        data.ConcatDataset([ROWS, ROWS]),
        data.RandomSampler(ROWS),
        data.RandomSampler(ROWS, True, 30),
        data.DistributedSampler(ROWS, 2, 0),
        data.BatchSampler(data.SequentialSampler(ROWS), 4, drop_last=True),
        data.BatchSampler(data.SequentialSampler(ROWS), 4, drop_last=False),
        torch.zeros(6, 1),
        sized(lambda self: len(self.items) * 2 + 1),
        sized(lambda self: self.size // 2 + (self.size % 2 > 0)),
        sized(lambda self: self.array.shape[0]),
        sized(lambda self: math.ceil(self.size / 2)),
        sized(lambda self: 1 if self.items is None else min(self.size, 4)),
    ],
)
def test_a_simple_length_is_what_len_gives(value):
    assert length_of(value) == len(value)


@pytest.mark.parametrize(
    "length",
    [
        lambda self: self.items.pop(),
        lambda self: sum(1 for _ in self.items),
        lambda self: len(self),
        lambda self: self.absent,
        lambda self: self.size // 0,
        lambda self: "seven",
    ],
)
def test_any_other_is_unknown_and_has_no_effect(length):
    value = sized(length)
    assert length_of(value) is None
    assert value.items == [1, 2, 3]

"""Adds up the scores of a stretch's batches. They are collected on their device, and sent many at a time."""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from conformance.watching.gauges.scoring import Score
from conformance.watching.measures.figures import Quantity, Sums
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.values import by_kind, unseen

_AT_A_TIME = 128


class _Label(NamedTuple):
    key: tuple[Hashable, Quantity]
    is_mean: bool
    samples: int
    terms: int | None
    """`None` if the device has counted them."""


class ScoreTally:
    def __init__(self, courier: Courier) -> None:
        self.sums: dict[tuple[Hashable, Quantity], Sums] = {}
        """By what has given the scores, and their quantity. It has only those that have arrived."""
        self._courier = courier
        self._labels: list[_Label] = []
        self._values: list[torch.Tensor] = []
        """For each label, its mean and then its terms, or the mean again."""

    def add(self, source: Hashable, scores: list[Score]) -> None:
        for score in scores:
            terms = score.terms if isinstance(score.terms, int) else None
            self._labels.append(_Label((source, score.quantity), score.is_mean, score.samples, terms))
            counted = score.mean if isinstance(score.terms, int) else score.terms
            with unseen():
                self._values.append(torch.stack([score.mean.float(), counted.float()]))
        if len(self._labels) >= _AT_A_TIME:
            self.flush()

    def flush(self) -> None:
        labels = self._labels
        if not labels:
            return
        with unseen():
            groups = by_kind(self._values)
            joined = [torch.cat([self._values[position] for position in group]) for group in groups]
        self._labels = []
        self._values = []

        def deliver(values: list[list[float]]) -> None:
            for group, numbers in zip(groups, values, strict=True):
                for position, mean, counted in zip(group, numbers[::2], numbers[1::2], strict=True):
                    label = labels[position]
                    sums = self.sums.setdefault(label.key, Sums(label.key[1], label.is_mean))
                    sums.add(mean, label.samples, counted if label.terms is None else label.terms)

        self._courier.send(joined, deliver)

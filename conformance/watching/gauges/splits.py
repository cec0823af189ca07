"""Reads which samples of a dataset a loader can reach, where torch's subsets and samplers say so."""

from itertools import count
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch.utils.data import RandomSampler, SequentialSampler, Subset, SubsetRandomSampler

from conformance.watching.bounds import forget_oldest
from conformance.watching.gauges.listings import listing_of
from conformance.watching.gauges.twins import contents_of
from conformance.watching.measures.samples import Split
from conformance.watching.runtime.reading import length_of
from conformance.watching.runtime.static import attributes_of, defining_class, is_a, is_one_of
from conformance.watching.runtime.values import numbers_on_host, unseen

_MOST_INDICES = 2**20
_DEEPEST = 4


class Splits:
    def __init__(self) -> None:
        self._wholes: dict[int, tuple[ref[Any], int]] = {}
        """By a dataset's id, it and its number. Another may come to have that id."""
        self._numbers = count()

    def split_of(self, loader: Any, size: int | None) -> Split | None:
        """Return `None` unless the loader reads known rows of a dataset. `size` is that of its own."""
        dataset = attributes_of(loader).get("dataset")
        sampler = attributes_of(loader).get("sampler")
        indices = indices_of(sampler) if type(sampler) is SubsetRandomSampler else None
        if indices is None and not _reads_all(loader):
            return None
        if indices is None and (inner := subset_inside(dataset, size)) is not None:
            dataset = inner
        for _ in range(_DEEPEST):
            if not is_a_subset(dataset):
                break
            own = indices_of(dataset)
            if own is None or (indices is not None and not all(0 <= index < len(own) for index in indices)):
                return None
            indices = own if indices is None else [own[index] for index in indices]
            dataset = attributes_of(dataset).get("dataset")
        whole = self._number_of(dataset)
        if whole is not None and indices is None and size and size <= _MOST_INDICES:
            contents = contents_of(dataset, size)
            return Split(whole, 2**size - 1, is_all=True, contents=contents, listing=listing_of(dataset, size))
        if whole is None or not indices or min(indices) < 0 or max(indices) >= _MOST_INDICES:
            return None
        is_read = np.zeros(max(indices) + 1, dtype=bool)
        is_read[indices] = True
        rows = int.from_bytes(np.packbits(is_read, bitorder="little").tobytes(), "little")
        return Split(whole, rows, contents=contents_of(dataset, length_of(dataset) or 0))

    def _number_of(self, dataset: Any) -> int | None:
        known = self._wholes.get(id(dataset))
        if known is None or known[0]() is not dataset:
            try:
                known = self._wholes[id(dataset)] = ref(dataset), next(self._numbers)
            except TypeError:  # It is a list.
                return None
            forget_oldest(self._wholes)
        return known[1]


def _reads_all(loader: Any) -> bool:
    """Return whether torch's own sampler draws from the loader's whole dataset. A batch sampler may draw any part."""
    settings = attributes_of(loader)
    is_torchs = is_one_of(type(settings.get("sampler")), SequentialSampler, RandomSampler)
    return is_torchs and settings.get("batch_size") is not None


def is_a_subset(dataset: Any) -> bool:
    return defining_class(type(dataset), "__getitem__") is Subset


def subset_inside(dataset: Any, size: int | None) -> Any:
    """Return the one subset that a dataset of the same length wraps, as to give it a transform."""
    held = [value for value in attributes_of(dataset).values() if is_a_subset(value)]
    if is_a_subset(dataset) or len(held) != 1:
        return None
    return held[0] if len(indices_of(held[0]) or ()) == size else None


def indices_of(holder: Any) -> list[int] | None:
    indices: Any = attributes_of(holder).get("indices")
    if type(indices) is torch.Tensor:
        with unseen():
            is_readable = indices.is_cpu and indices.dim() == 1 and len(indices) <= _MOST_INDICES
            return list(map(int, numbers_on_host(indices))) if is_readable else None
    is_a_row = is_one_of(type(indices), list, tuple, range) or (type(indices) is np.ndarray and indices.ndim == 1)
    if not is_a_row or len(indices) > _MOST_INDICES:
        return None
    are_plain = all(type(index) is int or is_a(index, np.integer) for index in indices)
    return list(map(int, indices)) if are_plain else None

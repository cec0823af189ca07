"""Gets a `DataLoader` past batches by drawing their indices, without loading their samples."""

import copy
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def is_read_by_index(loader: Any) -> bool:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))


def can_skip_exactly(loader: Any) -> bool:
    """Whether loading leaves no trace but in the generators and attributes that a resumed run restores anyway.

    Workers have generators of their own, which only loading the earlier samples brings to where they were.
    """
    return is_read_by_index(loader) and not loader.num_workers


def skip(iterator: Any, count: int) -> None:
    """Drop the indices of `count` batches, in the iterator of a loader without workers."""
    indices = iterator._sampler_iter  # noqa: SLF001 (torch has no public way to advance it)
    next(islice(indices, count, count), None)


def starting_after(loader: DataLoader[Any], count: int) -> Iterator[Any]:
    """Start a copy of the loader past `count` batches. Workers get their indices too early for `skip`."""
    duplicate = copy.copy(loader)
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(duplicate).update({name: _Rest(getattr(loader, name), count), "persistent_workers": False})
    return iter(duplicate)


class _Rest:
    """A sampler without its first `count` items."""

    def __init__(self, indices: Iterable[Any], count: int) -> None:
        self._indices = indices
        self._count = count

    def __iter__(self) -> Iterator[Any]:
        yield from islice(self._indices, self._count, None)

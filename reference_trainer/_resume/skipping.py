"""Gets a `DataLoader` past batches by drawing their indices, without loading their samples."""

import copy
import random
import types
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_DEPTH = 6
_WIDTH = 64


def is_read_by_index(loader: Any) -> bool:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))


def can_skip_exactly(loader: Any) -> bool:
    """Whether loading leaves no trace but in the global generators, which a resumed run restores anyway.

    Workers have generators of their own, which only loading the earlier samples brings to where they were.
    """
    if not is_read_by_index(loader) or loader.num_workers:
        return False
    return not _reaches_generator([loader.dataset, loader.collate_fn], _DEPTH, set())


def skip(iterator: Any, count: int) -> None:
    """For the iterator of a loader without workers."""
    indices = iterator._sampler_iter  # noqa: SLF001 (torch has no public way to advance it)
    next(islice(indices, count, count), None)


def starting_after(loader: DataLoader[Any], count: int) -> Iterator[Any]:
    """A pass over a copy of the loader. Workers get their indices as they start, too early for `skip`."""
    duplicate, name = copy.copy(loader), "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(duplicate).update({name: _Rest(getattr(loader, name), count), "persistent_workers": False})
    return iter(duplicate)


class _Rest:
    def __init__(self, indices: Iterable[Any], count: int) -> None:
        self._indices, self._count = indices, count

    def __iter__(self) -> Iterator[Any]:
        yield from islice(self._indices, self._count, None)


def _reaches_generator(value: Any, depth: int, seen: set[int]) -> bool:
    if isinstance(value, _GENERATORS):
        return True
    if not depth or id(value) in seen or isinstance(value, types.ModuleType | torch.Tensor | np.ndarray):
        return False
    seen.add(id(value))
    return any(_reaches_generator(each, depth - 1, seen) for each in _references(value))


def _references(value: Any) -> list[Any]:
    """What an object holds, and what its code names."""
    if isinstance(value, dict | list | tuple):
        return list(islice(value.values() if isinstance(value, dict) else value, _WIDTH))
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.FunctionType):
        if (value.__module__ or "").startswith("torch."):
            return []
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*named, *(value.__defaults__ or ()), *_closure(value)]
    classes = [] if isinstance(value, type) else [each for each in type(value).__mro__ if each.__module__ != "builtins"]
    return [each for holder in (value, *classes) for each in list(getattr(holder, "__dict__", {}).values())]


def _closure(function: types.FunctionType) -> list[Any]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A variable that has not been assigned yet.
        return []

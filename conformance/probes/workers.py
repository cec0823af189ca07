"""Ends the loader workers that a scenario leaves behind."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

from torch.utils.data import DataLoader


@contextmanager
def ending_workers() -> Iterator[None]:
    """End, after the block, the workers of every pass that it started.

    Left to the garbage collector, each pass's workers take 5 seconds to end, out of a later scenario's time.
    """
    start = DataLoader.__iter__
    passes = WeakSet[Any]()

    def remembered(loader: DataLoader[Any]) -> Any:
        iterator = start(loader)
        if loader.num_workers:
            passes.add(iterator)
        return iterator

    try:
        with patch.object(DataLoader, "__iter__", remembered):
            yield
    finally:
        for iterator in list(passes):
            iterator.__del__()  # torch has no public way to end them.

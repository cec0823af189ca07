"""Pulls batches from a loader, with a fixed lookahead."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._data.combined import END, CombinedLoader, CombinedPass, length_of

Transfer = Callable[[Any, int], Any]


def _start(loader: Any) -> Iterator[Any]:
    return CombinedPass(loader) if isinstance(loader, CombinedLoader) else iter(loader)


class DataFetcher:
    """Iterates a loader's batches, keeping `prefetch_batches` in hand so that it can tell which is the last.

    Attributes:
        fetched: How many batches have been pulled from the loader in this pass.
        done: Whether the pass is known to have no more batches.
    """

    def __init__(self, prefetch_batches: int = 0) -> None:
        if not isinstance(prefetch_batches, int) or prefetch_batches < 0:
            raise MisconfigurationException(
                f"`prefetch_batches` must be a whole number from 0 up, not {prefetch_batches!r}."
            )
        self.prefetch_batches = prefetch_batches
        self.fetched = 0
        self.done = False
        self._loader: Any = None
        self._iterator: Iterator[Any] | None = None
        self._in_hand: deque[Any] = deque()
        self._end: float = math.inf
        # The trainer sets these: where a pass ends, where looking ahead ends, and timed forms of `iter` and `next`.
        self._limit: float = math.inf
        self._horizon: float = math.inf
        self._start: Callable[[Any], Iterator[Any]] = _start
        self._pull: Callable[..., Any] = next

    def setup(self, loader: Any) -> None:
        """Choose the loader: any iterable, or a `CombinedLoader`."""
        self._loader = loader
        self._release()

    @property
    def loaders(self) -> Any:
        """The loader, or the collection inside a `CombinedLoader`."""
        if self._loader is None:
            raise MisconfigurationException("This `DataFetcher` has no loader. Call `setup(loader)` first.")
        return self._loader.iterables if isinstance(self._loader, CombinedLoader) else self._loader

    @property
    def loader_iters(self) -> list[Iterator[Any]]:
        """The live iterator of each loader."""
        if self._iterator is None:
            raise MisconfigurationException("`loader_iters` exists only once iteration has started. Call `iter` first.")
        return self._iterator.iterators if isinstance(self._iterator, CombinedPass) else [self._iterator]

    def __iter__(self) -> DataFetcher:
        self.loaders  # noqa: B018 (raises without a loader)
        self._release()
        self.fetched, self.done = 0, False
        length = length_of(self._loader)
        self._end = self._limit if length is None else min(length, self._limit)
        self._iterator = self._start(self._loader)
        return self

    def __next__(self) -> Any:
        if self._iterator is None:
            raise MisconfigurationException("This `DataFetcher` has not been started. Call `iter` on it first.")
        batch = self._next_or_end()
        if batch is END:
            raise StopIteration
        return batch

    def _next_or_end(self) -> Any:
        in_hand = self._in_hand
        while len(in_hand) <= self.prefetch_batches and self.fetched < self._end:
            if in_hand and self.fetched >= self._horizon:
                break
            batch = self._pull(self._iterator, END)
            if batch is END:
                self._end = self.fetched
            else:
                in_hand.append(batch)
                self.fetched += 1
        batch = in_hand.popleft() if in_hand else END
        self.done = not in_hand and self.fetched >= self._end
        return batch

    def _look_ahead(self, count: int) -> None:
        """Have up to `count` batches in hand, as a pass that is being resumed had."""
        while len(self._in_hand) < min(count, self.prefetch_batches) and self.fetched < min(self._end, self._horizon):
            batch = self._pull(self._iterator, END)
            if batch is END:
                self._end = self.fetched
            else:
                self._in_hand.append(batch)
                self.fetched += 1

    def _transferring(self, transfer: Transfer) -> Transfer:
        """What a loop calls in place of `transfer`, on each batch that it is handed."""
        return transfer

    def _release(self) -> None:
        """Let go of the iterator, which stops its workers."""
        self._iterator = None
        self._in_hand.clear()

"""Several loaders, drawn from as one."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Final

from torch.utils.data import DataLoader

from reference_trainer._base.batches import map_members
from reference_trainer._base.errors import MisconfigurationException

END: Final = object()
"""Stands for the batch after the last, since `None` can be a batch."""

_MODES = ("min_size", "max_size_cycle", "max_size", "sequential")


def length_of(loader: Any) -> int | None:
    """The loader's length, or `None` if it has none. A `DataLoader` finds that out only when asked."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def is_iterable(candidate: Any) -> bool:
    return (isinstance(candidate, Iterable) or hasattr(candidate, "__getitem__")) and not isinstance(candidate, str)


def holds_loaders(candidate: Any) -> bool:
    """Whether this is a dict, list or tuple of loaders. A list of batches is not: it is itself a loader."""
    if not isinstance(candidate, Mapping | list | tuple) or not candidate:
        return False
    return all(map(_looks_like_loader, candidate.values() if isinstance(candidate, Mapping) else candidate))


def _looks_like_loader(candidate: Any) -> bool:
    if isinstance(candidate, Mapping | tuple):
        return holds_loaders(candidate)
    if isinstance(candidate, list):  # `[x, y]` is how a `DataLoader` hands out one batch.
        return not any(hasattr(member, "shape") for member in candidate)
    return is_iterable(candidate) and not hasattr(candidate, "shape") and not hasattr(candidate, "to")


class CombinedLoader:
    """Draws from a dict, list or tuple of loaders, nested or not. Iterating gives `(batch, batch_idx, dataloader_idx)`.

    | `mode` | Each batch | Ends |
    |---|---|---|
    | `min_size` | one from every loader, in the collection's shape | with the shortest loader |
    | `max_size_cycle` | the same; shorter loaders start again | with the longest |
    | `max_size` | the same; `None` for loaders that have ended | with the longest |
    | `sequential` | one from one loader | after the last loader |
    """

    def __init__(self, iterables: Any, mode: str = "min_size") -> None:
        if mode not in _MODES:
            raise MisconfigurationException(f"`CombinedLoader(mode={mode!r})` is not a mode. Use one of {_MODES}.")
        self.iterables = iterables
        self.mode = mode
        self._flattened: list[Any] = []
        self._limits: list[float] | None = None
        self._iterator: Iterator[tuple[Any, int, int]] | None = None
        is_collection = isinstance(iterables, Mapping) or (
            isinstance(iterables, list | tuple) and all(map(is_iterable, iterables))
        )
        self._shape = map_members(iterables, self._number) if is_collection else self._number(iterables)

    def _number(self, member: Any) -> Any:
        """Add `member`'s loaders to `flattened`, and return it with each replaced by its place there."""
        if holds_loaders(member):
            return map_members(member, self._number)
        if not is_iterable(member):
            raise MisconfigurationException(f"A collection of loaders holds {member!r:.100}, which is not iterable.")
        self._flattened.append(member)
        return len(self._flattened) - 1

    @property
    def flattened(self) -> list[Any]:
        return self._flattened

    @flattened.setter
    def flattened(self, loaders: list[Any]) -> None:
        self._flattened = self._one_for_each("flattened", loaders)
        self.iterables = self.assemble(loaders)

    @property
    def limits(self) -> list[float] | None:
        """Each loader counts as having at most that many batches. One number can be assigned for all."""
        return self._limits

    @limits.setter
    def limits(self, limits: float | list[float] | None) -> None:
        if isinstance(limits, int | float):
            limits = [limits] * len(self.flattened)
        self._limits = None if limits is None else self._one_for_each("limits", limits)

    def _one_for_each(self, name: str, values: list[Any]) -> list[Any]:
        if len(values) != len(self.flattened):
            raise ValueError(f"`{name}` needs one entry for each of {len(self.flattened)} loaders, not {len(values)}.")
        return values

    @property
    def sampler(self) -> Any:
        """Each loader's, in the collection's shape."""
        return self.assemble([getattr(loader, "sampler", None) for loader in self.flattened])

    @property
    def batch_sampler(self) -> Any:
        return self.assemble([getattr(loader, "batch_sampler", None) for loader in self.flattened])

    def limit(self) -> float:
        """Return the number of batches after which `limits` end a pass, or infinity."""
        return math.inf if self.limits is None else self._length(self.limits)

    def _length(self, limits: list[float]) -> float:
        known = map(length_of, self.flattened)
        lengths = [limit if length is None else min(length, limit) for length, limit in zip(known, limits, strict=True)]
        if self.mode == "sequential":
            return sum(lengths)
        if self.mode == "min_size":
            return min(lengths, default=0)
        return max(lengths, default=0)

    def with_loaders(self, iterables: Any) -> CombinedLoader:
        """Return one like this, over other loaders in the same shape."""
        combined = CombinedLoader(iterables, self.mode)
        combined.limits = self.limits
        return combined

    def reset(self) -> None:
        """End the pass that is under way, and stop the loaders' workers."""
        self._iterator = None
        for loader in self.flattened:
            if isinstance(loader, DataLoader):
                loader._iterator = None  # noqa: SLF001

    def assemble(self, batches: list[Any]) -> Any:
        """One batch from each of `flattened`, in the collection's shape."""
        return _fill(self._shape, batches)

    def __len__(self) -> int:
        if None in map(length_of, self.flattened):
            raise TypeError("This `CombinedLoader` has no length, because one of its loaders has none.")
        return int(self._length(self.limits or [math.inf] * len(self.flattened)))

    def __iter__(self) -> Iterator[tuple[Any, int, int]]:
        if self.mode == "sequential":
            passes = list(zip(self.flattened, self.limits or [math.inf] * len(self.flattened), strict=True))
        else:
            passes = [(CombinedPass(self), self.limit())]
        self._iterator = _numbered_batches(passes)
        return self._iterator

    def __next__(self) -> tuple[Any, int, int]:
        """Go on with the latest pass."""
        return next(self._iterator or iter(self))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": None}


def _numbered_batches(passes: list[tuple[Any, float]]) -> Iterator[tuple[Any, int, int]]:
    for dataloader_idx, (loader, limit) in enumerate(passes):
        for batch_idx, batch in enumerate(islice(loader, None if limit == math.inf else int(limit))):
            yield batch, batch_idx, dataloader_idx


def members_of(loader: Any) -> list[Any]:
    """Return the loaders inside a `CombinedLoader`, or else a list of just this one."""
    return loader.flattened if isinstance(loader, CombinedLoader) else [loader]


def is_stateful(loader: Any) -> bool:
    return callable(getattr(loader, "state_dict", None)) and callable(getattr(loader, "load_state_dict", None))


class CombinedPass:
    """One pass over a `CombinedLoader`, giving bare batches."""

    def __init__(self, combined: CombinedLoader) -> None:
        self._combined = combined
        self.ended: set[int] = set()
        self.before_restart: list[Callable[[int], None]] = []
        """Each is told which loader is about to be started again."""
        # In sequence, a loader starts its workers only when its turn comes.
        starting = combined.flattened[:1] if combined.mode == "sequential" else combined.flattened
        self.iterators = [iter(loader) for loader in starting]

    def __iter__(self) -> CombinedPass:
        return self

    def __next__(self) -> Any:
        if not self.iterators:
            raise StopIteration
        if self._combined.mode == "sequential":
            return self._next_in_sequence()
        batches = [self._next_from(index) for index in range(len(self.iterators))]
        return self._combined.assemble(batches)

    def fast_forward(self, rounds: Iterable[int], already_there: Collection[int]) -> None:
        """In each round, pass over a batch of each loader that is not `already_there`."""
        behind = [index for index in range(len(self.iterators)) if index not in already_there]
        if not behind:
            return
        for _ in rounds:
            for index in behind:
                with suppress(StopIteration):
                    self._next_from(index)

    def mark_ended(self, indices: Iterable[int]) -> None:
        """Take over which loaders had run out in the pass that this one continues."""
        for index in set(indices).intersection(range(len(self.iterators))):
            self.ended.add(index)
            if self._combined.mode != "max_size_cycle":
                self.iterators[index] = iter(())

    def restart_if_spent(self, indices: Iterable[int], before_restart: Callable[[int], None]) -> None:
        """Start each of these loaders again if its iterator has nothing to give."""
        for index in sorted(indices):
            if (first := next(self.iterators[index], END)) is END:
                before_restart(index)
                self.iterators[index] = iter(self._combined.flattened[index])
            else:
                self.iterators[index] = chain([first], self.iterators[index])

    def _next_in_sequence(self) -> Any:
        while (batch := next(self.iterators[-1], END)) is END:
            if len(self.iterators) == len(self._combined.flattened):
                raise StopIteration
            self.iterators.append(iter(self._combined.flattened[len(self.iterators)]))
        return batch

    def _next_from(self, index: int) -> Any:
        """Return that loader's next batch. If it has ended, end the pass, give `None` or cycle, as the mode says."""
        batch = next(self.iterators[index], END)
        if batch is not END:
            return batch
        self.ended.add(index)
        if self._combined.mode == "min_size" or len(self.ended) == len(self.iterators):
            raise StopIteration
        if self._combined.mode == "max_size":
            return None
        for listener in self.before_restart:
            listener(index)
        self.iterators[index] = iter(self._combined.flattened[index])
        batch = next(self.iterators[index], END)
        if batch is not END:
            return batch
        if all(next(later, END) is END for later in self.iterators[index + 1 :]) and self.ended >= set(range(index)):
            raise StopIteration  # The others end here too, so nothing had to be cycled.
        raise MisconfigurationException(
            f"Loader {index} of this `CombinedLoader` is empty or spent, so `max_size_cycle` cannot start it again. "
            'Remove it, pass one that can be iterated twice, or use `mode="max_size"`.'
        )


def _fill(shape: Any, batches: list[Any]) -> Any:
    """Return `shape` with each number in it replaced by the batch at that place."""
    if isinstance(shape, int):
        return batches[shape]
    return map_members(shape, _fill, batches)

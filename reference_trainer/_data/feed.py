"""One loader as a loop sees it: limited, and told the epoch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from reference_trainer._base.errors import EndOfData, MisconfigurationException
from reference_trainer._base.foreign import advice_for
from reference_trainer._base.settings import Settings
from reference_trainer._data.combined import END, CombinedLoader, holds_loaders, is_iterable, length_of, members_of
from reference_trainer._data.loader_pass import LoaderPass


def as_loader(given: Any, source: str, mode: str) -> Any:
    """Return `given` as one iterable, combining a collection in `mode`. `source` names its origin, for errors."""
    if isinstance(given, CombinedLoader):
        return given
    if type(given).__name__ == "CombinedLoader" and (advice := advice_for(given)):
        raise MisconfigurationException(f"{source} gave a `CombinedLoader` that is not this trainer's.{advice}")
    if isinstance(given, dict) or holds_loaders(given):
        return CombinedLoader(given, mode)
    if not is_iterable(given):
        raise MisconfigurationException(
            f"{source} gave {given!r:.100}, which is not a loader. "
            "Give a `DataLoader`, another iterable of batches, or a list or dict of them."
        )
    return given


class Feed:
    """A loader under the trainer's `limit_*_batches` argument of the name `limit_name`."""

    def __init__(
        self, settings: Settings, loader: Any, limit_name: str, *, takes_iterator: bool, own_limit: float = math.inf
    ) -> None:
        """`own_limit` is the loader's entry in the `limits` of a sequential `CombinedLoader`."""
        self.loader = loader
        self.takes_iterator = takes_iterator
        """Whether the step takes `dataloader_iter`, and pulls its own batches."""
        self._settings = settings
        self._limit_name = limit_name
        self._own_limit = own_limit

    def count(self) -> float:
        """How many batches a pass has; infinite if that is unknown."""
        own_limit = self.loader.limit() if isinstance(self.loader, CombinedLoader) else self._own_limit
        return min(self._under_trainers_limit(length_of(self.loader)), own_limit)

    def member_counts(self) -> list[float]:
        """Return each loader's length, or the length of the pass where a limit makes that shorter."""
        count = self.count()
        most = math.inf if count == length_of(self.loader) else count
        lengths = map(length_of, members_of(self.loader))
        return [count if length is None else min(length, most) for length in lengths]

    def _under_trainers_limit(self, length: int | None) -> float:
        limit = getattr(self._settings, self._limit_name)
        if isinstance(limit, int) or limit == 0:
            return int(limit) if length is None else min(length, int(limit))
        if length is None:
            if limit == 1:
                return math.inf
            raise MisconfigurationException(
                f"`{self._limit_name}={limit}` is a fraction, but the loader has no length. Give a number of batches."
            )
        if length and not int(length * limit):
            raise MisconfigurationException(
                f"`{self._limit_name}={limit}` of {length} batches is less than one batch. "
                f"Raise it to at least {1 / length:.3g}, or give a number of batches."
            )
        return int(length * limit)

    def set_epoch(self, epoch: int) -> None:
        """Tell the epoch to each sampler that has `set_epoch`, once even if it is reached in two ways."""
        for loader in members_of(self.loader):
            batch_sampler = getattr(loader, "batch_sampler", None)
            told = set()
            for sampler in (getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None), batch_sampler):
                if sampler is not None and hasattr(sampler, "set_epoch") and id(sampler) not in told:
                    told.add(id(sampler))
                    sampler.set_epoch(epoch)


class StepIterator:
    """What a step receives as `dataloader_iter`.

    A step that began within the batch limit may finish its pulls. After that the iterator ends, and the step still
    runs once more to find that out, since it may be holding a batch that it pulled ahead. A step in Lightning's form,
    which is `indexed`, does not expect that run.
    """

    def __init__(self, batches: LoaderPass, limit: float, dataloader_idx: int, *, indexed: bool) -> None:
        self.latest: Any = None
        self.ended = False
        """Whether a step has been told that there are no more batches."""
        self._batches = batches
        self._limit = limit
        self._closed = False
        """Whether the limit had been reached when the current step began."""
        self._dataloader_idx = dataloader_idx
        self._indexed = indexed

    @property
    def fetched(self) -> int:
        """How many batches the steps have taken. After a resume, others may be waiting for them."""
        return self._batches.fetched - len(self._batches.waiting)

    @property
    def done(self) -> bool:
        return self.is_spent or self._closed or self._batches.done

    @property
    def is_spent(self) -> bool:
        """Whether no further step is to run."""
        return self.ended or (self._indexed and (self._batches.done or self.fetched >= self._limit))

    def feed(self, step: Callable[..., Any], *position: int) -> Any:
        """Run `step` on this iterator. This is the one place where a user's `StopIteration` is caught."""
        self._closed = self.fetched >= self._limit
        try:
            return step(self, *position)
        except StopIteration:
            raise EndOfData from None

    def __iter__(self) -> StepIterator:
        return self

    def __next__(self) -> Any:
        batch = END if self._closed else self._batches.next_or_end()
        if batch is END:
            self.ended = True
            raise StopIteration
        self.latest = batch
        if self._indexed:
            return batch, self.fetched - 1, self._dataloader_idx
        return batch

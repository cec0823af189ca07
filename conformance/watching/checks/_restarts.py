"""Finds a loader without shuffling of which each step takes the first batch, as with `next(iter(loader))`."""

from typing import NamedTuple

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Finding
from conformance.watching.events import PassEnd
from conformance.watching.measures.samples import SamplesGiven

_FEWEST = 3


class _Batch(NamedTuple):
    labels: tuple[int, ...]
    rows: tuple[int, ...]


class Restarts:
    def __init__(self) -> None:
        self._counts: dict[int, int] = {}
        self._batches: dict[int, set[_Batch]] = {}
        """By source, those of its passes of one batch. Their gauge reads only a few."""

    def note_samples(self, event: SamplesGiven) -> None:
        if len(event.rows) <= event.batch_size:
            self._batches.setdefault(event.loader.source, set()).add(_Batch(event.labels, event.rows))
            forget_oldest(self._batches)

    def judge(self, event: PassEnd) -> Finding | None:
        loader = event.loader
        if not event.is_dropped_at_once or not loader.is_in_order or loader.length is None or event.is_complete:
            return None
        count = self._counts[loader.source] = self._counts.get(loader.source, 0) + 1
        forget_oldest(self._counts)
        batches = self._batches.get(loader.source, set())
        labels = {batch.labels for batch in batches}
        if count < _FEWEST or len(labels) > 1:
            return None  # With other labels each time, the dataset makes up its samples.
        seen = f"{loader.name} is started anew for each step, so it gives only its first batch"
        # Without labels, new samples cannot be told from augmented ones.
        return Finding(seen, event.began, is_note=labels == {()} and len(batches) > 1)

"""Divides a run's batches into epochs: by its loader's passes, or without a loader by when its samples come again."""

from itertools import groupby

from conformance.rehearsing.history import RankHistory
from conformance.rehearsing.messages import BatchDigest

_FEW = 0.1
_MOST = 0.7


class Epochs:
    """One rank's batches, divided into epochs.

    A position is a number of feeds. Only the batches of the job's main loader count.
    """

    def __init__(self, trace: RankHistory, loader: str | None = None) -> None:
        batches = {index: feed.batch for index, feed in enumerate(trace.feeds) if feed.batch is not None}
        self.loader = _main_loader(list(batches.values())) if loader is None else loader
        self.batches = {index: batch for index, batch in batches.items() if bool(batch.loader) == bool(self.loader)}
        sources = [batch.loader for batch in self.batches.values()]
        if len(list(groupby(sources))) > len(sources) / 2:  # Several loaders take turns.
            self.batches = {index: batch for index, batch in self.batches.items() if batch.loader == self.loader}
        self.epochs: list[list[int]] = []
        """The positions of each one's batches. It is empty if samples are drawn with replacement, without a loader."""
        if self.loader:
            passes = groupby(self.batches, key=lambda index: self.batches[index].pass_number)
            self.epochs = [list(positions) for _, positions in passes]
        else:
            self.epochs = self._inferred()

    def number_at(self, position: int) -> int:
        """Return the number of the epoch that the next batch belongs to."""
        return sum(epoch[-1] < position for epoch in self.epochs)

    def epoch_at(self, position: int) -> list[int]:
        """Return the positions of the epoch that the next batch belongs to."""
        return next((epoch for epoch in self.epochs if epoch[-1] >= position), [])

    def is_boundary(self, position: int) -> bool:
        """Return whether the next batch is the first of its epoch."""
        epoch = self.epoch_at(position)
        return bool(epoch) and epoch[0] >= position

    def changes_data_at(self, position: int) -> bool:
        """Return whether the epoch that begins here has other samples than the two before, which had the same."""
        number = self.number_at(position)
        if number < 2 or number >= len(self.epochs):
            return False
        first, second, third = (self._rows(epoch) for epoch in self.epochs[number - 2 : number + 1])
        return len(first & second) > _MOST * len(second) and len(second & third) < _MOST * len(third)

    def _rows(self, epoch: list[int]) -> set[int]:
        return {row for index in epoch for row in self.batches[index].rows}

    def _inferred(self) -> list[list[int]]:
        """Find epochs without a loader: one begins at a batch most of whose rows have been seen."""
        epochs: list[list[int]] = [[]]
        seen: set[int] = set()
        for index, batch in self.batches.items():
            share = sum(row in seen for row in batch.rows) / max(1, len(batch.rows))
            if _FEW < share < _MOST:
                return []
            if share >= _MOST:
                epochs.append([])
                seen.clear()
            epochs[-1].append(index)
            seen.update(batch.rows)
        is_regular = len({len(epoch) for epoch in epochs[:-1]}) <= 1
        return epochs if is_regular and epochs[0] else []


def _main_loader(batches: list[BatchDigest]) -> str:
    loaders = [batch.loader for batch in batches if batch.loader]
    return max(dict.fromkeys(loaders), key=loaders.count, default="")

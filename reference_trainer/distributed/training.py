"""Keeps the ranks of `fit` in step: they stop together, and have equally many batches."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

from reference_trainer.data.combined import END

if TYPE_CHECKING:
    from reference_trainer.data.fetcher import DataFetcher
    from reference_trainer.distributed.ranks import Ranks

_ENDED, _LAST, _MORE = range(3)
_UNEQUAL = "The ranks' training loaders differ in length, so the epoch ends with the shortest, and batches are left out."


def common_count(ranks: Ranks, count: float) -> float:
    """How many batches every rank has."""
    counts = ranks.meet("a training loader", -1 if count == math.inf else int(count))
    if len(set(counts)) > 1:
        warnings.warn(_UNEQUAL, stacklevel=1)
    return min((each for each in counts if each >= 0), default=math.inf)


def end_together(ranks: Ranks, fetcher: DataFetcher) -> None:
    """End the pass with the first rank's stream to run out. The others would wait for its gradients for ever."""
    fetch = fetcher._next_or_end

    def fetch_together() -> Any:
        batch = fetch()
        states = ranks.meet("a training batch", _ENDED if batch is END else _LAST if fetcher.done else _MORE)
        if len(set(states)) > 1:
            warnings.warn(_UNEQUAL, stacklevel=1)
        fetcher.done = min(states) != _MORE
        return END if min(states) == _ENDED else batch

    fetcher._next_or_end = fetch_together  # type: ignore[method-assign]

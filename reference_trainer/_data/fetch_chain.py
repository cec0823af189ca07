"""Everything that a batch passes on its way from a loader to a step, put together in one place."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reference_trainer._base.ranks import OneRank
from reference_trainer._base.settings import Settings
from reference_trainer._data.combined import length_of
from reference_trainer._data.feed import Feed
from reference_trainer._data.loader_pass import LoaderPass, Pull, PullObserver, start
from reference_trainer._data.side_stream import OverlappedTransfer
from reference_trainer._data.transfer import BatchTransfer, Transfer
from reference_trainer.profilers import Profiler


@dataclass(eq=False)
class FetchChain:
    """A pass that is under way, with the calls that a loop makes on it."""

    batches: LoaderPass
    fetch: Callable[[], Any]
    """Gives the next batch as the loader made it, or `END`."""
    transfer: Transfer
    close: Callable[[], None]


def build_fetch_chain(
    feed: Feed,
    count: float,
    rows: tuple[str, str],
    *,
    settings: Settings,
    profiler: Profiler,
    ranks: OneRank,
    transfer: BatchTransfer,
    pull: Pull = next,
    observer: PullObserver | None = None,
    ends_together: bool = False,
) -> FetchChain:
    """Begin a pass of `count` batches. `rows` name its start and its pulls in the profile.

    From the loader outwards:

    1. `pull` takes a batch from the loader. For a loader with state, it notes that state first.
    2. The profiler times it.
    3. `observer` notes the random state around it, for as long as a resumed run would need that.
    4. `LoaderPass` looks ahead, and ends at the limit.
    5. The ranks vote on whether each has a batch, if the pass `ends_together`.
    6. The transfer hooks move the batch, on a side stream under `overlap_transfer`.
    """
    overlaps = settings.overlap_transfer and not feed.takes_iterator
    lookahead = settings.prefetch_batches
    if lookahead is None:
        lookahead = int(length_of(feed.loader) is None)
    batches = LoaderPass(
        feed.loader,
        lookahead=0 if feed.takes_iterator else max(lookahead, int(overlaps)),
        limit=math.inf if feed.takes_iterator else count,  # `StepIterator` applies the limit, between steps.
        start=profiler.timed(rows[0], start),
        pull=profiler.timed(rows[1], pull),
        observer=observer,
    )
    fetch = ranks.fetching_together(batches) if ends_together else batches.next_or_end
    if overlaps:
        overlapped = OverlappedTransfer(batches, transfer, profiler, observer or PullObserver())
        return FetchChain(batches, fetch, overlapped.run, overlapped.close)
    return FetchChain(batches, fetch, transfer.run, batches.close)

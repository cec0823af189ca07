"""One pass over a loader, with a fixed lookahead."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from reference_trainer._data.combined import END, CombinedLoader, CombinedPass, length_of

Pull = Callable[[Any, Any], Any]
"""Like the built-in `next`, with a default."""


class PullObserver:
    """Is told of each pull for as long as `is_observing`. That costs a step nothing once it is unset."""

    is_observing = False

    def before_pull(self, batches: LoaderPass) -> None:
        pass

    def after_pull(self, batches: LoaderPass, batch: Any) -> None:
        pass

    def before_transfer_ahead(self, *, has_batch: bool) -> None:
        """Under `overlap_transfer`, the next batch, if there is one, is about to go through hooks that may draw."""

    def transferring_first(self) -> AbstractContextManager[None]:
        """Surrounds the transfer of a batch that was not transferred ahead."""
        return nullcontext()


def start(loader: Any) -> Iterator[Any]:
    return CombinedPass(loader) if isinstance(loader, CombinedLoader) else iter(loader)


class LoaderPass:
    """Keeps `lookahead` batches waiting, so that it can tell which is the last. It pulls at most `limit`."""

    def __init__(
        self,
        loader: Any,
        lookahead: int,
        limit: float = math.inf,
        start: Callable[[Any], Iterator[Any]] = start,
        pull: Pull = next,
        observer: PullObserver | None = None,
    ) -> None:
        self.loader = loader
        self.lookahead = lookahead
        self.fetched = 0
        """How many batches have been pulled from the loader."""
        self.done = False
        """Whether the pass is known to have no more batches."""
        self.waiting: deque[Any] = deque()
        length = length_of(loader)
        self._end = limit if length is None else min(length, limit)
        """The number of batches in the pass, as far as it is known."""
        self._horizon = math.inf
        """From this many batches on, one is pulled only when it is needed, and none ahead."""
        self._pull = pull
        self._observer = observer or PullObserver()
        self.iterator: Iterator[Any] | None = start(loader)

    @property
    def pulls(self) -> int:
        """`fetched`, and one more for coming to the end of the pass."""
        return self.fetched + (self.fetched >= self._end)

    def next_or_end(self, lookahead: int | None = None) -> Any:
        """Return the next batch, or `END`, and pull until the lookahead is full. `lookahead` overrides the pass's."""
        waiting = self.waiting
        observer = self._observer
        wanted = self.lookahead if lookahead is None else lookahead
        if not (wanted or waiting or observer.is_observing) and self.fetched < self._end:  # The usual case.
            batch = self._pull(self.iterator, END)
            if batch is END:
                self._end = self.fetched
            else:
                self.fetched += 1
            self.done = self.fetched >= self._end
            return batch
        while len(waiting) <= wanted and self.fetched < self._end and not (waiting and self.fetched >= self._horizon):
            if observer.is_observing:
                observer.before_pull(self)
            batch = self._pull(self.iterator, END)
            if observer.is_observing:
                observer.after_pull(self, batch)
            if batch is END:
                self._end = self.fetched
            else:
                waiting.append(batch)
                self.fetched += 1
        batch = waiting.popleft() if waiting else END
        self.done = not waiting and self.fetched >= self._end
        return batch

    def put_back(self, batch: Any) -> None:
        if batch is not END:
            self.waiting.appendleft(batch)
            self.done = False

    def look_ahead(self, count: int) -> bool:
        """Have up to `count` batches waiting, as a pass that is being resumed had. `False` if the loader ends first."""
        count = min(count, self.lookahead)
        if len(self.waiting) < count and self.fetched < self._horizon:
            self.put_back(self.next_or_end(count - 1))
        return len(self.waiting) >= count or self.fetched >= self._horizon

    @contextmanager
    def pulling_exactly(self, count: int | None) -> Iterator[None]:
        """End the block with `count` pulls made in this pass, whatever the lookahead. Unused batches wait."""
        if count is None:
            yield
            return
        horizon = self._horizon
        self._horizon = count
        yield
        if self.fetched < count:
            self.put_back(self.next_or_end(len(self.waiting) + count - self.fetched - 1))
        self._horizon = horizon

    def look_no_further_than(self, count: float) -> None:
        """Pull nothing ahead past `count` batches. A stream would lose a batch that is pulled and never used."""
        self._horizon = count

    def go_on_after(self, count: int) -> None:
        """Count that many batches as fetched. The loader has got past them by its own state, or by index."""
        self.fetched = count

    def replace_iterator(self, iterator: Iterator[Any]) -> None:
        self.iterator = iterator

    def set_done(self, done: bool) -> None:
        """Take over the ranks' verdict on whether the pass has ended: all of them end with the shortest loader."""
        self.done = done

    def close(self) -> None:
        """Let go of the iterator, which stops its workers."""
        self.iterator = None
        self.waiting.clear()

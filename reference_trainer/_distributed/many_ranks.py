"""What the loops ask all ranks at a batch boundary: whether to stop, and whether each has another batch."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from reference_trainer._data.combined import END

if TYPE_CHECKING:
    from reference_trainer._data.fetcher import DataFetcher
    from reference_trainer._distributed.host_group import Ranks
    from reference_trainer.trainer.entry_point import Run

_ENDED, _LAST, _MORE = range(3)
_UNEQUAL = (
    "The ranks' training loaders differ in length, so the epoch ends with the shortest, and batches are left out."
)


class Agreement:
    def __init__(self, run: Run, ranks: Ranks) -> None:
        self.ranks = ranks
        self.should_stop = False
        """As of the latest vote. A thread or a signal handler may have set the trainer's since."""
        self._run = run
        run.signals.needs_agreement = True

    def vote_on_stopping(self) -> None:
        requests = self._run.trainer._stop_requests
        votes = self._vote("the end of a step", 2 if requests.by_program else int(requests.by_monitor))
        self.should_stop = any(votes)
        if max(votes) == 2 or (self.should_stop and not requests.any):
            requests.assign(True)

    def common_count(self, count: float) -> float:
        """How many training batches every rank has."""
        counts = self.ranks.meet("a training loader", -1 if count == math.inf else int(count))
        if len(set(counts)) > 1:
            warnings.warn(_UNEQUAL, stacklevel=1)
        return min((each for each in counts if each >= 0), default=math.inf)

    def fetch_together(self, fetcher: DataFetcher) -> None:
        """For a loader that can end on one rank alone, whose gradients the others would then wait for."""
        fetcher._next_or_end = partial(self._fetch_together, fetcher, fetcher._next_or_end)  # type: ignore[method-assign]

    def _fetch_together(self, fetcher: DataFetcher, fetch: Callable[[], Any]) -> Any:
        batch = self.fetch_despite_signal(fetch)
        states = self._vote("a training batch", _ENDED if batch is END else _LAST if fetcher.done else _MORE)
        if self._run.signals.received:
            if batch is not END:
                fetcher._in_hand.appendleft(batch)  # To a checkpoint, it is then one that was looked ahead to.
            self._run.stop_for_signal()
        if len(set(states)) > 1:
            warnings.warn(_UNEQUAL, stacklevel=1)
        fetcher.done = min(states) != _MORE
        return END if min(states) == _ENDED else batch

    def fetch_despite_signal(self, fetch: Callable[[], Any]) -> Any:
        """`torchrun` signals a rank's loader workers too. The rank must still get to the vote that follows."""
        try:
            return fetch()
        except Exception as error:
            if self._run.signals.killed_workers(error):
                return END
            raise

    def before_evaluation_step(self) -> None:
        """Ranks evaluate in step until one of them runs out of batches, and the others then go on alone."""
        if not self.ranks.uneven:
            self.ranks.uneven = not all(self._vote_in_evaluation("an evaluation batch", True))

    def after_evaluation_loader(self) -> None:
        ranks = self.ranks
        if not ranks.uneven:
            ranks.uneven = any(self._vote_in_evaluation("an evaluation batch", False))
        if ranks.uneven:
            self._vote_in_evaluation("the end of an evaluation loader", False)
            ranks.uneven = False

    def _vote_in_evaluation(self, occasion: str, has_batch: bool) -> list[int]:
        answers = self._vote(occasion, has_batch)
        if self._run.signals.received:
            self.ranks.uneven = False
            self._run.stop_for_signal()
        return answers

    def _vote(self, occasion: str, answer: int) -> list[int]:
        """Every vote also passes on a signal that any rank has had."""
        signals = self._run.signals
        votes = [divmod(each, 4) for each in self.ranks.meet(occasion, 4 * signals.heard + answer)]
        signals.received = max(number for number, _ in votes)
        return [each for _, each in votes]

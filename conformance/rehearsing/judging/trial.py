"""One rank's part of an experiment in resuming: a restart, beside the run that was not interrupted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from conformance.rehearsing.history import Feed, RankHistory, Run, Save
from conformance.rehearsing.messages import State


class Pair(NamedTuple):
    """A feed of the uninterrupted run, and the one that a restart has in its place."""

    position: int
    expected: Feed
    seen: Feed


@dataclass(frozen=True)
class RestartTrial:
    """A restart and the uninterrupted run, as one rank has seen them."""

    rank: int
    save: Save
    """The one from which the restart goes on."""
    uninterrupted: Run
    restart: Run
    mended: Run | None = None
    """The same restart again, with all that is known to be lost put back."""
    is_on_course: bool = True
    """Whether the run that saved had had the uninterrupted run's batches."""
    is_repeatable: bool = True
    """Whether two runs with the same seeds agree in every bit."""
    has_repeatable_data: bool = True
    is_extended: bool = False
    """Whether the restart's arguments ask for another length."""

    @property
    def reference(self) -> RankHistory:
        """This rank's history in the uninterrupted run."""
        return self.uninterrupted.traces[self.rank]

    @property
    def closest(self) -> Run:
        """The restart that has come closest to the uninterrupted run."""
        return self.mended or self.restart

    @cached_property
    def start(self) -> int:
        """How many of the uninterrupted run's feeds the restart leaves out. It may begin an open window again."""
        seen = self.restart.traces[self.rank].feed_at(0)
        window = [index for index, feed in enumerate(self.reference.feeds) if feed.updates == self.save.updates]
        if window and window[0] < self.save.feeds and seen is not None and seen.batch is not None:
            first = self.reference.feeds[window[0]].batch
            if first is not None and first.digest == seen.batch.digest:
                return window[0]
        return self.save.feeds

    @property
    def is_inside_window(self) -> bool:
        """Whether the restart begins between two feeds of one update."""
        before = self.reference.feed_at(self.start - 1)
        return before is not None and before.updates == self.save.updates

    @cached_property
    def saved(self) -> State | None:
        """This rank's state at the moment of the save."""
        return self.save.states.get(self.rank)

    @cached_property
    def expected(self) -> State | None:
        """The uninterrupted run's state at its next feed, if it has had the weights that were saved."""
        feed = self.reference.feed_at(self.start)
        if feed is None or not self.is_on_course:
            return None
        is_own_save = self.uninterrupted.writes.get(self.save.feeds) is self.save
        states = self.save.states.values()
        if is_own_save or any(state.weights == feed.opening.weights for state in states):
            return feed.state
        return None

    @property
    def seen(self) -> State | None:
        """The restart's state at its first feed."""
        feed = self.restart.traces[self.rank].feed_at(0)
        return None if feed is None else feed.state

    def pairs(self, run: Run) -> Iterator[Pair]:
        """Yield the complete feeds of a restart that the uninterrupted run has too."""
        if not self.is_on_course:
            return
        feeds = zip(self.reference.feeds[self.start :], run.traces[self.rank].feeds, strict=False)
        for position, (expected, seen) in enumerate(feeds, self.start):
            if expected.fed is not None and seen.fed is not None:
                yield Pair(position, expected, seen)

    @property
    def has_same_losses(self) -> bool:
        """Whether the restart that was left to itself has the uninterrupted run's losses, in every bit."""
        feds = [(pair.expected.fed, pair.seen.fed) for pair in self.pairs(self.restart)]
        return all(expected and seen and repr(expected.loss) == repr(seen.loss) for expected, seen in feds)

    @cached_property
    def drawn_from(self) -> set[str]:
        """The generators that the uninterrupted run draws from after the save."""
        states = [feed.random for feed in self.reference.feeds[max(0, self.start - 1) :]]
        names = {name for state in states for name in state}
        return {name for name in names if len({state.get(name) for state in states}) > 1}

    def other_generators(self, pair: Pair) -> list[str]:
        """Return the generators of `drawn_from` that a restart has in another state."""
        expected = pair.expected.random
        return sorted(name for name in self.drawn_from if expected.get(name) != pair.seen.random.get(name))


def some_of(names: Sequence[str], noun: str = "") -> str:
    """Return the first of some names, and how many more there are."""
    if len(names) == 1:
        return names[0]
    return f"{names[0]} and {len(names) - 1} more {noun}".rstrip()

from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from conformance.watching.check import Check, Finding, on
from conformance.watching.checks._course import Course
from conformance.watching.measures.course import Hoard, Pulse
from conformance.watching.words import counted

_FEWEST_STEPS = 48
_STRETCHES = 4
_WARM_UP = 0.2
"""The share of the run that is left out."""
_MEGABYTE = 2**20
_MUCH = 64 * _MEGABYTE
_MUCH_WITHOUT_A_CAUSE = 256 * _MEGABYTE
_LONG_KEPT = 100
"""Backward passes. A graph that is kept for an epoch's mean is released at the epoch's end."""
_SLOWER = 1.8
_FELT_SECONDS = 0.002


class Steady(Check):
    id = "resources/steady"
    holds = "Memory and the time of a step stay level."
    needs = f"{_FEWEST_STEPS} steps"
    fails_when = "Memory grows throughout the run, while the graphs of old steps are kept alive"
    sound = "Warm-up, a cache that fills in the first epoch. Other steady growth, and steps that get slower, are notes"
    harm = "A long run slows down, or is killed when memory runs out."
    fix = "Keep `loss.item()` or `tensor.detach()`, not the tensor, and empty what collects results in each epoch."

    def set_up(self) -> None:
        self._memory = Course()
        self._seconds = Course()
        self._latest = Pulse(0)
        self._hoards: dict[str, Hoard] = {}
        self._keeping: Pulse | None = None
        """The latest pulse that found graphs kept for long."""
        self._first_keeping: Pulse | None = None

    @on(Pulse)
    def _pulse(self, event: Pulse) -> None:
        self._latest = event
        self._memory.add(event.steps, event.memory, event.when)
        if event.quickest_step_seconds is not None:
            self._seconds.add(event.steps, event.quickest_step_seconds, event.when)
        self.observed = self._memory.steps >= _FEWEST_STEPS
        oldest = event.oldest_graph
        if oldest is not None and (event.oldest_graph_age >= _LONG_KEPT or oldest.epoch < event.when.epoch - 1):
            self._keeping = event
            self._first_keeping = self._first_keeping or event

    @on(Hoard)
    def _hoard(self, event: Hoard) -> None:
        if len(self._hoards) < _STRETCHES:
            self._hoards[event.name] = event

    def findings(self) -> Iterator[Finding]:
        if self.observed:
            yield from self._judge_memory()
            yield from self._judge_time()

    def _judge_memory(self) -> Iterator[Finding]:
        growth = self._steady_growth()
        keeping = self._keeping
        # Unless old graphs are alive, what has many of them is made anew in each step, as a dict of losses is.
        hoards = [hoard for hoard in self._hoards.values() if keeping is not None or not hoard.keeps_graphs]
        hoards.sort(key=lambda hoard: not hoard.keeps_graphs)
        hoard = hoards[0] if hoards else None
        grown = f"memory grew steadily, by {growth / _MEGABYTE:,.0f} MB in {counted(self._memory.steps, 'step')}"
        when = self._latest.when
        if keeping is not None and keeping.oldest_graph is not None:
            when = keeping.oldest_graph.at(hoard.place if hoard and hoard.place else keeping.oldest_graph.place)
            keeper = f"`{hoard.name}` keeps" if hoard and hoard.keeps_graphs else "something keeps"
            if growth >= _MUCH and not _is_a_window(self._first_keeping or keeping, keeping):
                yield Finding(f"{grown}, as {keeper} the graph of each step", when)
            else:
                yield Finding(f"{keeper} the graphs of {keeping.oldest_graph_age:,} steps alive", when, is_note=True)
        elif growth >= (_MUCH if hoard else _MUCH_WITHOUT_A_CAUSE):
            seen = f"{grown}, and so has `{hoard.name}`" if hoard else grown
            yield Finding(seen, when.at(hoard.place if hoard and hoard.place else when.place), is_note=True)

    def _steady_growth(self) -> float:
        """Return by how many bytes memory has grown, or 0 unless it did at a like pace to the end."""
        levels = self._memory.levels(_STRETCHES, median, _WARM_UP)
        rises = [later - earlier for earlier, later in pairwise(levels)]
        if not rises or min(rises) <= 0.4 * max(rises):
            return 0.0
        return sum(rises) / len(rises) * _STRETCHES / (1 - _WARM_UP)

    def _judge_time(self) -> Iterator[Finding]:
        """Go by the quickest step in each stretch, which neither a validation nor another program has slowed down."""
        width = 1 / _STRETCHES
        stretches = [self._seconds.between(index * width, (index + 1) * width) for index in range(_STRETCHES)]
        if not all(stretches):
            return
        quickest = [min(point.value for point in stretch) for stretch in stretches]
        rises = [later - earlier for earlier, later in pairwise(quickest)]
        is_steady = min(rises) > 0.2 * max(rises)
        if is_steady and quickest[-1] >= max(_SLOWER * quickest[0], quickest[0] + _FELT_SECONDS):
            seen = (
                f"steps got slower throughout the run, from {quickest[0] * 1e3:.3g} ms to {quickest[-1] * 1e3:.3g} ms"
            )
            yield Finding(seen, self._latest.when, is_note=True, fix="Look in the profile for the line that has grown.")


def _is_a_window(first: Pulse, latest: Pulse) -> bool:
    """Return whether old graphs go as new ones come, as in a `deque`. Those cannot be what grows."""
    return latest.oldest_graph != first.oldest_graph and latest.oldest_graph_age < 1.5 * first.oldest_graph_age

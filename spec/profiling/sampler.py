"""Looks at the profiled thread from another one, to tell which line is slow and which call has stalled."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from threading import Event
from time import monotonic

from spec.profiling.phases import is_program
from spec.profiling.places import frame_of, place, stack_of, users_frame
from spec.profiling.record import Stall
from spec.profiling.threads import HiddenThread

STALL_SECONDS = 10.0
"""By default, a call that has lasted this long is reported at once."""
NOTED_SECONDS = 1.0
"""The stack of a call is taken once it has lasted this long."""
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.05, 0.25
"""Each look takes the interpreter from the run, and a long run gives enough samples with fewer of them."""
_MOST_ROWS = 500
_LEAST_SAMPLES = 3


def announce(stall: Stall) -> None:
    with suppress(OSError, ValueError):  # The stream may be closed.
        print(f"\n{stall.row} has been running for {stall.seconds:.0f}s:", file=sys.stderr)
        print(*(f"  {line}" for line in stall.stack), sep="\n", file=sys.stderr, flush=True)


class Sampler:
    """`innermost` gives the thread, its innermost span, and a value that changes whenever a span starts."""

    def __init__(self, innermost: Callable[[], tuple[int, str, Hashable]], stall_seconds: float) -> None:
        self.longest: dict[str, Stall] = {}
        """For each row, its longest call, if that was long enough to be noted."""
        self.stall_seconds = stall_seconds
        self._innermost = innermost
        self._lines: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._unsettled: Counter[str] = Counter()
        self._announced: set[str] = set()
        self._latest: tuple[str, Hashable] = ("", None)
        self._since = 0.0
        self._stack: tuple[str, ...] = ()
        self._stopping = Event()
        self._thread: HiddenThread | None = None

    def start(self, also: Callable[[], None] = lambda: None) -> None:
        """`also` is called in the sampler's thread, after each look."""

        def run() -> None:
            began, longest = monotonic(), min(_LONGEST_INTERVAL, self.stall_seconds / 4)
            while not stopping.wait(interval := max(_SHORTEST_INTERVAL, min(longest, (monotonic() - began) / 50))):
                with suppress(RuntimeError):  # The profiled thread has changed a collection that was being read.
                    self._look(interval)
                    also()

        stopping = self._stopping = Event()
        self._thread = HiddenThread(run)

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join()

    def busiest_lines(self) -> dict[str, str]:
        """For each row, the user's line that held most of its samples, if one did."""
        counted = {row: (*lines.most_common(1)[0], lines.total()) for row, lines in list(self._lines.items()) if lines}
        return {row: line for row, (line, most, all) in counted.items() if most >= max(_LEAST_SAMPLES, all / 2)}

    def _look(self, interval: float) -> None:
        thread, row, progress = self._innermost()
        if (row, progress) != self._latest:
            # A line counts only once the run has moved on, since what follows a plain loop is no part of it.
            if self._unsettled and len(self._lines) < _MOST_ROWS:
                self._lines[self._latest[0]].update(self._unsettled)
            self._latest, self._since, self._stack, self._unsettled = (row, progress), monotonic(), (), Counter()
        frame = frame_of(thread)
        if frame is None or not row:
            return
        if own := users_frame(frame):
            self._unsettled[f"{place(own.f_code.co_filename, own.f_lineno)} in {own.f_code.co_name}"] += 1
        seconds = monotonic() - self._since + interval / 2
        if seconds >= min(NOTED_SECONDS, self.stall_seconds) and not is_program(row):
            self._stack = self._stack or stack_of(frame)
            if seconds >= self.stall_seconds and row not in self._announced:
                self._announced.add(row)
                self._stack = stack_of(frame)
                announce(Stall(row, seconds, self._stack))
            self.note(Stall(row, seconds, self._stack))

    def note(self, stall: Stall) -> None:
        if stall.row not in self.longest or self.longest[stall.row].seconds < stall.seconds:
            self.longest[stall.row] = stall

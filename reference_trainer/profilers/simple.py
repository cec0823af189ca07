"""Wall time for each span name, in constant memory."""

import os
from collections import deque
from dataclasses import dataclass, field
from time import perf_counter

from reference_trainer.profilers.profiler import Profiler

_DURATIONS_KEPT = 1000
_ROWS_SHOWN = 20
_NAME_WIDTH = 62


@dataclass(frozen=True)
class Row:
    """All calls of one span name. Times are in seconds; `self_time` leaves out the spans inside it."""

    name: str
    calls: int
    total_time: float
    self_time: float


@dataclass(slots=True)
class _Tally:
    calls: int = 0
    total_time: float = 0.0
    self_time: float = 0.0
    durations: deque[float] = field(default_factory=lambda: deque(maxlen=_DURATIONS_KEPT))


@dataclass(slots=True)
class _OpenSpan:
    name: str
    started: float
    time_inside: float = 0.0


class SimpleProfiler(Profiler):
    """What `Trainer(profiler="simple")` uses. Its figures add up over all the calls on a trainer."""

    def __init__(self, dirpath: str | os.PathLike[str] | None = None, filename: str | None = None) -> None:
        super().__init__(dirpath, filename)
        self._tallies: dict[str, _Tally] = {}
        self._open: list[_OpenSpan] = []

    def start(self, action_name: str) -> None:
        self._open.append(_OpenSpan(action_name, perf_counter()))

    def stop(self, action_name: str) -> None:
        now = perf_counter()
        spans = self._open
        # A span that a user starts in one hook and stops in another overlaps the others instead of nesting.
        depth = len(spans) - 1
        while depth >= 0 and spans[depth].name != action_name:
            depth -= 1
        if depth < 0:
            raise ValueError(f"The span {action_name!r} cannot be stopped, because it was never started.")
        span = spans.pop(depth)
        duration = now - span.started
        if depth:
            spans[depth - 1].time_inside += duration
        tally = self._tallies.get(action_name)
        if tally is None:
            tally = self._tallies[action_name] = _Tally()
        tally.calls += 1
        tally.total_time += duration
        tally.self_time += duration - span.time_inside
        tally.durations.append(duration)

    def rows(self) -> list[Row]:
        """One row for each span name, the largest self time first."""
        rows = [Row(name, each.calls, each.total_time, each.self_time) for name, each in self._tallies.items()]
        return sorted(rows, key=lambda row: row.self_time, reverse=True)

    @property
    def recorded_durations(self) -> dict[str, list[float]]:
        """The latest 1,000 durations of each span name, in seconds."""
        return {name: list(tally.durations) for name, tally in self._tallies.items()}

    @property
    def current_actions(self) -> dict[str, float]:
        """The open spans, with the `time.perf_counter` at which each started."""
        return {span.name: span.started for span in self._open}

    def summary(self) -> str:
        rows = self.rows()
        shown, rest = rows[:_ROWS_SHOWN], rows[_ROWS_SHOWN:]
        whole = sum(row.self_time for row in rows) or 1.0
        lines = [f"{'Span':<{_NAME_WIDTH}} {'Calls':>9} {'Total s':>9} {'Self s':>9} {'Self':>6}"]
        for row in shown:
            name = row.name if len(row.name) <= _NAME_WIDTH else "..." + row.name[3 - _NAME_WIDTH :]
            times = f"{row.total_time:>9.4f} {row.self_time:>9.4f} {row.self_time / whole:>6.1%}"
            lines.append(f"{name:<{_NAME_WIDTH}} {row.calls:>9} {times}")
        if rest:
            remainder = sum(row.self_time for row in rest)
            label = f"{len(rest)} more, in trainer.profiler.rows()"
            lines.append(f"{label:<{_NAME_WIDTH + 20}} {remainder:>9.4f} {remainder / whole:>6.1%}")
        return "\n".join(lines)

"""Times Python's garbage collections, and moves their time out of the spans that they interrupt."""

import gc
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import repeat
from operator import call, getitem
from typing import Any, NamedTuple

from spec.profiling.phases import is_in_evaluation
from spec.profiling.rows import EVALUATION_SPAN, Row, RowPath, counted

GARBAGE_ROW = "[Python].collect_garbage"
_MOST_UNCOUNTED = 16384
_COUNTED_AT_ONCE = 1024
"""Adding up a few takes nearly as long."""

_Collection = tuple[float, float, Any]
"""When it started and stopped, and where the run stood."""


class _Tally(NamedTuple):
    """The collections within one span."""

    seconds: float
    histogram: dict[int, int]


class Collections:
    """Collections are only listed as they happen. The sampler's thread adds them up.

    Args:
        where: Tells where the run stands. It is called at each collection, so must not be written in Python.
        path_of: Turns that into the path of the innermost span.
    """

    def __init__(self, clock: Callable[[], float], where: Callable[[], Any], path_of: Callable[[Any], RowPath]) -> None:
        self.where = where
        self._clock = clock
        self._path_of = path_of
        self._uncounted: deque[_Collection] = deque(maxlen=_MOST_UNCOUNTED)
        self._tallies: dict[RowPath, _Tally] = {}
        self._callback: Callable[..., Any] | None = None

    def start(self) -> None:
        if self._callback is None:
            self._callback = self._frameless_callback()
            gc.callbacks.append(self._callback)

    def stop(self) -> None:
        gc.callbacks[:] = [callback for callback in gc.callbacks if callback is not self._callback]
        self._callback = None

    def _frameless_callback(self) -> Callable[..., Any]:
        """Return a callback for `gc` that lists each collection, and is made of built-in functions alone.

        In one written in Python, the handler of a signal that came during the collection would run, and `gc` would
        swallow its exception, such as that of Ctrl-C. `torch.compile` would also try to compile it.
        """
        began = deque([float("inf")], maxlen=1)
        times = map(call, repeat(self._clock))
        places = map(call, map(getattr, repeat(self), repeat("where")))
        collections = zip(map(getitem, repeat(began), repeat(0)), times, places, strict=False)

        class Phases:
            start = property(partial(next, map(began.append, times)))
            stop = property(partial(next, map(self._uncounted.append, collections)))

        return partial(getattr, Phases())  # `gc` calls it with "start" or "stop", and a second argument.

    def was_running_at(self, moment: float) -> bool:
        """Return whether one of the latest collections was running at that time."""
        with suppress(IndexError):
            for back in range(1, 4):
                started, stopped, _ = self._uncounted[-back]
                if started <= moment <= stopped:
                    return True
        return False

    def count_until(self, moment: float) -> None:
        """Add up the collections before that time, once they are many.

        Later ones wait while there is room: see `forget_after`.
        """
        if len(self._uncounted) < _COUNTED_AT_ONCE:
            return
        settled = []
        with suppress(IndexError):
            while self._uncounted[0][1] <= moment or len(self._uncounted) > _MOST_UNCOUNTED // 2:
                settled.append(self._uncounted.popleft())
        if settled:
            self._tallies = self._with(settled)

    def forget_after(self, moment: float) -> None:
        """Drop the collections since a time at which, as it has turned out, the run had ended."""
        with suppress(IndexError):
            while self._uncounted[-1][1] > moment:
                self._uncounted.pop()

    def saved(self) -> dict[RowPath, tuple[float, dict[int, int]]]:
        """Return the figures so far in Python's own types, for a pickle."""
        return {path: (tally.seconds, tally.histogram) for path, tally in self._with(list(self._uncounted)).items()}

    def restore(self, saved: Mapping[RowPath, tuple[float, dict[int, int]]]) -> None:
        self._tallies = {path: _Tally(*figures) for path, figures in saved.items()}

    def moved_out_of(self, rows: Sequence[Row]) -> Iterator[Row]:
        """Yield the rows without the collections in their self times, and a row for those under the outermost span."""
        tallies = self._with(list(self._uncounted))
        moved = []
        for row in rows:
            tally = tallies.get(row.path)
            if tally is None or not row.self_time:
                yield row
                continue
            seconds = min(tally.seconds, row.self_time)
            yield replace(row, self_time=row.self_time - seconds, warm_up=max(0.0, row.warm_up - seconds))
            calls = sum(tally.histogram.values())
            moved.append(Row(garbage_path(row.path), calls, seconds, seconds, seconds / calls, 0.0, tally.histogram))
        yield from moved

    def _with(self, collections: Sequence[_Collection]) -> dict[RowPath, _Tally]:
        """Return the tallies with these collections added."""
        durations: dict[Any, list[float]] = {}
        for started, stopped, where in collections:
            if stopped > started:
                durations.setdefault(where, []).append(stopped - started)
        tallies = self._tallies.copy()
        for where, seconds in durations.items():
            path = self._path_of(where)
            earlier = tallies.get(path, _Tally(0.0, {}))
            histogram = counted(seconds)
            histogram.update(earlier.histogram)
            tallies[path] = _Tally(earlier.seconds + sum(seconds), dict(histogram))
        return tallies


def garbage_path(interrupted: RowPath) -> RowPath:
    """Return the path of the row for collections within a span. It keeps training and evaluation apart."""
    if is_in_evaluation(interrupted):
        return interrupted[0], EVALUATION_SPAN, GARBAGE_ROW
    return interrupted[0], GARBAGE_ROW

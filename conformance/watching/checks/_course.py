"""Keeps a figure's course over a run of any length, in a bounded number of points."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from conformance.watching.events import When

_MOST_POINTS = 512
_step_of = attrgetter("step")


class Point(NamedTuple):
    step: int
    value: float
    when: When


class Course:
    """A figure's points, which have to be added in the order of their steps."""

    def __init__(self) -> None:
        self.points: list[Point] = []

    def add(self, step: int, value: float, when: When) -> None:
        if len(self.points) >= _MOST_POINTS:
            self.points = self.points[::2]
        self.points.append(Point(step, value, when))

    @property
    def steps(self) -> int:
        return self.points[-1].step - self.points[0].step if self.points else 0

    def between(self, start: float, end: float) -> list[Point]:
        """Return the points in a stretch that is given in shares of the whole."""
        points = list(self.points)
        if not points:
            return []
        first = points[0].step
        steps = points[-1].step - first
        lowest = bisect_left(points, first + start * steps, key=_step_of)
        return points[lowest : bisect_right(points, first + end * steps, key=_step_of)]

    def levels(self, stretches: int, average: Callable[[list[float]], float], start: float = 0.0) -> list[float]:
        """Return the average in each of so many equal stretches after `start`, or nothing if one has no point."""
        width = (1 - start) / stretches
        parts = [self.between(start + index * width, start + (index + 1) * width) for index in range(stretches)]
        return [average([point.value for point in part]) for part in parts] if all(parts) else []

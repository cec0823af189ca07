"""What has been measured at one place in the call tree."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from spec.profiling.rows import Row, RowPath, with_durations

FOLDED_AT_ONCE = 2048


class SoFar(NamedTuple):
    """A node's figures while the run goes on. They are far cheaper than its `Row`."""

    path: RowPath
    calls: int
    self_time: float


class Node:
    """A span name under one chain of enclosing spans. Closing a span only appends to `pending`; `fold` adds up."""

    __slots__ = (
        *("name", "parent", "children", "started", "stopped", "correction", "pending", "room"),
        *("_calls", "_total", "_first", "_first_self", "_histogram"),
    )

    def __init__(self, name: str, parent: Node | None) -> None:
        self.name = name
        self.parent = parent or self
        self.children: dict[str, Node] = {}
        self.started = 0.0
        self.stopped: float | None = None
        """Set from when the span is stopped until the hook that stopped it returns."""
        self.correction = 0.0
        """Turns the total into the time spent at this place in the tree. It is zero for spans that nest."""
        self.pending: list[float] = []
        self.room = 1  # The first call is folded at once, while its children's totals are still its own.
        self._calls = 0
        self._total = self._first = self._first_self = 0.0
        self._histogram: Mapping[int, int] = {}
        """It is replaced and never changed, since rows share it."""

    @property
    def is_new(self) -> bool:
        """Whether its first call is still to be recorded."""
        return not self._calls

    def child(self, name: str) -> Node:
        return self.children.get(name) or self.children.setdefault(name, Node(name, self))

    def path(self) -> RowPath:
        names = []
        node = self
        while node.parent is not node:
            names.append(node.name)
            node = node.parent
        return tuple(reversed(names))

    def add(self, durations: Sequence[float]) -> None:
        """Record calls that have ended."""
        self.pending += durations
        if len(self.pending) >= self.room:
            self.fold()

    def count_idle(self, calls: int) -> None:
        """Record calls that took no time."""
        after_first = calls
        if not self._calls:
            after_first -= 1
            self.room = FOLDED_AT_ONCE
        self._calls += calls
        if after_first:
            self._histogram = {**self._histogram, 0: self._histogram.get(0, 0) + after_first}

    def fold(self) -> None:
        durations = self.pending.copy()
        del self.pending[: len(durations)]  # Another thread may have added one.
        self._total += sum(durations)
        if self._calls:
            self._histogram = with_durations(self._histogram, durations)
        elif durations:
            self._first = durations[0]
            inside = sum([child.time_here({}) for child in self.children.values()])
            self._first_self = max(0.0, self.time_here({}) - inside)
            self.room = FOLDED_AT_ONCE
        self._calls += len(durations)

    def time_here(self, running: dict[Node, float]) -> float:
        """Return the time spent at this place. `running` holds the time so far of the spans that are open."""
        return self._total + sum(self.pending) + self.correction + running.get(self, 0.0)

    def figures_below(self, running: dict[Node, float]) -> list[SoFar]:
        return [
            SoFar(path, node._calls + len(node.pending), self_time)  # noqa: SLF001
            for node, path, self_time in self._below(running)
        ]

    def rows_below(self, running: dict[Node, float]) -> list[Row]:
        return [node.row(path, self_time, running) for node, path, self_time in self._below(running)]

    def _below(self, running: dict[Node, float]) -> Iterator[tuple[Node, RowPath, float]]:
        """Yield each node with its path and its self time, before those inside it."""
        waiting: list[tuple[Node, RowPath, float]] = [(self, (), 0.0)]
        while waiting:
            node, path, seconds = waiting.pop()
            for child in reversed(list(node.children.values())):
                inside = child.time_here(running)
                seconds -= inside
                waiting.append((child, (*path, child.name), inside))
            if path:
                yield node, path, max(0.0, seconds)  # Rounding can leave a trace below zero.

    def row(self, path: RowPath, self_time: float, running: dict[Node, float]) -> Row:
        """Return the node's figures. It folds nothing, so that another thread may take a snapshot."""
        pending = self.pending.copy()
        calls = self._calls + len(pending)
        total = self._total + sum(pending)
        if self.stopped is None:
            total += running.get(self, 0.0)
        warm_up = 0.0
        if calls > 1:
            first = min(self._first_self, self_time)
            warm_up = max(0.0, first - (self_time - first) / (calls - 1))
        return Row(path, calls, total, self_time, self._first, warm_up, with_durations(self._histogram, pending))

"""What has been measured at one place in the call tree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

from spec.profiling.rows import Row, RowPath, counted

_FOLDED_AT_ONCE = 2048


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
        self._histogram: Counter[int] = Counter()

    def child(self, name: str) -> Node:
        return self.children.get(name) or self.children.setdefault(name, Node(name, self))

    def path(self) -> RowPath:
        names = []
        node = self
        while node.parent is not node:
            names.append(node.name)
            node = node.parent
        return tuple(reversed(names))

    def so_far(self, running: dict[Node, float]) -> SoFar:
        return SoFar(self.path(), self._calls + len(self.pending), self._self_time(running))

    def fold(self) -> None:
        durations = self.pending.copy()
        del self.pending[: len(durations)]  # In place, since its `append` is kept.
        self._total += sum(durations)
        if self._calls:
            self._histogram = self._histogram + counted(durations)
        elif durations:
            self._first = durations[0]
            self._first_self = self._self_time({})
            self.room = _FOLDED_AT_ONCE
        self._calls += len(durations)

    def rows_below(self, running: dict[Node, float]) -> Iterator[Row]:
        """Yield each row before those inside it. `running` holds the time so far of the spans that are open."""
        waiting: list[tuple[Node, RowPath]] = [(self, ())]
        while waiting:
            node, path = waiting.pop()
            waiting += [(child, (*path, child.name)) for child in reversed(list(node.children.values()))]
            if path:
                yield node.row(path, running)

    def row(self, path: RowPath, running: dict[Node, float]) -> Row:
        if self.pending:  # On a copy, so that another thread may take a snapshot.
            folded = copy(self)
            folded.pending = self.pending.copy()
            folded.fold()
            return folded.row(path, running)
        self_time = self._self_time(running)
        warm_up = 0.0
        if self._calls > 1:
            first = min(self._first_self, self_time)
            warm_up = max(0.0, first - (self_time - first) / (self._calls - 1))
        total = self._total + (running.get(self, 0.0) if self.stopped is None else 0.0)
        return Row(path, self._calls, total, self_time, self._first, warm_up, dict(self._histogram))

    def time_here(self, running: dict[Node, float]) -> float:
        return self._total + sum(self.pending) + self.correction + running.get(self, 0.0)

    def _self_time(self, running: dict[Node, float]) -> float:
        inside = sum(child.time_here(running) for child in self.children.values())
        return max(0.0, self.time_here(running) - inside)  # Rounding can leave a trace below zero.

"""Follows which spans are open, and gives each moment to exactly one of them.

Spans nearly always nest. One that a user starts in one hook and stops in another does not: it keeps its whole
duration as its total, and the hooks that it overlaps keep their self time.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple

from reference_trainer.profilers.node import Node
from reference_trainer.profilers.phases import is_trainers
from reference_trainer.profilers.profiler import RowPath
from reference_trainer.profilers.rows import Row
from reference_trainer.profilers.trace import Trace

_DURATIONS_KEPT = 1000
_OUTLIVING_KEPT = 1000  # Bounds the memory of spans that are started again and again, and never stopped.


class _Outliving(NamedTuple):
    """A span that is still open although the one around it has closed."""

    node: Node
    started: float


class _Group:
    """The nodes of some rows under one parent, with each `append` that records a call of them."""

    def __init__(
        self, parent: Node, rows: Sequence[RowPath], working: RowPath, recent: defaultdict[str, deque[float]]
    ) -> None:
        self.parent = parent
        self._nodes = [reduce(Node.child, path, parent) for path in rows]
        self.open = list(accumulate(working, Node.child, initial=parent))[1:]
        self.innermost = self.open[-1] if working else parent
        idle = [node for node in self._nodes if node not in self.open]
        self.counter = idle[0] if idle else self.innermost  # Nothing else folds an idle node.
        self.timed_appends, self.idle_appends = (
            [append for node in nodes for append in (node.pending.append, recent[node.name].append)]
            for nodes in (self.open, idle)
        )

    def fold(self) -> None:
        for node in reversed(self._nodes):
            node.fold()


def never_started(name: str) -> ValueError:
    return ValueError(f"The span {name!r} cannot be stopped, because it was never started.")


class CallTree:
    def __init__(self, trace: Trace | None) -> None:
        self.root = self.top = Node("", None)
        self.recent: defaultdict[str, deque[float]] = defaultdict(partial(deque, maxlen=_DURATIONS_KEPT))
        self._trace = trace
        self._outliving: deque[_Outliving] = deque(maxlen=_OUTLIVING_KEPT)
        self._stopped_early = 0

    def start(self, name: str, now: float) -> None:
        node = self.top = self.top.child(name)
        node.started = now

    def stop(self, name: str, now: float) -> None:
        node, hook_inside = self.top, False
        while node is not self.root and (node.name != name or node.stopped is not None):
            hook_inside = hook_inside or is_trainers(node.name)
            node = node.parent
        if node is self.root:
            self._stop_outliving(name, now)
        elif hook_inside and not is_trainers(name):
            node.stopped = now
            self._stopped_early += 1
            self._record(node, node.started, now, nests=False)
        else:
            while self.top is not node:
                self._leave_top(now)
            self.top = node.parent
            self._record(node, node.started, now, nests=True)
            while self.top.stopped is not None:
                self._leave_top(now)

    def add_concurrent(self, name: str, started: float, now: float) -> None:
        """Count a span of another thread. It has no self time, since the run's own spans cover that time."""
        self._record_outside(self.root.child(name), started, now)

    def timed(self, name: str, function: Callable[..., Any], clock: Callable[[], float]) -> Callable[..., Any]:
        """`function` between `start` and `stop`, whose usual case is written out: a step has dozens of spans."""
        latest, remember = Node(name, None), self.recent[name].append

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal latest
            node = latest
            if node.parent is not self.top:
                node = latest = self.top.child(name)
            self.top = node
            node.started = clock()
            try:
                return function(*args, **kwargs)
            finally:
                if self.top is node and not self._stopped_early:
                    duration = clock() - node.started
                    self.top = node.parent
                    remember(duration)
                    node.pending.append(duration)
                    if len(node.pending) >= node.room:
                        node.fold()
                else:
                    self.stop(name, clock())

        return call

    def timed_together(
        self, rows: Sequence[RowPath], working: RowPath, function: Callable[..., Any], clock: Callable[[], float]
    ) -> Callable[..., Any]:
        """`function` in the nested spans of `working`, which share one timing. The other rows count, with no time."""
        group = _Group(Node("", None), (), (), self.recent)

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal group
            if group.parent is not self.top:
                group = _Group(self.top, rows, working, self.recent)
            own, started = group, clock()
            for node in own.open:
                node.started = started
            self.top = innermost = own.innermost
            try:
                result = function(*args, **kwargs)
                for append in own.idle_appends:  # After a failure, most of these would not have been reached.
                    append(0.0)
                return result
            finally:
                now = clock()
                if self.top is innermost and not self._stopped_early:
                    self.top, duration = own.parent, now - started
                    for append in own.timed_appends:
                        append(duration)
                else:
                    for node in reversed(own.open):
                        self.stop(node.name, now)
                if len(own.counter.pending) >= own.counter.room:
                    own.fold()

        return call if rows else function

    def open_spans(self) -> list[tuple[str, float]]:
        """Each name with its start, the outermost first."""
        nested = [(node.name, node.started) for node in self._enclosing() if node.stopped is None]
        return [*((each.node.name, each.started) for each in self._outliving), *reversed(nested)]

    def rows(self, now: float) -> list[Row]:
        running = {node: now - (node.started if node.stopped is None else node.stopped) for node in self._enclosing()}
        return list(self.root.rows_below(running))

    def _enclosing(self) -> Iterator[Node]:
        node = self.top
        while node is not self.root:
            yield node
            node = node.parent

    def _leave_top(self, now: float) -> None:
        """Take a span that does not end now off the stack, with the time that it has spent on it."""
        node, self.top = self.top, self.top.parent
        if node.stopped is None:
            node.correction += now - node.started
            self._outliving.append(_Outliving(node, node.started))
        else:
            node.correction += now - node.stopped
            node.stopped = None
            self._stopped_early -= 1

    def _stop_outliving(self, name: str, now: float) -> None:
        span = next((each for each in reversed(self._outliving) if each.node.name == name), None)
        if span is None:
            raise never_started(name)
        self._outliving.remove(span)
        self._record_outside(span.node, span.started, now)

    def _record_outside(self, node: Node, started: float, now: float) -> None:
        node.correction -= now - started
        self._record(node, started, now, nests=False)

    def _record(self, node: Node, started: float, now: float, *, nests: bool) -> None:
        self.recent[node.name].append(now - started)
        node.pending.append(now - started)
        if len(node.pending) >= node.room:
            node.fold()
        if self._trace is not None:
            self._trace.add(node.name, started, now, nests)

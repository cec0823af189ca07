"""Follows which spans are open, and gives each moment to exactly one of them.

Spans nearly always nest. One that a user starts in one hook and stops in another does not: it keeps its whole
duration as its total, and the hooks that it overlaps keep their self time.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from spec.profiling.groups import DURATIONS_KEPT, Groups
from spec.profiling.node import Node, SoFar
from spec.profiling.phases import is_trainers
from spec.profiling.rows import EVALUATION_SPAN, Row
from spec.profiling.trace import Trace

_OUTLIVING_KEPT = 1000  # Bounds the memory of spans that are started again and again, and never stopped.


class OpenSpan(NamedTuple):
    """A span that is open but not on the stack: the one around it has closed, or it is another thread's."""

    node: Node
    started: float

    def shifted(self, seconds: float) -> "OpenSpan":
        return OpenSpan(self.node, self.started + seconds)


def never_started(name: str) -> ValueError:
    return ValueError(f"The span {name!r} cannot be stopped, because it was never started.")


class CallTree:
    stopped_early = 0
    """How many spans on the stack were stopped inside a hook that has not returned yet."""

    def __init__(self, trace: Trace | None) -> None:
        self.root = self.top = Node("", None)
        self.recent: defaultdict[str, deque[float]] = defaultdict(partial(deque, maxlen=DURATIONS_KEPT))
        """The latest durations of each name, once `groups` are settled."""
        self.groups = Groups(self.recent)
        self.stopped_early = 0  # Each span reads it, and an object's own attribute is quicker than its class's.
        self._trace = trace
        self._outliving: deque[OpenSpan] = deque(maxlen=_OUTLIVING_KEPT)

    def start(self, name: str, now: float) -> None:
        node = self.top = self.top.child(name)
        node.started = now

    def stop(self, name: str, now: float) -> None:
        node = self.top
        hook_inside = False
        while node is not self.root and (node.name != name or node.stopped is not None):
            hook_inside = hook_inside or is_trainers(node.name)
            node = node.parent
        if node is self.root:
            self._stop_outliving(name, now)
        elif hook_inside and not is_trainers(name):
            node.stopped = now
            self.stopped_early += 1
            self._record(node, node.started, now, nests=False)
        else:
            while self.top is not node:
                self._leave_top(now)
            self.top = node.parent
            self._record(node, node.started, now, nests=True)
            while self.top.stopped is not None:
                self._leave_top(now)

    def take_open_spans(self, now: float) -> list[OpenSpan]:
        """Empty the stack, and return its spans, the outermost first. They get no self time."""
        spans: list[OpenSpan] = []
        while (node := self.top) is not self.root:
            if node.stopped is None:
                spans.insert(0, OpenSpan(node, node.started))
                self.top = node.parent
            else:
                self._leave_top(now)
        return spans

    def record_outside(self, span: OpenSpan, now: float) -> None:
        """Count a call and its total, but no self time."""
        span.node.correction -= now - span.started
        self._record(span.node, span.started, now, nests=False)

    def count_beside(self, name: str, seconds: float) -> None:
        """As `record_outside`, for work that has no place on the timeline."""
        node = self.root.children.get(name) or self.root.child(name)
        node.correction -= seconds
        node.pending.append(seconds)
        self.recent[name].append(seconds)
        if len(node.pending) >= node.room:
            node.fold()

    def open_spans(self) -> list[tuple[str, float]]:
        """Return each open span's name with its start, the outermost first."""
        nested = [(node.name, node.started) for node in self._enclosing() if node.stopped is None]
        return [*((span.node.name, span.started) for span in self._outliving), *reversed(nested)]

    def rows(self, now: float) -> list[Row]:
        self.groups.settle()
        return self.root.rows_below(self._running(now))

    def figures_so_far(self, now: float) -> list[SoFar]:
        self.groups.settle()
        return self.root.figures_below(self._running(now))

    def _running(self, now: float) -> dict[Node, float]:
        """Return the time so far of each span on the stack."""
        return {node: now - (node.started if node.stopped is None else node.stopped) for node in self._enclosing()}

    def shift(self, seconds: float) -> None:
        """Move every moment by `seconds`, for a clock with another origin. Durations stay."""
        for node in self._nodes():
            node.started += seconds
            node.stopped = None if node.stopped is None else node.stopped + seconds
        self._outliving = deque((span.shifted(seconds) for span in self._outliving), maxlen=_OUTLIVING_KEPT)
        if self._trace is not None:
            self._trace.shift(seconds)

    def latest_moment(self) -> float:
        """Return when a span last started or stopped."""
        still_open = {name for name, _ in self.open_spans()}
        lasted = {name: times[-1] for name, times in self.recent.items() if times and name not in still_open}
        return max(node.started + lasted.get(node.name, 0.0) for node in self._nodes())

    def __getstate__(self) -> dict[str, Any]:
        """Leave the groups out. The recorder has settled them."""
        return {name: value for name, value in vars(self).items() if name != "groups"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, groups=Groups(state["recent"]))

    def _nodes(self) -> Iterator[Node]:
        waiting = [self.root]
        while waiting:
            yield (node := waiting.pop())
            waiting += node.children.values()

    def _enclosing(self) -> Iterator[Node]:
        node = self.top
        while node is not self.root:
            yield node
            node = node.parent

    def _leave_top(self, now: float) -> None:
        """Take a span that does not end now off the stack, with the time that it has spent on it."""
        node = self.top
        self.top = self.top.parent
        if node.stopped is None:
            node.correction += now - node.started
            self._outliving.append(OpenSpan(node, node.started))
        else:
            node.correction += now - node.stopped
            node.stopped = None
            self.stopped_early -= 1

    def _stop_outliving(self, name: str, now: float) -> None:
        span = next((span for span in reversed(self._outliving) if span.node.name == name), None)
        if span is None:
            raise never_started(name)
        self._outliving.remove(span)
        self.record_outside(span, now)

    def _record(self, node: Node, started: float, now: float, *, nests: bool) -> None:
        self.groups.release(node.name)
        if node.is_new and node.children:
            self.groups.settle()  # Its self time is worked out at once, from the totals of the spans inside.
        node.pending.append(now - started)
        if len(node.pending) >= node.room:
            node.fold()
        if node.name == EVALUATION_SPAN:
            return
        self.recent[node.name].append(now - started)
        if self._trace is not None:
            self._trace.add(node.name, started, now, nests)

"""Times spans by when the GPU reaches their ends, so that queued work counts for the span that launched it.

Each start and stop records an event on the run's stream. An idle GPU passes an event at once and a busy one after the
work ahead of it, so the events' times follow the wall clock, and self times still add up to it.
"""

import os
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from spec.profiling.call_tree import CallTree, never_started

_READ_EVERY = 256
_MOST_UNREAD = 65536


class _Mark(NamedTuple):
    apply: Callable[[str, float], None]
    name: str
    event: Any
    host_time: float


class CudaClock:
    """Passes starts and stops on to the tree once their events have happened."""

    def __init__(
        self, tree: CallTree, clock: Callable[[], float], event: type, stream: Any, capturing: Callable[[], bool]
    ) -> None:
        self.open_spans = tree.open_spans()
        self._tree = tree
        self._clock = clock
        self._event_class = event
        self._stream = stream
        self._is_capturing = capturing
        self._process = os.getpid()
        self._unread: deque[_Mark] = deque()
        self._spare: list[Any] = []
        self.marks = 0
        self.marked_at = 0.0
        """The host's time of the latest start or stop."""
        self._failed = False
        self._latest_event = self._record()
        self._latest_event.synchronize()  # Ties the device's clock to the host's.
        self._latest_time = self._clock()

    def start(self, name: str) -> None:
        self.open_spans.append((name, self._mark(self._tree.start, name)))

    def stop(self, name: str) -> None:
        for depth in reversed(range(len(self.open_spans))):
            if self.open_spans[depth][0] == name:
                del self.open_spans[depth]
                self._mark(self._tree.stop, name)
                return
        raise never_started(name)

    def catch_up(self) -> float:
        """Wait for the device, bring the tree up to date, and return the time."""
        if os.getpid() == self._process:
            self._mark(lambda name, now: None, "")
            self._read(leaving=0)
        return self._latest_time

    def _record(self) -> Any:
        event = self._spare.pop() if self._spare else self._event_class(enable_timing=True)
        event.record(self._stream)
        return event

    def _mark(self, apply: Callable[[str, float], None], name: str) -> float:
        now = self._clock()
        event = None
        if os.getpid() != self._process:
            return now  # A forked loader worker must not touch CUDA, and nobody reads its copy of the profile.
        if not self._failed:
            try:
                event = self._record()
            except RuntimeError:  # The run's own next call reports the device's error. The profile is still wanted.
                self._failed = True
        self._unread.append(_Mark(apply, name, event, now))
        self.marks += 1
        self.marked_at = now
        # Asking after an event would break the capture of a CUDA graph.
        if self.marks % _READ_EVERY == 0 and (self._failed or not self._is_capturing()):
            self._read(leaving=_MOST_UNREAD)
        return now

    def _read(self, *, leaving: int) -> None:
        """Apply the marks that the device has passed, and wait for it only while more than `leaving` remain."""
        while self._unread:
            mark = self._unread[0]
            if not self._failed:
                try:
                    if len(self._unread) > leaving:
                        mark.event.synchronize()
                    elif not mark.event.query():
                        return
                    # From one event to the next, because the milliseconds come as a 32-bit float.
                    self._latest_time += self._latest_event.elapsed_time(mark.event) / 1000
                    self._spare.append(self._latest_event)
                    self._latest_event = mark.event
                except RuntimeError:
                    self._failed = True
            if self._failed:
                self._latest_time = max(self._latest_time, mark.host_time)
            self._unread.popleft()
            mark.apply(mark.name, self._latest_time)

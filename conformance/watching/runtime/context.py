"""The parts that every sensor and integration of one process is handed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conformance.watching.events import Aspect, Event, Unfollowed
from conformance.watching.runtime.brake import Brake
from conformance.watching.runtime.guard import Guard
from conformance.watching.runtime.patching import Patcher
from conformance.watching.runtime.position import Position
from conformance.watching.runtime.spans import Spans
from conformance.watching.sampling import Sampling


@dataclass(frozen=True, slots=True)
class Context:
    guard: Guard
    patcher: Patcher
    position: Position
    spans: Spans
    sampling: Sampling
    brake: Brake
    emit: Callable[[Event], None]

    def cannot_follow(self, reason: str, *aspects: Aspect) -> None:
        """Make the checks that rely on these aspects `unsupported`. `reason` is a sentence for the report."""
        self.emit(Unfollowed(frozenset(aspects), reason))

    def timed(self, function: Callable[..., Any], row: str) -> Callable[..., Any]:
        """Return `function` in a span, whenever a trainer or a loop is running."""
        return self.patcher.observed(function, self.spans.starter(row), self.spans.stop)

    def time(self, owner: Any, name: str, row: str, patcher: Patcher | None = None) -> None:
        """Put a method or a private function in such a span."""
        (patcher or self.patcher).wrap(owner, name, self.spans.starter(row), self.spans.stop)

    def adopt_thread(self) -> None:
        """Watch this thread from now on, unless a trainer is running in another."""
        if self.position.call is None and not self.guard.is_watched_thread():
            self.guard.watch_this_thread()
            self.spans.follow_this_thread()

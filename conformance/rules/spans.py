"""A profiler's spans nest, and enclose what their rows claim to time."""

from collections import deque
from collections.abc import Iterator, Set
from dataclasses import dataclass

from conformance.rules import KEPT, Rule, Violation
from conformance.trace import Event, Kind


class SpanBalance(Rule):
    """Every span stops, and before the one around it does. What follows a first breach is not judged."""

    def __init__(self) -> None:
        self._open: list[str] = []
        self._breach: Violation | None = None

    def see(self, event: Event) -> None:
        if self._breach or len(self._open) == KEPT:
            return
        if event.kind is Kind.SPAN_START:
            self._open.append(event.name)
        elif event.kind is Kind.SPAN_STOP:
            innermost = self._open.pop() if self._open else "no span"
            if innermost != event.name:
                self._breach = Violation(f"{innermost} to stop next", f"{event.name} stopped")

    def violations(self) -> Iterator[Violation]:
        if self._breach or self._open:
            yield self._breach or Violation("no span left open", ", ".join(self._open))


@dataclass
class _Span:
    name: str
    start: int
    enclosed: int = 0


class SpanCover(Rule):
    """Each event of this kind and name is inside one of `spans` that also stops. A hook is, from entry to exit."""

    def __init__(self, spans: Set[str], kind: Kind, name: str = "") -> None:
        self._spans = spans
        self._kind = kind
        self._name = name
        self._open: deque[_Span] = deque(maxlen=KEPT)
        self._entries: deque[int] = deque(maxlen=KEPT)
        self._count = self._covered = 0

    def see(self, event: Event) -> None:
        if event.kind is Kind.SPAN_START and event.name in self._spans:
            self._open.append(_Span(event.name, event.at))
        elif event.kind is Kind.SPAN_STOP and (same := [span for span in self._open if span.name == event.name]):
            # An event counts as covered only once a span around it has stopped.
            for span in self._open:
                if span.start >= same[-1].start:
                    self._covered += span.enclosed
                    span.enclosed = 0
            self._open.remove(same[-1])
        elif event.name == self._name:
            if event.kind is self._kind:
                self._count += 1
                self._entries.append(event.at)
            if event.kind is (Kind.EXIT if self._kind is Kind.ENTER else self._kind) and self._entries:
                began = self._entries.pop()
                if around := [span for span in self._open if span.start < began]:
                    around[-1].enclosed += 1

    def violations(self) -> Iterator[Violation]:
        if outside := self._count - self._covered:
            if self._kind is Kind.ENTER:
                what = f"each call of {self._name} inside a span of its row"
            elif self._kind is Kind.PULL:
                what = f"all {self._count} {self._name} fetches inside a span"
            else:
                what = f"all {self._count} moves inside a span"
            yield Violation(what, f"{outside} outside")

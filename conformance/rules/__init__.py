"""Rules that hold of any trace, whatever produced it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from conformance.results import Traces
from conformance.trace import Event

KEPT = 2000
"""The most items that a rule keeps in any one collection, so that a long run takes constant memory."""
_CONTEXT = 3


class Violation(NamedTuple):
    expected: str
    seen: str
    traces: Traces | None = None


class Rule(ABC):
    """A function from one trace to its violations. A running program can instead `see` each event as it happens."""

    @abstractmethod
    def see(self, event: Event) -> None: ...

    @abstractmethod
    def violations(self) -> Iterator[Violation]:
        """What is wrong if the trace ends here."""

    def __call__(self, trace: Iterable[Event]) -> list[Violation]:
        for event in trace:
            self.see(event)
        return list(self.violations())


def difference(what: str, expected: Sequence[Any], observed: Sequence[Any]) -> Iterator[Violation]:
    """A violation that shows where the sequences first differ, if they do."""
    if list(expected) == list(observed):
        return
    shared = min(len(expected), len(observed))
    at = next((index for index in range(shared) if expected[index] != observed[index]), shared)

    def excerpt(items: Sequence[Any]) -> str:
        start, stop = max(0, at - _CONTEXT), at + _CONTEXT + 1
        parts = ["..."] * (start > 0) + [str(item) for item in items[start:stop]] + ["..."] * (stop < len(items))
        return f"[{', '.join(parts)}] ({len(items)} in all)"

    traces = Traces(expected=tuple(map(str, expected)), observed=tuple(map(str, observed)), first_difference=at)
    yield Violation(f"{what} {excerpt(expected)}", excerpt(observed), traces)

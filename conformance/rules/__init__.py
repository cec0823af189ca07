"""Rules that hold of any trace, whatever produced it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from conformance.results import Traces
from conformance.trace import Event, Kind, When

KEPT = 2000
"""The most items that a rule keeps in any one collection, so that a long run takes constant memory."""
_CONTEXT = 3


class Violation(NamedTuple):
    expected: str
    seen: str
    traces: Traces | None = None
    when: When | None = None
    is_note: bool = False
    """It may well be meant, so it fails nothing."""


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


class CountingRule(Rule):
    """A rule for runs of any length. It keeps the first of each kind of violation, and counts the rest."""

    kinds: tuple[Kind, ...] = ()
    """The events that it takes. It ignores any other."""
    _MOST_KEPT = 20

    def __init__(self) -> None:
        self.observed = False
        """Whether the run held anything for this rule to judge."""
        self.breaches = 0
        """Rises with anything amiss, even if that is not yet a violation."""
        self._found: dict[str, tuple[Violation, int]] = {}

    def report(self, seen: str, when: When, *, is_note: bool = False, times: int = 1) -> None:
        self.breaches += 1
        if seen in self._found or len(self._found) < self._MOST_KEPT:
            first, count = self._found.get(seen, (Violation("", seen, when=when, is_note=is_note), 0))
            self._found[seen] = first._replace(is_note=first.is_note and is_note), count + times

    def violations(self) -> Iterator[Violation]:
        for first, count in list(self._found.values()):
            yield first._replace(seen=f"{first.seen} ({count} times)") if count > 1 else first


def bounded(table: dict[Any, Any], most: int = 64) -> None:
    """Forget the oldest entries."""
    while len(table) > most:
        del table[next(iter(table))]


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

"""Rules that hold of any trace, whatever produced it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from conformance.results import Traces
from conformance.trace import Event

KEPT = 2000
"""The most items that a rule keeps in any one collection, so that a long run takes constant memory."""
_CONTEXT = 3
_LONGEST_EXCERPT = 110


class Violation(NamedTuple):
    """What a rule expected, and what it saw instead."""

    expected: str
    seen: str
    traces: Traces | None = None


class Rule(ABC):
    """A function from one trace to its violations. A running program can instead `see` each event as it happens."""

    @abstractmethod
    def see(self, event: Event) -> None:
        """Take in the trace's next event."""

    @abstractmethod
    def violations(self) -> Iterator[Violation]:
        """Yield what is wrong if the trace ends here."""

    def __call__(self, trace: Iterable[Event]) -> list[Violation]:
        for event in trace:
            self.see(event)
        return list(self.violations())


def difference(what: str, expected: Sequence[Any], observed: Sequence[Any]) -> Iterator[Violation]:
    """Yield a violation that shows where the sequences first differ, if they do."""
    if list(expected) == list(observed):
        return
    traces = _traces(expected, observed)
    at = traces.first_difference

    start = max(0, at - _CONTEXT)
    stop = at + _CONTEXT + 1

    def excerpt(items: Sequence[str]) -> str:
        parts = ["..."] * (start > 0) + list(items[start:stop]) + ["..."] * (stop < len(items))
        return f"[{', '.join(parts)}] ({len(items)} in all)"

    ours = excerpt(traces.expected)
    theirs = excerpt(traces.observed)
    is_long = max(len(ours), len(theirs)) > _LONGEST_EXCERPT
    is_replaced = len(expected) == len(observed) and (start > 0 or stop < len(expected))
    # Neighbours show what has been repeated or left out. Otherwise they only bury the difference.
    if (is_long or is_replaced) and at < min(len(expected), len(observed)):
        ours = f"{traces.expected[at]} (number {at + 1} of {len(expected)})"
        theirs = traces.observed[at] + f" (of {len(observed)})" * (len(observed) != len(expected))
    yield Violation(f"{what} {ours}", theirs, traces)


def field_difference(
    where: str, expected: Sequence[Mapping[str, Any]], observed: Sequence[Mapping[str, Any]]
) -> Iterator[Violation]:
    """Yield a violation that names the first field in which two sequences of records differ, if they do.

    `where` says what a record is, with `{}` for its number, as in "step {} after resuming".
    """
    if list(expected) == list(observed):
        return
    traces = _traces(expected, observed)
    at = traces.first_difference
    place = where.replace("{}", str(at + 1))
    if at == len(expected):
        yield Violation(f"no {place}", f"{len(observed)} in all", traces)
    elif at == len(observed):
        yield Violation(f"{place} ({len(expected)} in all)", f"only {at}", traces)
    else:
        ours = expected[at]
        theirs = observed[at]
        name = next(name for name in (*ours, *theirs) if ours.get(name, ...) != theirs.get(name, ...))
        yield Violation(f"the {name} {ours.get(name)} at {place}", str(theirs.get(name)), traces)


def _traces(expected: Sequence[Any], observed: Sequence[Any]) -> Traces:
    """Return both sequences as lines of text, with the place of their first difference."""

    def line(item: Any) -> str:
        return ", ".join(f"{name} {value}" for name, value in item.items()) if isinstance(item, dict) else str(item)

    shared = min(len(expected), len(observed))
    at = next((index for index in range(shared) if expected[index] != observed[index]), shared)
    return Traces(expected=tuple(map(line, expected)), observed=tuple(map(line, observed)), first_difference=at)

"""Compares all that was recorded of two calls, apart from a list of exceptions.

Whatever a probe records is compared unless it is listed here, so a defect needs no rule of its own to show.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

from conformance.explore.features import Case
from conformance.judging.judge import Failure
from conformance.ledger import Ledger
from conformance.results import Traces
from conformance.trace import Event, Kind
from spec import REGISTRY, Calling

_SITES = {str(site): site for site in REGISTRY.sites()}
_END = "end of the call"
_NOUNS = {
    Kind.ENTER: "call of",
    Kind.EXIT: "return from",
    Kind.STEP: "step of",
    Kind.ITER: "iter() for",
    Kind.PULL: "fetch for",
    Kind.SET_EPOCH: "set_epoch for",
    Kind.BACKWARD: "backward pass",
    Kind.ROW: "logger row",
    Kind.VALUE: "value logged in",
    Kind.NOTICE: "warning:",
    Kind.FILES: "saved files",
}


@dataclass(frozen=True)
class Exemption:
    """Something in which two sound runs may differ."""

    reason: str
    events: str = ""
    """Globs for the titles of events that are left out, separated by commas."""
    fields: str = ""
    """Globs for the fields that are left out, separated by commas: `NAME` of every event, or `NAME of TITLE`."""
    unplaced: str = ""
    """Globs for the titles of events that are compared, and may come at another time."""
    features: str = ""
    """It applies if the case has any of these, separated by spaces, and always if there are none. `a+b` is both."""

    def applies(self, case: Case) -> bool:
        return not self.features or any(case.issuperset(names.split("+")) for names in self.features.split())


_ALWAYS = (
    Exemption("Times, and places in the trace.", fields="seconds, exit, traceback"),
    Exemption("A warning may be about the very difference, or come once. `warnings` judges them.", events="warning: *"),
)


class Part(NamedTuple):
    """The events of one call, from a place in the trace on."""

    ledger: Ledger
    call: int = 0
    start: int = 0


@dataclass
class _Record:
    """What is compared of one event."""

    title: str
    fields: dict[str, Any]
    steps_before: int = field(compare=False)

    def __str__(self) -> str:
        return ", ".join([self.title, *(f"{name}={value}" for name, value in self.fields.items())])


def expect_same_run(how: str, expected: Part, seen: Part, exemptions: Iterable[Exemption], case: Case) -> None:
    """Fail at the first difference that no exemption for the case allows. `how` says what `expected` is."""
    applying = [exemption for exemption in (*_ALWAYS, *exemptions) if exemption.applies(case)]
    allowed = Exemption(
        "All that apply.",
        events=", ".join(exemption.events for exemption in applying),
        fields=", ".join(exemption.fields for exemption in applying),
        unplaced=", ".join(exemption.unplaced for exemption in applying),
    )
    ours = _records(expected, seen.ledger, allowed)
    theirs = _records(seen, expected.ledger, allowed)
    if ours == theirs:
        return
    # Each ends with the end of its call, so neither is the other's beginning.
    at = next(index for index, (one, other) in enumerate(zip(ours, theirs, strict=False)) if one != other)
    traces = Traces(expected=tuple(map(str, ours)), observed=tuple(map(str, theirs)), first_difference=at)
    one = ours[at]
    other = theirs[at]
    place = f"after {one.steps_before} step{'s' * (one.steps_before != 1)}"
    if one.title != other.title:
        raise Failure(f"the {one.title} {place}, {how}", f"the {other.title}", seen.ledger.scenario, traces=traces)
    name = next(name for name in (*one.fields, *other.fields) if one.fields.get(name) != other.fields.get(name))
    wanted = f"{name} {one.fields.get(name, 'absent')} in the {one.title} {place}, {how}"
    raise Failure(wanted, str(other.fields.get(name, "none")), seen.ledger.scenario, traces=traces)


def _records(part: Part, other: Ledger, allowed: Exemption) -> list[_Record]:
    """Return what is compared of the part: its events, then those whose place is free, and then how it ended."""

    def record(title: str, data: dict[str, Any]) -> _Record:
        kept = {name: value for name, value in _flattened(data) if not _is_exempt(title, name, allowed.fields)}
        return _Record(title, kept, steps)

    records: list[_Record] = []
    steps = 0
    for event in part.ledger.events[part.start :]:
        if event.call == part.call and _could_be_in(other, event) and not _matches(_title(event), allowed.events):
            records.append(record(_title(event), event.data))
        steps += event.call == part.call and event.kind is Kind.STEP
    records = [record for record in records if not _is_empty_row(record)]
    records.sort(key=lambda record: _matches(record.title, allowed.unplaced))
    return [*records, record(_END, asdict(part.ledger.outcomes[part.call]))]


def _is_empty_row(record: _Record) -> bool:
    """Return whether it is a logger's row that was sent only for values that are exempt."""
    return record.title == _NOUNS[Kind.ROW] and record.fields.keys() <= {"step", "metrics.epoch"}


def _is_exempt(title: str, name: str, fields: str) -> bool:
    return _matches(name, fields) or _matches(f"{name} of {title}", fields)


def _could_be_in(ledger: Ledger, event: Event) -> bool:
    """Return whether the event is about no hook, or about one to which that ledger's scenario gives a body too."""
    site = _SITES.get(event.name)
    if site is None:
        return True
    if site.hook.calling is Calling.PROVIDER:  # Either owner may have it.
        owners = (_SITES[f"{owner}.{site.hook.name}"] for owner in site.hook.owners)
        return any(map(ledger.scenario.defines, owners))
    return ledger.scenario.defines(site) and event.data.get("host", 0) < ledger.scenario.callbacks


def _title(event: Event) -> str:
    """Return what messages and exemptions call the event. A provider's hook has the same title on either owner."""
    site = _SITES.get(event.name)
    name = site.hook.name if site and site.hook.calling is Calling.PROVIDER else event.name
    return f"{_NOUNS.get(event.kind) or event.kind.name.lower().replace('_', ' ')} {name}".strip()


def _flattened(data: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value in the nested data that is not `None`, with its dotted name."""
    for name, value in data.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            yield from _flattened(dict(enumerate(value)), f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", _comparable(value)


def _comparable(value: Any) -> Any:
    """Return the value with a text for each NaN, which does not equal itself."""
    if isinstance(value, list):
        return list(map(_comparable, value))
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


@cache
def _matches(text: str, globs: str) -> bool:
    return any(fnmatchcase(text, glob.strip()) for glob in globs.split(","))

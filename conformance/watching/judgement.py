"""Hands the events of one process to the checks, and collects their verdicts."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from conformance.watching.check import Check, Finding, RankCheck
from conformance.watching.checks import all_checks
from conformance.watching.events import Event, When

MOST_FINDINGS = 5
_doubts_of = attrgetter("doubts")


class FindingLine(NamedTuple):
    """A finding as the report words it."""

    text: str
    is_note: bool
    epoch: int = 0
    step: int = 0
    fix: str = ""


class CheckVerdict(NamedTuple):
    """What one check has made of one process, or of the ranks together."""

    observed: bool
    lines: list[FindingLine]
    obstacle: str
    precedence: int = 0


def verdict_of(check: Check, obstacle: str = "") -> CheckVerdict:
    failures_first = sorted(check.findings(), key=lambda finding: finding.is_note)
    lines = [_line(finding) for finding in failures_first[:MOST_FINDINGS]]
    return CheckVerdict(check.observed or bool(lines), lines, obstacle or check.obstacle, check.precedence)


def _line(finding: Finding) -> FindingLine:
    when = finding.when
    text = f"{when.place or 'In library code'}, epoch {when.epoch}, step {when.step}: {finding.seen}."
    return FindingLine(
        text.encode(errors="backslashreplace").decode(), finding.is_note, when.epoch, when.step, finding.fix
    )


class Judgement:
    """Has one of each check, and gives each the events that it asks for.

    `now` tells where the run stands. `fault` is called while a check's exception is being handled.

    `alarm` is given the id and the text of each check's first failure, while the run goes on.
    """

    def __init__(self, now: Callable[[], When], fault: Callable[[], None], alarm: Callable[[str, str], None]) -> None:
        self._fault = fault
        self._alarm = alarm
        self._alarmed: set[str] = set()
        self._failing: set[str] = set()
        """The checks that failed at the latest review."""
        self._checks = [kind(now) for kind in all_checks().values()]
        self._handlers: defaultdict[type[Event], list[Callable[[Any], None]]] = defaultdict(list)
        self._sampled: list[Check] = []
        for check in self._checks:
            check.on_failure = partial(self._raise_alarm, check.id)
            handlers = check.handlers()
            for event_type, handler in handlers:
                self._handlers[event_type].append(handler)
            if any(event_type.is_sampled for event_type, _ in handlers):
                self._sampled.append(check)

    def emit(self, event: Event) -> None:
        for handler in self._handlers[type(event)]:
            try:
                handler(event)
            except Exception:
                self._fault()

    def review(self) -> None:
        """Raise the alarm for failures that later events could take back, if they have stood since the last review."""
        failing = set()
        for check in self._checks:
            failure = next((finding for finding in check.findings() if not finding.is_note), None)
            if failure is not None:
                failing.add(check.id)
                if check.id in self._failing:
                    self._raise_alarm(check.id, failure)
        self._failing = failing

    def _raise_alarm(self, check_id: str, failure: Finding) -> None:
        if check_id not in self._alarmed:
            self._alarmed.add(check_id)
            self._alarm(check_id, _line(failure).text)

    def doubts(self) -> int:
        """Return how often the checks of sampled events have seen something that may be amiss."""
        return sum(map(_doubts_of, self._sampled))

    def verdicts(self, obstacle: str = "") -> dict[str, CheckVerdict]:
        """Return each check's verdict by its id. An `obstacle` keeps all of them from passing."""
        return {check.id: verdict_of(check, obstacle) for check in self._checks}

    def shares(self) -> dict[str, Any]:
        """Return what each check that compares ranks needs from this one."""
        comparing = [check for check in self._checks if isinstance(check, RankCheck)]
        return {check.id: _as_plain_data(check.share()) for check in comparing}


def _as_plain_data(value: Any) -> Any:
    """Return a value as lists and dicts. Pydantic's own JSON has no place for a weight that is NaN."""
    if is_dataclass(value):
        return {field.name: _as_plain_data(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, list | tuple):
        return [_as_plain_data(item) for item in value]
    return value

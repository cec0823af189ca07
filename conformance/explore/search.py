"""Judges a case, and shrinks each failure to the fewest features that cause it."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any

from conformance.contract import AdapterError, Capabilities, Unsupported
from conformance.explore.features import Case, in_order, label, without
from conformance.explore.rulebook import RULES
from conformance.judging.judge import Failure, FreshRuns, IsolatingSource, Judge, ScenarioSource


class Ruling(Enum):
    """What came of holding one scenario to one rule."""

    HELD = auto()
    FAILED = auto()
    ERROR = auto()
    DECLINED = auto()
    """The adapter would not run the case's call."""
    HIDDEN = auto()
    """A rule that has to hold first does not."""
    NOT_JUDGED = auto()


_WITH_A_CAUSE = (Ruling.FAILED, Ruling.ERROR, Ruling.DECLINED)


@dataclass(frozen=True)
class Verdict:
    """A ruling, with the failure or the reason behind it."""

    ruling: Ruling
    problem: Exception | None = None


@dataclass(frozen=True)
class Cause:
    """A rule, and a smallest case that breaks it."""

    rule: str
    case: Case
    verdict: Verdict = field(compare=False)

    @property
    def id(self) -> str:
        return f"explore/{self.rule}.{label(self.case)}"


@dataclass
class Findings:
    """What came of examining one case."""

    causes: list[Cause] = field(default_factory=list)
    held: dict[Case, list[str]] = field(default_factory=dict)
    """The rules that held of each case that was run."""
    unconfirmed: list[Cause] = field(default_factory=list)
    """The failures that fresh processes did not show."""


Verdicts = dict[tuple[str, Case], Verdict]


class _Unconfirmed(Exception):
    """Fresh processes do not show a failure, so no verdict from the shared one can be trusted."""


class Examination:
    """Judges one case and its parts. `verdicts` is shared, since each depends on its rule and case alone."""

    def __init__(
        self, source: ScenarioSource, settled: Capabilities, verdicts: Verdicts, known: Iterable[Cause]
    ) -> None:
        # A judge of its own, so that the evidence goes when the case is done. The conventions are settled already.
        unobserved: Any = SimpleNamespace(
            capabilities=settled.model_copy(update={"works_out_conventions": False}), run=source.run
        )
        self._judge = Judge(unobserved)
        self._judge.capabilities = settled
        self._source = source
        self._verdicts = verdicts
        self._known = list(known)
        self._findings = Findings()

    def examine(self, case: Case, rules: Iterable[str]) -> Findings:
        """Find the causes of the case's failures. Where scenarios share a process, fresh ones confirm each."""
        rules = list(rules)
        try:
            return self._examine(case, rules)
        except _Unconfirmed:
            fresh, verdicts = self._in_fresh_processes()
            findings = fresh.examine(case, rules)
            self._verdicts.update(verdicts)
            findings.causes[:0] = self._findings.causes
            findings.unconfirmed = self._findings.unconfirmed
            return findings

    def _in_fresh_processes(self) -> tuple["Examination", Verdicts]:
        """Return an examination that runs each scenario in a fresh process, and the verdicts that it fills in."""
        assert isinstance(self._source, IsolatingSource)
        verdicts: Verdicts = {}
        return Examination(FreshRuns(self._source), self._judge.capabilities, verdicts, self._known), verdicts

    def _confirm(self, rule: str, case: Case) -> None:
        """Replace a failure by what fresh processes show, and raise if that is not the rule's failure."""
        first = self._verdict(rule, case)
        if first.ruling is not Ruling.FAILED or not isinstance(self._source, IsolatingSource):
            return
        fresh, verdicts = self._in_fresh_processes()
        fresh.replay(rule, case)
        self._verdicts.update(verdicts)
        if verdicts[rule, case].ruling is Ruling.HELD:
            self._findings.unconfirmed.append(Cause(rule, case, first))
        if verdicts[rule, case].ruling is not Ruling.FAILED:
            self._source.restart()
            raise _Unconfirmed

    def _examine(self, case: Case, rules: Iterable[str]) -> Findings:
        """Judge the case by each rule, and find the cause of each failure.

        After each failure, the rules that it touches are tried again without it, so that it hides no other.
        """
        chance = random.Random(label(case))
        pending = list(rules)
        while pending:
            rulings = {rule: self._verdict(rule, case).ruling for rule in pending}
            self._findings.held[case] = [rule for rule, ruling in rulings.items() if ruling is Ruling.HELD]
            pending = [rule for rule, ruling in rulings.items() if ruling in (*_WITH_A_CAUSE, Ruling.HIDDEN)]
            causes = {rule: self._cause(self._culprit(rule, case), case) for rule in pending}
            # A cause that needs no feature cannot be left out.
            pending = [rule for rule in pending if causes[rule].case]
            rest = case
            for cause in (causes[rule] for rule in pending):
                if cause.case <= rest:
                    rest = without(rest, [chance.choice(label(cause.case).split("+"))])
            case = rest
        return self._findings

    def replay(self, rule: str, case: Case) -> Verdict:
        """Return the rule's verdict, or that of the rule which hides it."""
        return self._verdict(self._culprit(rule, case), case)

    def _verdict(self, rule: str, case: Case) -> Verdict:
        """Return the rule's verdict on the case, and judge it if that has not been done."""
        if (rule, case) not in self._verdicts:
            self._verdicts[rule, case] = self._judged(rule, case)
        return self._verdicts[rule, case]

    def _judged(self, name: str, case: Case) -> Verdict:
        """Judge the case by one rule, unless one of those that have to hold first does not."""
        rule = RULES[name]
        if not rule.applies(case):
            return Verdict(Ruling.NOT_JUDGED)
        for first in filter(lambda earlier: RULES[earlier].applies(case), rule.after.split()):
            verdict = self._verdict(first, case)
            if verdict.ruling in (*_WITH_A_CAUSE, Ruling.HIDDEN):
                return Verdict(Ruling.HIDDEN)
            if verdict.ruling is Ruling.NOT_JUDGED and first == rule.after.split()[0]:
                return verdict
        try:
            rule.judge(case, self._judge)
        except Unsupported as lack:
            return Verdict(Ruling.NOT_JUDGED if rule.after else Ruling.DECLINED, Unsupported(str(lack)))
        except Failure as failure:
            failure.__context__ = None
            return Verdict(Ruling.FAILED, failure.with_traceback(None))  # Its frames hold the evidence.
        except AdapterError as error:
            return Verdict(Ruling.ERROR, AdapterError(str(error)))
        return Verdict(Ruling.HELD)

    def _culprit(self, rule: str, case: Case) -> str:
        """Return the rule that really fails: this one, or the earlier one that hides it."""
        if self._verdict(rule, case).ruling is not Ruling.HIDDEN:
            return rule
        wrong = (*_WITH_A_CAUSE, Ruling.HIDDEN)
        hiding = next(earlier for earlier in RULES[rule].after.split() if self._verdict(earlier, case).ruling in wrong)
        return self._culprit(hiding, case)

    def _cause(self, rule: str, case: Case) -> Cause:
        """Return a known cause that explains the failure, or else shrink the case to a new one."""
        ruling = self._verdict(rule, case).ruling
        for cause in self._known:
            if cause.rule == rule and cause.case <= case and cause.verdict.ruling is ruling:
                return cause
        smallest = shrunk(case, lambda part: self._verdict(rule, part).ruling is ruling)
        self._confirm(rule, smallest)
        cause = Cause(rule, smallest, self._verdict(rule, smallest))
        self._known.append(cause)
        self._findings.causes.append(cause)
        return cause


def shrunk(case: Case, still_fails: Callable[[Case], bool]) -> Case:
    """Return a part of the case that fails, and from which no one feature can go. Longer runs are tried first."""
    size = max(1, len(case) // 3)
    while True:
        before = case
        names = in_order(case)[::-1]
        for start in range(0, len(names), size):
            rest = without(case, names[start : start + size])
            if rest != case and still_fails(rest):
                case = rest
        if size == 1 and case == before:
            return case
        size = max(1, size // 2)

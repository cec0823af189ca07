"""Gives checks their evidence, and turns what they conclude into results.

A check is a function of a `Judge`. It asks for a scenario with `judge.run`, reads the `Ledger` that comes back, and
states what must hold with `expect`. The judge runs each scenario once, however many checks ask for it.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Protocol, runtime_checkable

from conformance.contract import AdapterError, Capabilities, Feature, TrainerDied, Unsupported
from conformance.judging import conventions
from conformance.judging.numbers import with_short_numbers
from conformance.ledger import Ledger
from conformance.results import UNCONFIRMED, Detail, Result, Status, Traces
from conformance.rules import Violation, difference
from conformance.scenario import STAGES, Scenario
from conformance.trace import Event, Kind
from spec import Level

_ABOUT_LENGTH = re.compile(r"\b(len|__len__|length|sized|unsized)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Check:
    """One thing that a trainer owes, and the function that finds out whether it keeps to it."""

    id: str
    level: Level
    reason: str
    """One sentence: what has to hold, and why a user cares."""
    judge: Callable[[Judge], None]
    """Returns for a pass; raises `Failure` or `Unsupported` otherwise."""


class Failure(Exception):
    """The trainer broke the check. The message gives what was expected, what was seen, and the scenario."""

    def __init__(
        self,
        expected: str,
        seen: str,
        scenario: Scenario,
        *,
        traces: Traces | None = None,
        cause: str | None = None,
        traceback: str | None = None,
    ) -> None:
        """`cause` groups failures in the summary. By default that is the check's reason."""
        expected, seen = with_short_numbers(expected, seen)
        super().__init__(f"Expected {expected}. Seen: {seen}. Scenario {scenario}")
        self.traces = traces
        self.cause = cause
        self.traceback = traceback


class _Undeclared(Unsupported):
    """The adapter does not declare the features or hooks in `missing`."""

    missing: Sequence[str] = ()


class _WouldRun(BaseException):
    """Ends a check at its first request for new evidence, past anything that the check catches."""


def _refuse_to_run(scenario: Scenario) -> Ledger:
    raise _WouldRun


def expect(holds: object, expected: str, seen: object, ledger: Ledger) -> None:
    """Fail the check unless `holds` is true."""
    if not holds:
        raise Failure(expected, str(seen), ledger.scenario)


def expect_sequence(what: str, expected: Sequence[Any], observed: Sequence[Any], ledger: Ledger) -> None:
    """Fail at the first difference. An empty expectation is the check's own mistake, since it could not fail."""
    if not expected:
        raise ValueError(f"The check expects no {what} in {ledger.scenario.name}.")
    expect_none(difference(what, expected, observed), ledger)


def expect_none(violations: Iterable[Violation], ledger: Ledger) -> None:
    """Fail the check with the first violation, if there is one."""
    for violation in violations:
        raise Failure(violation.expected, violation.seen, ledger.scenario, traces=violation.traces)


def steps_of(ledger: Ledger, stage: str | None = None) -> list[Event]:
    """Return the steps that ran. Fail if there are none, since nothing passes for lack of evidence."""
    steps = ledger.select(Kind.STEP, stage)
    expect(steps, "steps", "none", ledger)
    return steps


class ScenarioSource(Protocol):
    """Whatever runs scenarios on one trainer, in this process or in another."""

    capabilities: Capabilities

    def run(self, scenario: Scenario) -> Ledger: ...


@runtime_checkable
class IsolatingSource(ScenarioSource, Protocol):
    """A source whose scenarios share a process that is not the judge's."""

    def run_fresh(self, scenario: Scenario) -> Ledger:
        """Run the scenario in a process that has run no other."""

    def restart(self) -> None:
        """Replace the shared process."""


class FreshRuns:
    """Runs each scenario in a process of its own."""

    def __init__(self, source: IsolatingSource) -> None:
        self.capabilities = source.capabilities
        self._source = source

    def run(self, scenario: Scenario) -> Ledger:
        return self._source.run_fresh(scenario)


_Evidence = dict[tuple[str, Scenario], Ledger | AdapterError | Unsupported | TrainerDied]
"""What came of each scenario that has run: its ledger, or the reason why it has none."""


class Judge:
    """Runs each scenario once, and again to confirm a failure.

    Its `capabilities` are the adapter's, with the conventions that it saw.
    """

    def __init__(self, source: ScenarioSource) -> None:
        self.capabilities = source.capabilities
        self._source = source
        self._evidence: _Evidence = {}
        self._fresh_evidence: _Evidence = {}
        declared = source.capabilities
        self._seen = conventions.observe(self._sound_run) if declared.works_out_conventions else {}
        # What the adapter declares stands, whatever was seen.
        assumed = self._seen.keys() - declared.model_fields_set - conventions.COSTLY
        self.capabilities = declared.model_copy(update={name: self._seen[name] for name in assumed})

    def conventions(self) -> tuple[str, ...]:
        """Return the conventions that were worked out and are not the default, as an adapter would declare them."""
        declared = self._source.capabilities
        changed = [name for name in self._seen if getattr(self.capabilities, name) != getattr(declared, name)]
        return tuple(f"{name}={self._seen[name]!r}" for name in changed)

    def _sound_run(self, scenario: Scenario) -> Ledger:
        """Run a scenario that shows a convention. One that goes wrong shows none, and fails no check here."""
        if not any(isinstance(each, TrainerDied) for each in self._evidence.values()):  # A hang is waited for once.
            with suppress(Failure, AdapterError):
                return self.run(scenario)
        raise Unsupported

    def _advice(self, check: Check) -> str:
        """Return a sentence on the conventions under which a failed check would not fail, or "" if there are none."""
        others = {name: value for name, value in self._seen.items() if value != getattr(self.capabilities, name)}
        changes = [{name: value} for name, value in others.items()]
        if len(others) > 1:
            changes.append(others)
        for change in changes:
            trial = copy.copy(self)
            trial.capabilities = self.capabilities.model_copy(update=change)
            with suppress(Failure, AdapterError):
                with suppress(Unsupported):
                    check.judge(trial)
                flags = ", ".join(f"`{name}={value!r}`" for name, value in change.items())
                return f"If the trainer means to, declare {flags}, which explains this. "
        return ""

    def verdict(self, check: Check) -> tuple[Result, Detail | None]:
        """Judge the check. Where scenarios share a process, a failure stands only if fresh processes show it too."""
        first, detail = self._verdict(check)
        if first.status is not Status.FAIL or not isinstance(self._source, IsolatingSource):
            return first, detail
        for (name, scenario), evidence in self._evidence.items():
            if scenario.ranks > 1:  # Ranks are fresh processes already.
                self._fresh_evidence[name, scenario] = evidence
        fresh = copy.copy(self)
        vars(fresh).update(_source=FreshRuns(self._source), _evidence=self._fresh_evidence)
        result, detail = fresh.verdict(check)
        self._evidence |= self._fresh_evidence
        if result.status is not Status.FAIL:
            self._source.restart()  # An earlier scenario has left something in the shared process.
        if result.status is Status.PASS:
            result = result.model_copy(update={"message": UNCONFIRMED + first.message})
        return result, detail

    def _verdict(self, check: Check) -> tuple[Result, Detail | None]:
        """Judge the check once, on the evidence of this judge's source."""

        def result(status: Status, message: str = "") -> Result:
            return Result(id=check.id, level=check.level, status=status, message=message)

        try:
            check.judge(self)
        except Unsupported as lack:
            return result(Status.UNSUPPORTED, str(lack)), None
        except Failure as failure:
            message = str(failure)
            if advice := self._advice(check):
                message = message.replace(". Scenario ", f". {advice}Scenario ", 1)
            detail = Detail(cause=failure.cause or check.reason, traces=failure.traces, traceback=failure.traceback)
            return result(Status.FAIL, message), detail
        except AdapterError as error:
            return result(Status.ERROR, str(error)), Detail(cause=str(error))
        return result(Status.PASS), None

    def has(self, site: object) -> bool:
        """Return whether the adapter declares that hook, as in `module.training_step`."""
        return str(site) in self.capabilities.hooks

    def require(self, *sites: object) -> None:
        """End the check as unsupported unless the adapter declares all of these hooks."""
        if missing := [str(site) for site in sites if not self.has(site)]:
            raise self.unsupported(missing)

    def require_feature(self, feature: Feature) -> None:
        """End the check as unsupported unless the adapter declares the feature."""
        if feature not in self.capabilities.features:
            raise self.unsupported([feature])

    def require_spans(self) -> None:
        """End the check as unsupported unless the profiler says when each record began and ended."""
        if self.capabilities.profile_detail != "spans":
            raise Unsupported("The trainer's profiler gives totals, not spans.")

    def unsupported(self, missing: Sequence[str]) -> Unsupported:
        """Return the exception that ends a check for the lack of these features or hooks.

        It blames the adapter, unless that gives a reason: the suite cannot tell whether the trainer lacks them too.
        """
        reasons = {str(feature): reason for feature, reason in self.capabilities.reasons.items()}
        reason = next((reasons[name] for name in missing if name in reasons), None)
        lack = _Undeclared(reason or f"The adapter does not declare {missing[0]}.")
        lack.missing = missing
        return lack

    def wanted_feature(self, check: Check) -> Feature | None:
        """Return the feature that alone keeps the check from being judged, unless the adapter has ruled it out."""
        missing = set(self._undeclared_for(check, self.capabilities.features) or ())
        if len(missing) != 1:
            return None
        feature = missing.pop()
        if not isinstance(feature, Feature) or feature in self.capabilities.reasons:
            return None
        still_missing = self._undeclared_for(check, self.capabilities.features | {feature})
        return feature if still_missing is None else None

    def _undeclared_for(self, check: Check, features: frozenset[Feature]) -> Sequence[str] | None:
        """Return what the check would still lack with these features, or `None` if it could be judged. Nothing runs."""
        trial = copy.copy(self)
        trial.capabilities = self.capabilities.model_copy(update={"features": features})
        vars(trial).update(_source=SimpleNamespace(run=_refuse_to_run))
        try:
            with suppress(_WouldRun, Failure, AdapterError):
                check.judge(trial)
        except Unsupported as lack:
            return lack.missing if isinstance(lack, _Undeclared) else ()
        return None

    def lacks(self, scenario: Scenario) -> list[str]:
        """Return the features and hooks that the scenario needs and the adapter does not declare."""
        hooks = [moment.site for moment in scenario.moments() if not self.has(moment.site)]
        return sorted(scenario.needs() - self.capabilities.features) + hooks

    def attempt(self, scenario: Scenario) -> Ledger:
        """Return the scenario's evidence, whether or not the trainer raised."""
        if missing := self.lacks(scenario):
            raise self.unsupported(missing)
        key = (scenario.name, scenario)
        if key not in self._evidence:
            try:
                self._evidence[key] = self._source.run(scenario)
            except (AdapterError, Unsupported, TrainerDied) as error:
                self._evidence[key] = error
        evidence = self._evidence[key]
        if isinstance(evidence, TrainerDied):
            raise Failure("the trainer to finish", str(evidence), scenario, cause=f"The trainer was lost: {evidence}.")
        if isinstance(evidence, AdapterError | Unsupported):
            raise evidence
        if self.capabilities.works_out_conventions and (refusal := _refusal_of_unsized(evidence)):
            raise Unsupported(f"The trainer refuses a loader without a length: {refusal}")
        return self._under_conventions(evidence)

    def _under_conventions(self, ledger: Ledger) -> Ledger:
        """Return the ledger as checks read it: with this judge's capabilities, and without what those excuse."""
        events = ledger.events
        if self.capabilities.fit_hooks_around_evaluation and not ledger.scenario.profiled:
            calls = ledger.scenario.calls
            events = [
                event
                for event in events
                if calls[event.call].entry_point == "fit" or not event.name.endswith(conventions.FIT_HOOKS)
            ]
        peers = list(map(self._under_conventions, ledger.peers))
        return replace(ledger, capabilities=self.capabilities, events=events, peers=peers)

    def run(self, scenario: Scenario) -> Ledger:
        """Return the scenario's evidence. Fail the check if the trainer raised in a call without a planted fault."""
        ledger = self.attempt(scenario)
        for rank in ledger.ranks():
            for index, outcome in rank.outcomes.items():
                call = scenario.calls[index]
                if outcome.error and not call.fault_at:
                    raise Failure(
                        f"{call.entry_point} to finish",
                        outcome.error.rstrip("."),
                        scenario,
                        cause=f"The trainer raised {outcome.error}",
                        traceback=outcome.traceback,
                    )
        return ledger


def _refusal_of_unsized(ledger: Ledger) -> str | None:
    """Return the error with which a trainer asked for a length, before any step on a loader that has none."""
    for index, outcome in ledger.outcomes.items():
        call = ledger.scenario.calls[index]
        stages = [stage for stage in STAGES if not all(loader.sized for loader in call.loaders(stage))]
        stepped = any(ledger.select(Kind.STEP, stage, index) for stage in stages)
        if stages and not stepped and _ABOUT_LENGTH.search(outcome.error or ""):
            return outcome.error
    return None

"""Finds the runs in which a hook fires, for the families that have a check for each hook."""

from dataclasses import replace
from functools import cache
from typing import Any

from conformance.checks.grammar import reachable_sites
from conformance.judge import Failure, Judge, Unsupported
from conformance.ledger import Ledger
from conformance.scenario import Scenario
from conformance.scenarios import COVERAGE
from spec import REGISTRY, Owner, Site

USER_SITES = [site for site in REGISTRY.sites() if not site.owner.is_component]


@cache
def _reachable(scenario: Scenario) -> frozenset[str]:
    return frozenset(reachable_sites(scenario))


def _concerns(scenario: Scenario, site: Site) -> bool:
    """Each hook is judged only where it has to be, so that a crash elsewhere does not fail it."""
    if scenario.components != site.owner.is_component or scenario.deprecated_hooks != bool(site.hook.replaced_by):
        return False
    if (scenario.provider == "datamodule") != (site.owner is Owner.DATAMODULE):
        return False
    if any(call.fault_at for call in scenario.calls):
        return site.hook.event_driven
    if len(scenario.calls) > 1 and any(
        str(site) in _reachable(each) for each in COVERAGE.values() if len(each.calls) == 1
    ):
        return False
    return str(site) in _reachable(scenario)


def runs_of(judge: Judge, site: Site, **options: Any) -> list[Ledger]:
    """The coverage scenarios, changed by `options`, in which the hook fired. It fails if there are none."""
    wanted = [replace(each, **options) for each in COVERAGE.values() if _concerns(each, site)]
    possible = [each for each in wanted if not judge.lacks(each)]
    if not judge.has(site):
        for ledger in map(judge.attempt, possible[:1]):
            if ledger.entries(site):
                raise Failure(f"{site} never to run, as the adapter does not declare it", "it ran", ledger.scenario)
        judge.require(site)
    if not possible:
        raise Unsupported(f"The trainer does not have {' or '.join(judge.lacks(wanted[0]))}.")
    fired = [ledger for ledger in map(judge.run, possible) if ledger.entries(site)]
    if not fired:
        raise Failure(f"{site} to run", "it never did", possible[-1], cause=f"{site} is declared, but never runs.")
    return fired

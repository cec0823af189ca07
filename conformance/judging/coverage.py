"""Finds the runs in which a hook fires, for the families that have a check for each hook."""

from dataclasses import replace
from functools import cache
from typing import Any

from conformance.judging.judge import Failure, Judge
from conformance.judging.lifecycle import reachable_sites
from conformance.ledger import Ledger
from conformance.scenario import Scenario, stage_of
from conformance.scenario.matrix import COVERAGE, SIZED, evaluate, fit, scenario
from spec import REGISTRY, Calling, Hook, Owner, Site
from spec.registry import STANDARD_KEYS

USER_SITES = [site for site in REGISTRY.sites() if not site.owner.is_component]


@cache
def _reachable(run: Scenario) -> frozenset[str]:
    return frozenset(reachable_sites(run))


def _concerns(run: Scenario, site: Site) -> bool:
    """Each hook is judged only where it has to be, so that a crash elsewhere does not fail it."""
    if run.components != site.owner.is_component or run.deprecated_hooks != bool(site.hook.replaced_by):
        return False
    if (run.provider == "datamodule") != (site.owner is Owner.DATAMODULE):
        return False
    if any(call.fault_at for call in run.calls):
        return site.hook.event_driven
    if len(run.calls) > 1 and any(str(site) in _reachable(each) for each in COVERAGE.values() if len(each.calls) == 1):
        return False
    return str(site) in _reachable(run)


def custom_scenario(hook: Hook, *, with_datamodule: bool) -> Scenario:
    stage = stage_of(hook)
    call = fit(SIZED) if stage == "train" else evaluate(stage, SIZED)
    return scenario("custom_hook", call, custom_hook=hook, provider="datamodule" if with_datamodule else "argument")


def _scenarios(site: Site) -> list[Scenario]:
    if site.hook.key not in STANDARD_KEYS:
        return [custom_scenario(site.hook, with_datamodule=site.owner is Owner.DATAMODULE)]
    return [each for each in COVERAGE.values() if _concerns(each, site)]


def runs_of(judge: Judge, site: Site, **options: Any) -> list[Ledger]:
    """The coverage scenarios, changed by `options`, in which the hook fired. It fails if there are none."""
    wanted = [replace(each, **options) for each in _scenarios(site)]
    possible = [each for each in wanted if not judge.lacks(each)]
    if not judge.has(site):
        for ledger in map(judge.attempt, possible[:1]):
            if ledger.entries(site):
                raise Failure(f"{site} never to run, as the adapter does not declare it", "it ran", ledger.scenario)
        raise judge.unsupported([str(site), *judge.lacks(wanted[0])])
    if not possible:
        raise judge.unsupported(judge.lacks(wanted[0]))
    fired = [ledger for ledger in map(judge.run, possible) if ledger.entries(site)]
    if not fired:
        raise Failure(f"{site} to run", "it never did", possible[-1], cause=f"{site} is declared, but never runs.")
    return fired


def called_owners(hook: Hook) -> list[Site]:
    """The sites that one call of a hook reaches, if every owner has it."""
    sites = [Site(owner, hook) for owner in hook.owners]
    return sites[:1] if hook.calling is Calling.PROVIDER else sites

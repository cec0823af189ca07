"""The checks of a hook that was added to the registry."""

from collections.abc import Iterator
from functools import partial

from conformance.adapter import Feature
from conformance.checks import errors, logging, profiling
from conformance.judging.coverage import custom_scenario, runs_of
from conformance.judging.judge import Check, Judge, expect, expect_sequence
from conformance.ledger import Kind
from conformance.probes.custom import custom_arguments
from spec import Calling, Hook, Owner, Site


def checks(hook: Hook) -> Iterator[Check]:
    for site in (Site(owner, hook) for owner in hook.owners):
        if hook.profiled:
            yield profiling.check_of(site)
        yield logging.check_of(site)
        yield errors.check_of(site)
        if hook.parameters:
            reason = "A custom hook gets the arguments that it was called with, or it acts on the wrong thing."
            yield Check(f"arguments/{site}", hook.level, reason, partial(_arguments, site))
    reason = "Each call of a custom hook reaches the owners that its record names, once each and in order."
    yield Check(f"order/custom.{hook.name}", hook.level, reason, partial(_order, hook))
    reason = "A custom hook's caller gets the result of the module or provider, or that work is dropped."
    if hook.calling is Calling.PROVIDER or Owner.MODULE in hook.owners:
        yield Check(f"effects/custom.{hook.name}", hook.level, reason, partial(_result, hook))


def _arguments(site: Site, judge: Judge) -> None:
    judge.require_feature(Feature.CUSTOM_HOOKS)  # Otherwise only the trainer knows what it passes.
    (ledger,) = runs_of(judge, site)
    seen = [entry["arguments"] for entry in ledger.entries(site)]
    expect_sequence(f"{site} to get", [custom_arguments(site.hook)] * len(seen), seen, ledger)


def _called(hook: Hook) -> list[Site]:
    sites = [Site(owner, hook) for owner in hook.owners]
    return sites[:1] if hook.calling is Calling.PROVIDER else sites


def _order(hook: Hook, judge: Judge) -> None:
    sites = list(filter(judge.has, _called(hook))) or _called(hook)
    judge.require(*sites)
    ledger = judge.run(custom_scenario(hook, with_datamodule=any(site.owner is Owner.DATAMODULE for site in sites)))
    seen = [entry.name for entry in ledger.select(Kind.ENTER) if entry.name.endswith(f".{hook.name}")]
    expect(seen, f"{hook.name} to run", "it never did", ledger)
    calls = len(ledger.select(Kind.CUSTOM_CALL)) or max(1, seen.count(str(sites[0])))
    expect_sequence("the calls", list(map(str, sites)) * calls, seen, ledger)


def _result(hook: Hook, judge: Judge) -> None:
    judge.require_feature(Feature.CUSTOM_HOOKS)
    giver = _called(hook)[0] if hook.calling is Calling.PROVIDER else Site(Owner.MODULE, hook)
    ledger = judge.run(custom_scenario(hook, with_datamodule=Site(Owner.DATAMODULE, hook) in _called(hook)))
    seen = [call["returned"] for call in ledger.select(Kind.CUSTOM_CALL)]
    expect(seen, "steps", "none", ledger)
    expect_sequence("the caller to get", [f"the result of {giver}"] * len(seen), seen, ledger)

"""Hooks run in the lifecycle's order, in pairs, and as often as the flags say."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from conformance.checks.fetch import expect_steps
from conformance.judging.coverage import USER_SITES, called_owners, custom_scenario
from conformance.judging.flushes import with_flushes_in_their_batch
from conformance.judging.judge import Check, Judge, expect, expect_none, expect_sequence, steps_of
from conformance.judging.lifecycle import facts_of, reachable_sites
from conformance.judging.plan import plan
from conformance.ledger import Ledger
from conformance.rules.lifecycle import LifecycleOrder
from conformance.scenario import SPEC_STAGE, STAGES, TRANSFER_HOOKS, Call, Moment, Scenario
from conformance.scenario.matrix import COVERAGE, ENTRY_POINTS, MATRIX, SIZED, UNSIZED, VAL, evaluate, fit, scenario
from conformance.trace import Kind
from spec import REGISTRY, Calling, Hook, Level, Owner, Site

COUNTS = "Each hook, backward pass and optimizer step happens as often as the flags call for."
_COMPLETE = {name: case for name, case in COVERAGE.items() if not any(case.moments())}
_WHOLE = {**_COMPLETE, **{name: MATRIX[name] for name in ("accumulation", "manual", "skipped_step", "test_several")}}
# The call, the hook that asks it to stop, and how many steps have run by then.
_STOPS = {
    "epoch_end": (fit(SIZED, val=(VAL,), max_epochs=3), Moment("callback.on_train_epoch_end", 2), 10),
    "validation_end": (fit(SIZED, val=(VAL,)), Moment("callback.on_validation_end"), 5),
    "mid_epoch_validation": (fit(SIZED, val=(VAL,), val_check_interval=2), Moment("callback.on_validation_end"), 4),
    "batch_end": (fit(UNSIZED), Moment("callback.on_train_batch_end", 4), 4),
}
_WORK = {Kind.BACKWARD: "the backward pass", Kind.UPDATE: "the update"}


def checks() -> Iterator[Check]:
    for name, case in {**MATRIX, "full_fit": COVERAGE["full_fit"], "checkpoint": COVERAGE["checkpoint"]}.items():
        reason = "Start hooks, steps and end hooks come in order and in pairs, which hooks that keep state rely on."
        yield Check(f"order/core.{name}", Level.MUST, reason, partial(expect_core_order, case))
    for name, case in MATRIX.items():
        yield Check(f"order/counts.{name}", Level.MUST, COUNTS, partial(expect_counts, case))
    for name, case in _WHOLE.items():
        reason = "Every hook has the place, the nesting and the order among owners that the lifecycle gives it."
        yield Check(f"order/lifecycle.{name}", Level.SHOULD, reason, partial(_whole_lifecycle, case))
    for name in ("sized", "accumulation", "manual"):
        reason = "A hook named for a backward pass, an update or a batch runs on the side of it that its name says."
        yield Check(f"order/work.{name}", Level.MUST, reason, partial(_around_work, MATRIX[name]))
    reason = "Returning -1 from `on_train_batch_start` ends that epoch alone, with its end hooks, or epochs are lost."
    for name, nth in (("mid_epoch", 2), ("second_epoch", 4)):
        yield Check(f"order/early_epoch_end.{name}", Level.MUST, reason, partial(_early_epoch_end, nth))
    for name, (call, moment, steps) in _STOPS.items():
        reason = (
            "A stop request is heeded before the next step, and the end hooks still run, or early stopping is late."
        )
        yield Check(f"order/stop.{name}", Level.MUST, reason, partial(_stop, replace(call, stop_at=moment), steps))
    calls = {
        "fit": fit(SIZED, val=(VAL,)),
        "sanity_check": fit(VAL, val=(VAL,), max_epochs=1, num_sanity_val_steps=1),
        **{name: evaluate(stage, VAL) for stage, name in ENTRY_POINTS.items()},
    }
    for name, call in calls.items():
        reason = "Every callback gets every hook, in the order given, since later ones build on earlier ones."
        several = scenario(f"callbacks_{name}", call, callbacks=3)
        yield Check(f"order/callbacks.{name}", Level.MUST, reason, partial(_callbacks, several))


def custom_checks(hook: Hook) -> Iterator[Check]:
    reason = "Each call of a custom hook reaches the owners that its record names, once each and in order."
    yield Check(f"order/custom.{hook.name}", hook.level, reason, partial(_custom, hook))


def _expect_order(judge: Judge, ledger: Ledger, wanted: Callable[[Site], bool], *, nested: bool) -> bool:
    """Hold the wanted hooks of each call to the lifecycle, and return whether any of them ran."""
    case = ledger.scenario
    judged = {str(site) for site in REGISTRY.sites() if wanted(site) and judge.has(site) and not site.hook.event_driven}
    for index, call in enumerate(case.calls):
        facts = facts_of(case, call, judge.capabilities)
        rule = LifecycleOrder(call.entry_point, facts, defined=case.defines, judged=judged, nested=nested)
        expect_none(rule(event for event in with_flushes_in_their_batch(ledger) if event.call == index), ledger)
    return any(entry.name in judged for entry in ledger.select(Kind.ENTER))


def _is_core(owner: Owner, site: Site) -> bool:
    """Return whether the site is one of the owner's steps, or a notification that callbacks get too."""
    hook = site.hook
    notifies = Owner.CALLBACK in hook.owners and hook.calling is Calling.BROADCAST
    return site.owner is owner and (notifies or hook.via_strategy)


def expect_core_order(case: Scenario, judge: Judge) -> None:
    """Expect each owner's steps and notifications in the lifecycle's order, apart from other owners'."""
    ledger = judge.run(case)
    owners = (Owner.MODULE, Owner.CALLBACK, Owner.DATAMODULE)
    has_run = sum(_expect_order(judge, ledger, partial(_is_core, owner), nested=False) for owner in owners)
    expect(has_run and ledger.select(Kind.STEP), "steps", "none", ledger)


def _whole_lifecycle(case: Scenario, judge: Judge) -> None:
    """Expect all hooks of all owners in the lifecycle's order, and nested as it says."""
    ledger = judge.run(case)
    # A transfer that comes with the lookahead has no fixed place. The transfer family judges it.
    unplaced = TRANSFER_HOOKS if judge.capabilities.transfers_lookahead else []
    has_run = _expect_order(judge, ledger, lambda site: site.hook.name not in unplaced, nested=True)
    expect(has_run and ledger.select(Kind.STEP), "steps", "none", ledger)


def _planned_counts(ledger: Ledger) -> dict[str, int]:
    """Return how often each hook, backward pass and update has to happen.

    The hooks are listed by name, and not read from the lifecycle, so that a mistake there excuses none in a trainer.
    """
    planned = plan(ledger)
    case = ledger.scenario
    call = case.calls[0]
    counts: dict[str, int] = {}
    for stage in STAGES:
        name = SPEC_STAGE[stage]
        steps = len(planned.of(stage))
        runs = planned.runs[stage]
        counts |= {f"on_{name}_batch_start": steps, f"on_{name}_batch_end": steps}
        counts |= {f"on_{name}_epoch_start": runs, f"on_{name}_epoch_end": runs}
        counts |= {f"on_{name}_start": runs, f"on_{name}_end": runs}
        counts |= {f"on_{name}_model_eval": runs, f"on_{name}_model_train": runs}
    sanity = int(any(step.sanity for step in planned.steps))
    counts |= {"on_sanity_check_start": sanity, "on_sanity_check_end": sanity}
    counts |= {"prepare_data": 1, "configure_optimizers": int(bool(call.train))}
    counts |= dict.fromkeys(("on_train_start", "on_train_end", "on_fit_start", "on_fit_end"), int(bool(call.train)))
    counts["on_train_epoch_end"] -= planned.skips_epoch_end
    training = planned.of("train")
    backward = sum(step.batches[0].number != case.skipped_batch for step in training)
    updates = sum(step.updates for step in training)
    counts |= dict.fromkeys(("backward passes", "backward", "on_before_backward", "on_after_backward"), backward)
    counts |= dict.fromkeys(("weight updates", "on_before_optimizer_step"), updates)
    automatic = ("optimizer_step", "optimizer_zero_grad", "on_before_zero_grad", "configure_gradient_clipping")
    return counts | dict.fromkeys(automatic, 0 if case.manual else updates) | {"setup": 1, "teardown": 1}


def expect_counts(case: Scenario, judge: Judge) -> None:
    """Expect each hook, backward pass and update to happen as often as the plan says."""
    ledger = judge.run(case)
    planned = _planned_counts(ledger)
    steps_of(ledger)
    sites = [site for site in USER_SITES if site.hook.name in planned and judge.has(site) and case.defines(site)]
    counts = [(str(site), planned[site.hook.name], len(ledger.entries(site))) for site in sites]
    for name, kind in (("backward passes", Kind.BACKWARD), ("weight updates", Kind.UPDATE)):
        counts.append((name, planned[name], len(ledger.select(kind))))
    for name, expected, seen in counts:
        expect(expected == seen, f"{name} {expected} times", f"{seen} times", ledger)


def _around_work(case: Scenario, judge: Judge) -> None:
    """Expect the hooks of a training batch on the right sides of the real backward pass and update."""
    ledger = with_flushes_in_their_batch(judge.run(case))
    expected = []
    for step in plan(ledger).of("train"):
        expected += ["on_train_batch_start", "on_before_backward", _WORK[Kind.BACKWARD], "on_after_backward"]
        expected += ["on_before_optimizer_step", _WORK[Kind.UPDATE]] * step.updates + ["on_train_batch_end"]
    for owner in (Owner.MODULE, Owner.CALLBACK):
        named = (name if name in _WORK.values() else f"{owner}.{name}" for name in expected)
        wanted = [name for name in named if name in _WORK.values() or judge.has(name)]
        seen = [_WORK.get(event.kind, event.name) for event in ledger.events if event.kind in (Kind.ENTER, *_WORK)]
        expect_sequence("the order", wanted, [name for name in seen if name in set(wanted)], ledger)


def _early_epoch_end(nth: int, judge: Judge) -> None:
    """Expect the epoch of the `nth` batch to end before that batch, with its hooks, and the others to be whole."""
    whole = fit(SIZED, max_epochs=3)
    case = scenario("early_epoch_end", replace(whole, end_epoch_at=Moment("module.on_train_batch_start", nth)))
    ledger = judge.run(case)
    steps = plan(ledger, whole).steps
    kept = [step for index, step in enumerate(steps, start=1) if index < nth or step.epoch != steps[nth - 1].epoch]
    expect_steps("the steps", kept, ledger)
    for site in filter(judge.has, ("module.on_train_epoch_end", "callback.on_train_epoch_end")):
        ends = len(ledger.entries(site))
        expect(ends == whole.settings.max_epochs, f"{site} after each epoch", f"{ends} times", ledger)


def _stop(call: Call, steps: int, judge: Judge) -> None:
    """Expect the run to end after that many steps, or with their epoch if the trainer stops only there."""
    ledger = judge.run(scenario("stop_from_a_callback", call))
    planned = plan(ledger, replace(call, stop_at=None)).steps
    if ledger.capabilities.stops_at_epoch_end:
        steps = sum(step.epoch <= planned[steps - 1].epoch for step in planned)
    expected = [step.batches for step in planned[:steps]]
    seen = [step["batches"] for step in ledger.select(Kind.STEP)]
    if ledger.capabilities.validates_cut_short_epoch or not ledger.capabilities.validates_before_epoch_end:
        # It may or may not run the validation that was to follow.
        expected, seen = ([batches for batches in both if batches[0].stage == "train"] for both in (expected, seen))
    expect_sequence("steps on", expected, seen, ledger)
    expect_core_order(ledger.scenario, judge)


def _callbacks(case: Scenario, judge: Judge) -> None:
    """Expect each hook that the first callback gets to go on to the others, in their order."""
    sites = [str(site) for site in REGISTRY.sites(Owner.CALLBACK)]
    reached = [site for site in reachable_sites(case) if site in sites]
    judge.require(next(filter(judge.has, reached), reached[-1]))
    ledger = judge.run(case)
    seen = [(entry.name, entry["host"]) for entry in ledger.select(Kind.ENTER) if entry.name in sites]
    expected = [(name, host) for name, first in seen if first == 0 for host in range(case.callbacks)]
    expect(expected, "the first callback's hooks to run", "none did", ledger)
    expected_calls = [f"{name} on callback {host}" for name, host in expected]
    seen_calls = [f"{name} on callback {host}" for name, host in seen]
    expect_sequence("the calls", expected_calls, seen_calls, ledger)


def _custom(hook: Hook, judge: Judge) -> None:
    """Expect each call of a custom hook to reach its owners once each, in order."""
    sites = list(filter(judge.has, called_owners(hook))) or called_owners(hook)
    judge.require(*sites)
    ledger = judge.run(custom_scenario(hook, with_datamodule=any(site.owner is Owner.DATAMODULE for site in sites)))
    seen = [entry.name for entry in ledger.select(Kind.ENTER) if entry.name.endswith(f".{hook.name}")]
    expect(seen, f"{hook.name} to run", "it never did", ledger)
    # Where the trainer calls the hook by itself, the first owner's count stands for the number of calls.
    calls = len(ledger.select(Kind.CUSTOM_CALL)) or max(1, seen.count(str(sites[0])))
    expect_sequence("the calls", list(map(str, sites)) * calls, seen, ledger)

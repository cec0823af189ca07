"""Hooks get the values that their parameters promise."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.checks.effects import expect_weights_by_hand
from conformance.checks.fetch import expect_planned_batches
from conformance.contract import Feature, Unsupported
from conformance.judging.coverage import USER_SITES, runs_of
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.judging.plan import PlannedStep, plan
from conformance.ledger import Ledger
from conformance.scenario import Scenario, custom_arguments, stage_of
from conformance.scenario.matrix import MATRIX, from_matrix
from conformance.trace import Event
from spec import Hook, Level, Site

_POSITIONAL = ("batch", "outputs", "batch_idx", "dataloader_idx", "epoch")
_VARIED = from_matrix(
    "several_validation_loaders sanity_check validation_interval unsized limit_below manual validate_several",
    "test_several predict_several test_several_limit datamodule datamodule_several sanity_check_several accumulation",
    "accumulation_validation unsized_validation_interval combined_cycled workers step_limit stop_before_min_epochs",
    "validate_several_unsized test_several_unsized predict_several_unsized predict_several_limit",
)
_STEPS = {"fit": "validation", "train": "sized", "test": "test_sized", "predict": "predict_sized"}


def checks() -> Iterator[Check]:
    for site in USER_SITES:
        if site.hook.parameters:
            reason = "A hook's arguments have the values that its parameters promise, or it acts on the wrong thing."
            yield Check(f"arguments/{site}", site.hook.level, reason, partial(_hook, site))
    for name, each in _VARIED.items():
        reason = "The batch, `batch_idx` and `dataloader_idx` agree in every hook, whatever the loaders and flags."
        yield Check(f"arguments/positions.{name}", Level.MUST, reason, partial(expect_positions, each))
    for name, matrix_name in _STEPS.items():
        reason = "A step may leave out the parameters that it does not use, as much real code does."
        shortened = replace(MATRIX[matrix_name], steps="shortened")
        yield Check(f"arguments/shortened.{name}", Level.MUST, reason, partial(expect_planned_batches, shortened))
    reason = "A step that leaves out `batch_idx` is still called for each batch, and its gradients still accumulate."
    shortened = replace(MATRIX["accumulation"], steps="shortened")
    yield Check("arguments/shortened.accumulation", Level.MUST, reason, partial(expect_weights_by_hand, shortened))
    reason = "A step that also takes `**kwargs` trains as one that does not, or a signature changes the result."
    for name in ("sized", "accumulation"):
        opened = replace(MATRIX[name], steps="open")
        yield Check(f"arguments/open.{name}", Level.MUST, reason, partial(expect_weights_by_hand, opened))
    for name, matrix_name in {**_STEPS, "several": "test_several"}.items():
        reason = "A step behind a `functools.wraps` decorator gets the same arguments as a bare one."
        decorated = replace(MATRIX[matrix_name], steps="decorated")
        yield Check(f"arguments/decorated.{name}", Level.MUST, reason, partial(expect_positions, decorated))
    for each in (MATRIX["dataloader_iter"], replace(MATRIX["validation"], name="shortened", steps="shortened")):
        decorated = replace(each, decorates_steps=True)
        yield Check(f"arguments/decorated.{each.name}", Level.MUST, reason, partial(expect_planned_batches, decorated))


def custom_checks(hook: Hook) -> Iterator[Check]:
    reason = "A custom hook gets the arguments that it was called with, or it acts on the wrong thing."
    for site in (Site(owner, hook) for owner in hook.owners if hook.parameters):
        yield Check(f"arguments/{site}", hook.level, reason, partial(_custom, site))


def _from_step(parameter: str, step: PlannedStep) -> Any:
    values = {"batch_idx": step.batch_idx, "dataloader_idx": step.batches[0].loader, "epoch": step.epoch}
    return values.get(parameter, step.batches)


def _from_call(parameter: str, entry: Event, ledger: Ledger) -> Any:
    call = ledger.scenario.calls[entry.call]
    values = {
        "stage": call.entry_point,
        "metric": None,
        "state_dict": f"{entry.name.partition('.')[0]}{entry['host']}",
        "gradient_clip_val": call.settings.gradient_clip_val,
        "gradient_clip_algorithm": call.settings.gradient_clip_algorithm,
    }
    return values.get(parameter, True)  # For the others, the hook body recorded whether the object was the right one.


def _reaching(site: Site, steps: list[PlannedStep]) -> list[PlannedStep]:
    """The steps in which a hook runs: two of them run once in each accumulation window."""
    if site.hook.name == "optimizer_step":
        return [step for step in steps if step.updates]
    if site.hook.name == "optimizer_zero_grad":
        return [step for step in steps if step.opens_window]
    return steps


def _expect_positions(site: Site, ledger: Ledger) -> None:
    entries = ledger.entries(site, call=0)
    for parameter in [name for name in _POSITIONAL if entries and name in entries[0]["arguments"]]:
        seen = [entry["arguments"][parameter] for entry in entries]
        if site.hook.stage is not None:
            steps = plan(ledger).of(stage_of(site.hook))
            expected = [_from_step(parameter, step) for step in _reaching(site, steps)]
        elif parameter == "dataloader_idx":  # A transfer hook, whose batches its own family judges.
            expected = [batch.loader for entry in entries for batch in entry["arguments"]["batch"][:1]]
        else:
            continue
        expect(expected, f"no call of {site}", f"{len(entries)} calls", ledger)
        expect_sequence(f"{site} to get `{parameter}` as", expected, seen, ledger)


def _hook(site: Site, judge: Judge) -> None:
    ledgers = runs_of(judge, site)
    if not ledgers[0].entries(site)[0]["arguments"]:
        raise Unsupported(f"The trainer's {site} has none of the spec's parameters.")
    for ledger in ledgers:
        _expect_positions(site, ledger)
        for entry in ledger.entries(site):
            for parameter, seen in entry["arguments"].items():
                expected = _from_call(parameter, entry, ledger)
                if parameter in _POSITIONAL or (expected is None and parameter.startswith("gradient_clip")):
                    continue  # With clipping off, trainers spell "off" in different ways.
                wanted, got = (
                    (f"the run's own `{parameter}`", "another") if expected is True else (repr(expected), repr(seen))
                )
                expect(seen == expected, f"{site} to get {wanted} for `{parameter}`", got, ledger)


def expect_positions(scenario: Scenario, judge: Judge) -> None:
    ledger = judge.run(scenario)
    steps_of(ledger)
    for site in USER_SITES:
        _expect_positions(site, ledger)


def _custom(site: Site, judge: Judge) -> None:
    judge.require_feature(Feature.CUSTOM_HOOKS)  # Otherwise only the trainer knows what it passes.
    (ledger,) = runs_of(judge, site)
    seen = [entry["arguments"] for entry in ledger.entries(site)]
    expect_sequence(f"{site} to get", [custom_arguments(site.hook)] * len(seen), seen, ledger)

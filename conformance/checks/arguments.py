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
from conformance.judging.readings import readings
from conformance.ledger import Ledger
from conformance.scenario import Scenario, custom_arguments, stage_of
from conformance.scenario.idioms import Idioms
from conformance.scenario.matrix import MATRIX, SIZED, VAL, evaluate, fit, from_matrix, scenario
from conformance.trace import Event
from spec import Hook, Level, Site

# The parameters whose values depend on where in the run the hook is called.
_POSITIONAL = ("batch", "outputs", "batch_idx", "dataloader_idx", "epoch")
_VARIED = from_matrix(
    "several_validation_loaders sanity_check validation_interval unsized limit_below manual validate_several",
    "test_several predict_several test_several_limit datamodule datamodule_several sanity_check_several accumulation",
    "accumulation_validation unsized_validation_interval combined_cycled workers step_limit stop_before_min_epochs",
    "validate_several_unsized test_several_unsized predict_several_unsized predict_several_limit",
)
_STEPS = {"fit": "validation", "train": "sized", "test": "test_sized", "predict": "predict_sized"}
# What the training step returns, and whether it optimizes by itself.
_RETURNED: dict[str, tuple[Any, bool]] = {
    "tensor": ("tensor", False),
    "dict": ("dict", False),
    "manual.tensor": ("tensor", True),
    "manual.dict": ("dict", True),
    "manual.nothing": ("nothing", True),
}
_FROM_ITERATOR = {
    "predict": evaluate("predict", SIZED),
    "test_several": evaluate("test", VAL, SIZED),
    "predict_several": evaluate("predict", VAL, SIZED),
}


def checks() -> Iterator[Check]:
    for site in USER_SITES:
        if site.hook.parameters:
            reason = "A hook's arguments have the values that its parameters promise, or it acts on the wrong thing."
            yield Check(f"arguments/{site}", site.hook.level, reason, partial(_hook_arguments, site))
    for name, case in _VARIED.items():
        reason = "The batch, `batch_idx` and `dataloader_idx` agree in every hook, whatever the loaders and flags."
        yield Check(f"arguments/positions.{name}", Level.MUST, reason, partial(expect_positions, case))
    reason = "A step may leave out the parameters that it does not use, as much real code does."
    for name, matrix_name in _STEPS.items():
        shortened = replace(MATRIX[matrix_name], steps="shortened")
        yield Check(f"arguments/shortened.{name}", Level.MUST, reason, partial(expect_planned_batches, shortened))
    reason = "A step that leaves out `batch_idx` is still called for each batch, and its gradients still accumulate."
    shortened = replace(MATRIX["accumulation"], steps="shortened")
    yield Check("arguments/shortened.accumulation", Level.MUST, reason, partial(expect_weights_by_hand, shortened))
    reason = "A step that also takes `**kwargs` trains as one that does not, or a signature changes the result."
    for name in ("sized", "accumulation"):
        opened = replace(MATRIX[name], steps="open")
        yield Check(f"arguments/open.{name}", Level.MUST, reason, partial(expect_weights_by_hand, opened))
    reason = "A step behind a `functools.wraps` decorator gets the same arguments as a bare one."
    for name, matrix_name in {**_STEPS, "several": "test_several"}.items():
        decorated = replace(MATRIX[matrix_name], steps="decorated")
        yield Check(f"arguments/decorated.{name}", Level.MUST, reason, partial(expect_positions, decorated))
    for case in (MATRIX["dataloader_iter"], replace(MATRIX["validation"], name="shortened", steps="shortened")):
        decorated = replace(case, decorates_steps=True)
        yield Check(f"arguments/decorated.{case.name}", Level.MUST, reason, partial(expect_planned_batches, decorated))
    reason = (
        "The hook after a training step gets what that returned, without its graph, or it is blind or leaks memory."
    )
    for name, (returned, manual) in _RETURNED.items():
        case = replace(MATRIX["sized"], manual=manual, idioms=Idioms(step_returns=returned))
        yield Check(f"arguments/outputs.{name}", Level.MUST, reason, partial(_outputs, case))
    reason = "The hook after a step that takes `dataloader_iter` gets the batch that it took, or acts on another one."
    for name, call in _FROM_ITERATOR.items():
        case = scenario(name, call, steps="dataloader_iter")
        yield Check(f"arguments/dataloader_iter.{name}", Level.SHOULD, reason, partial(_after_own_fetch, case))
    reason = "A step that takes several batches gets each one once in an epoch, or data is repeated or left out."
    yield Check("arguments/dataloader_iter.two_batches", Level.MUST, reason, _two_batches)


def custom_checks(hook: Hook) -> Iterator[Check]:
    reason = "A custom hook gets the arguments that it was called with, or it acts on the wrong thing."
    for site in (Site(owner, hook) for owner in hook.owners if hook.parameters):
        yield Check(f"arguments/{site}", hook.level, reason, partial(_custom, site))


def _from_step(parameter: str, step: PlannedStep) -> object:
    """Return what a parameter has to hold in a planned step. `batch` and `outputs` both name its batches."""
    values = {"batch_idx": step.batch_idx, "dataloader_idx": step.batches[0].loader, "epoch": step.epoch}
    return values.get(parameter, step.batches)


def _from_call(parameter: str, entry: Event, ledger: Ledger) -> object:
    """Return what a parameter has to hold wherever in the call its hook runs."""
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
    """Return the steps in which a hook runs. Two hooks run only once in each accumulation window."""
    if site.hook.name == "optimizer_step":
        return [step for step in steps if step.updates]
    if site.hook.name == "optimizer_zero_grad":
        return [step for step in steps if step.opens_window]
    return steps


def _expect_hook_positions(site: Site, ledger: Ledger) -> int:
    """Expect each call of one hook to get the batch, the indices and the epoch of its planned step.

    Return how many of its parameters were judged.
    """
    entries = ledger.entries(site, call=0)
    judged = 0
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
        judged += 1
    return judged


def _hook_arguments(site: Site, judge: Judge) -> None:
    """Expect every argument of a hook to be right, in each run that reaches the hook."""
    ledgers = runs_of(judge, site)
    if not ledgers[0].entries(site)[0]["arguments"]:
        raise Unsupported(f"The trainer's {site} has none of the spec's parameters.")
    judged = 0
    for ledger in ledgers:
        judged += _expect_hook_positions(site, ledger)
        for entry in ledger.entries(site):
            for parameter, seen in entry["arguments"].items():
                expected = _from_call(parameter, entry, ledger)
                if parameter in _POSITIONAL or (expected is None and parameter.startswith("gradient_clip")):
                    continue  # With clipping off, trainers spell "off" in different ways.
                if expected is True:
                    wanted = f"the run's own `{parameter}`"
                    got = "another"
                else:
                    wanted = repr(expected)
                    got = repr(seen)
                expect(seen == expected, f"{site} to get {wanted} for `{parameter}`", got, ledger)
                judged += 1
    if not judged:
        raise Unsupported(f"The trainer's {site} has no parameter that this check judges.")


def expect_positions(case: Scenario, judge: Judge) -> None:
    """Expect every hook of the scenario to get the batch, the indices and the epoch of its planned step."""
    ledger = judge.run(case)
    steps_of(ledger)
    if not sum(_expect_hook_positions(site, ledger) for site in USER_SITES):
        raise Unsupported("No hook gets a batch, an index or an epoch.")


def _outputs(case: Scenario, judge: Judge) -> None:
    """Expect `on_train_batch_end` to get what the step returned, as a dict and without its graph."""
    expect_weights_by_hand(case, judge)
    ledger = judge.run(case)
    assert case.idioms is not None
    others = {"note": 7.0} if case.idioms.step_returns == "dict" else {}
    expected = [{"loss": loss, **others} for loss in readings(ledger, "returned loss")]
    if case.idioms.step_returns == "nothing":
        expected = [{} for _ in expected]
    expect(expected, "training steps", "none", ledger)
    expect_sequence("`on_train_batch_end` to get", expected, readings(ledger, "outputs"), ledger)
    expect(not any(readings(ledger, "outputs have a graph")), "outputs without a graph", "one that has it", ledger)


def _after_own_fetch(case: Scenario, judge: Judge) -> None:
    """Expect the hook after a step that takes `dataloader_iter` to get the batch that the step drew."""
    error = judge.attempt(case).outcomes[0].error or ""
    if "several" in case.name and "loaders" in error:
        raise Unsupported(f"The trainer refuses such a step for several loaders: {error}")
    expect_planned_batches(case, judge)
    ledger = judge.run(case)
    stage = plan(ledger).steps[0].stage
    ends = [entry["arguments"] for entry in ledger.entries(f"callback.on_{stage}_batch_end")]
    expected = [(step.batches, step.batch_idx, step.batches[0].loader) for step in plan(ledger).steps]
    seen = [(given["batch"], given["batch_idx"], given.get("dataloader_idx", 0)) for given in ends]
    expect_sequence("the batch and its indices at its end,", expected, seen, ledger)


def _two_batches(judge: Judge) -> None:
    """Expect steps that draw two batches at a time to see each batch once in each epoch."""
    ledger = judge.run(scenario("two_batches", fit(SIZED), steps="dataloader_iter", idioms=Idioms(takes_two=True)))
    pairs = zip((step["batches"] for step in steps_of(ledger)), readings(ledger, "second batch"), strict=True)
    seen = [batch.number for first, second in pairs for batch in (*first, *second)]
    expect_sequence("the steps to take the batches", [0, 1, 2] * 2, seen, ledger)


def _custom(site: Site, judge: Judge) -> None:
    """Expect a custom hook to get the arguments that the step passed."""
    judge.require_feature(Feature.CUSTOM_HOOKS)  # Otherwise only the trainer knows what it passes.
    (ledger,) = runs_of(judge, site)
    seen = [entry["arguments"] for entry in ledger.entries(site)]
    expect_sequence(f"{site} to get", [custom_arguments(site.hook)] * len(seen), seen, ledger)

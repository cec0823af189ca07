"""`self.log` follows each hook's record, and loggers get the right numbers at the right steps.

`probes/log_calls.py` does the logging. Each step logs its place in the scenario, from 1, under several names.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from conformance.checks import reported
from conformance.contract import Unsupported
from conformance.judging.coverage import USER_SITES, runs_of
from conformance.judging.judge import Check, Judge, expect, expect_sequence
from conformance.judging.plan import PlannedStep, plan
from conformance.ledger import Ledger
from conformance.scenario import LOGGING_HOOKS, SPEC_STAGE, Loader, Scenario
from conformance.scenario.matrix import MATRIX, SIZED, VAL, again, evaluate, fit, scenario
from conformance.trace import Event, Kind
from spec import Hook, Level, LoggingOptions, Site

_STEP_ROWS = {
    "every_step": MATRIX["sized"],
    "every_other_step": scenario("every_other_step", fit(Loader(5), log_every_n_steps=2)),
    "accumulation": MATRIX["accumulation"],
    "validation_interval": MATRIX["validation_interval"],
    **{name: MATRIX[name] for name in ("unsized", "manual", "sanity_check", "step_limit")},
    "every_other_window": scenario(
        "every_other_window", fit(Loader(5), accumulate_grad_batches=2, log_every_n_steps=2)
    ),
}
# The stage whose values are judged, and the scenario's name in the matrix.
_EPOCH_ROWS = {
    "train": ("train", "sized"),
    "train.accumulation": ("train", "accumulation"),
    "train.step_limit": ("train", "step_limit"),
    "train.validation_interval": ("train", "validation_interval"),
    "val": ("val", "validation"),
    "val.interval": ("val", "validation_interval"),
    "val.sanity_check": ("val", "sanity_check"),
    "val.several": ("val", "several_validation_loaders"),
    "validate": ("val", "validate_sized"),
    "test": ("test", "test_sized"),
    "test.several": ("test", "test_several"),
    "train.unsized": ("train", "unsized"),
    "train.manual": ("train", "manual"),
    "train.stop_request": ("train", "stop_request"),
    "validate.several": ("val", "validate_several"),
}
# The hook in which a callback has to be able to read that stage's values.
_MONITORED = {
    "train": "callback.on_train_epoch_end",
    "val.interval": "callback.on_validation_end",
    "val.several": "callback.on_validation_end",
    "test": "callback.on_test_end",
}


class _Options(NamedTuple):
    """What a call of `self.log` means, once the hook's defaults are filled in."""

    on_step: bool
    on_epoch: bool


class _Logged(NamedTuple):
    """What one step logs."""

    value: int
    batch_size: int


def _check_of(site: Site) -> Check:
    """Return the check of the options that `self.log` accepts in this hook."""
    reason = "`self.log` in a hook accepts and defaults to what its record says, or values vanish or are misnamed."
    return Check(f"logging/{site}", site.hook.level, reason, partial(_every_option, site))


def checks() -> Iterator[Check]:
    yield from map(_check_of, USER_SITES)
    yield from reported.checks()
    for name, case in _STEP_ROWS.items():
        reason = "A logger gets each step value once, at the step that it belongs to, or curves are shifted."
        yield Check(f"logging/steps.{name}", Level.MUST, reason, partial(_step_rows, _with_logged_values(case)))
    for name, stage, case in _epoch_cases(*_EPOCH_ROWS):
        reason = "An epoch value reduces that epoch's steps alone, weighted by batch size, or the metric is wrong."
        yield Check(f"logging/epochs.{name}", Level.MUST, reason, partial(_epoch_rows, stage, case))
    for name, stage, case in _epoch_cases("train", "val", "val.several", "test"):
        reason = "A maximum or a minimum is taken over that epoch's values alone, or the metric is wrong."
        yield Check(f"logging/extremes.{name}", Level.MUST, reason, partial(_extremes, stage, case))
        reason = "A value logged for both step and epoch arrives under both names, or one of its curves is wrong."
        yield Check(f"logging/forked.{name}", Level.MUST, reason, partial(_forked, stage, case))
    for name, stage, case in _epoch_cases("val", "val.several", "val.sanity_check", "test", "test.several"):
        reason = (
            "Each evaluation step's value reaches the logger once, at a step of its own, or points overwrite others."
        )
        yield Check(f"logging/evaluation_steps.{name}", Level.MUST, reason, partial(_evaluation_rows, stage, case))
    for name, stage, case in _epoch_cases("train", "train.accumulation", "val", "val.interval"):
        reason = "An epoch value is logged at the step of the latest training value, or its curve is shifted."
        yield Check(f"logging/epoch_steps.{name}", Level.SHOULD, reason, partial(_epoch_steps, stage, case))
    for stage, name in (("train", "validation"), ("val", "validation"), ("test", "test_sized")):
        reason = "What a batch or epoch hook logs is reduced over one epoch and then reset, or old values pile up."
        case = replace(MATRIX[name], logs="values in hooks", logger=True)
        yield Check(f"logging/hook_values.{stage}", Level.MUST, reason, partial(_hook_values, stage, case))
    for name, stage, case in _epoch_cases("validate.several", "test", "test.several"):
        reason = "`validate` and `test` return each loader's own metrics, or scores are put down to the wrong data."
        yield Check(f"logging/returned.{name}", Level.MUST, reason, partial(_returned, stage, case))
    for name, stage, case in _epoch_cases("train", "train.validation_interval", "val.several", "test"):
        case = replace(case, logs="no batch size")
        reason = "Without `batch_size=`, each value is weighted by its own batch's size, or uneven batches skew a mean."
        yield Check(f"logging/batch_size.{name}", Level.MUST, reason, partial(_means, stage, case))
    case = replace(
        _with_logged_values(MATRIX["test_sized"]), logs="no batch size", transfer="default", container="dataclass"
    )
    yield Check("logging/batch_size.dataclass", Level.MUST, reason, partial(_means, "test", case))
    for name, stage, case in _epoch_cases(*_MONITORED):
        reason = "Callbacks can read an epoch's values as it ends, or early stopping and checkpoints go by stale ones."
        yield Check(f"logging/monitored.{name}", Level.MUST, reason, partial(_monitored, _MONITORED[name], stage, case))
    reason = "A value logged with `logger=False` stays away from loggers, since it may be private or costly to send."
    yield Check("logging/withheld", Level.MUST, reason, _withheld)
    reason = "Logging under names of one's own goes on working when the number of loaders changes."
    yield Check("logging/loader_count_changes", Level.MUST, reason, _loader_count_changes)


def custom_checks(hook: Hook) -> Iterator[Check]:
    return (_check_of(Site(owner, hook)) for owner in hook.owners)


def _with_logged_values(case: Scenario) -> Scenario:
    """Return the scenario with steps that log, and a logger."""
    return replace(case, logs="values", logger=True)


def _epoch_cases(*names: str) -> list[tuple[str, str, Scenario]]:
    """Return the name, the stage and the scenario of these entries of `_EPOCH_ROWS`."""
    cases = []
    for name in names:
        stage, matrix_name = _EPOCH_ROWS[name]
        cases.append((name, stage, _with_logged_values(MATRIX[matrix_name])))
    return cases


def _resolved(rule: LoggingOptions | None, attempt: Event) -> _Options | None:
    """Return the options of an attempt to log, or `None` if the hook's record refuses them."""
    if rule is None:
        return None
    on_step = rule.default_on_step if attempt["on_step"] is None else attempt["on_step"]
    on_epoch = rule.default_on_epoch if attempt["on_epoch"] is None else attempt["on_epoch"]
    if on_step in rule.allowed_on_step and on_epoch in rule.allowed_on_epoch:
        return _Options(on_step, on_epoch)
    return None


def _every_option(site: Site, judge: Judge) -> None:
    """Expect each pair of options to be accepted or refused in the hook, as its record says."""
    ledgers = runs_of(judge, site, logs="every option")
    if not any(ledger.select(Kind.LOG, str(site)) for ledger in ledgers):
        raise Unsupported(f"The suite had no chance to log in {site}.")
    for ledger in ledgers:
        published = {name for event in ledger.select(Kind.METRICS) for name in event["values"]}
        for attempt in ledger.select(Kind.LOG, str(site)):
            call = f"log(on_step={attempt['on_step']}, on_epoch={attempt['on_epoch']}) in {site}"
            resolved = _resolved(site.hook.logging, attempt)
            if resolved is None:
                expect(not attempt["accepted"], f"{call} to be refused", "it was accepted", ledger)
            elif any(resolved):  # With neither, refusing and ignoring are both sound.
                expect(attempt["accepted"], f"{call} to be accepted", "it was refused", ledger)
                _expect_published(call, attempt["metric"], resolved, published, ledger)


def _expect_published(call: str, metric: str, resolved: _Options, published: set[str], ledger: Ledger) -> None:
    """Expect the metric's names to show that the call was taken to have these options.

    A name gains `_epoch` exactly when both options are on, which shows what the other one defaulted to.
    """
    meaning = f"{call} to mean on_step={resolved.on_step}, on_epoch={resolved.on_epoch}"
    forked = f"{metric}_epoch" in published
    expect(forked == all(resolved), meaning, f"{'an' if forked else 'no'} `_epoch` metric", ledger)
    expect(metric in published or not resolved.on_epoch, meaning, "no value at the end of the epoch", ledger)


def _received(ledger: Ledger, name: str) -> list[tuple[int, float]]:
    """Return the step and the value of each of the logger's rows that has this name."""
    return [(row["step"], round(row["metrics"][name], 3)) for row in ledger.select(Kind.ROW) if name in row["metrics"]]


def _numbered(ledger: Ledger, stage: str) -> list[tuple[int, PlannedStep]]:
    """Return each planned step of a stage, with the value that it logs."""
    return [(value, step) for value, step in enumerate(plan(ledger).steps, start=1) if step.stage == stage]


def _step_rows(case: Scenario, judge: Judge) -> None:
    """Expect the logger to get a training step's value just when a row is due, at that global step."""
    ledger = judge.run(case)
    every = case.calls[0].settings.log_every_n_steps
    due = [
        (value, step)
        for value, step in _numbered(ledger, "train")
        if step.updates and (step.global_step + 1) % every == 0
    ]
    expected = [(step.global_step, float(value)) for value, step in due]
    expect_sequence("(step, value) at the logger", expected, _received(ledger, "train_now"), ledger)


def _passes(stage: str, ledger: Ledger) -> Iterator[tuple[str, list[list[_Logged]]]]:
    """Yield, for each loader, the suffix of its metrics and what the steps of each pass over it log."""
    loaders = ledger.scenario.calls[0].loaders(stage)
    for loader in range(len(loaders)):
        steps = [
            (value, step)
            for value, step in _numbered(ledger, stage)
            if step.batches[0].loader == loader and not step.sanity
        ]
        # An epoch may have several validations, which the global step tells apart.
        passes = groupby(steps, lambda pair: pair[1].epoch if stage == "train" else pair[1].global_step)
        suffix = f"/dataloader_idx_{loader}" if len(loaders) > 1 else ""
        yield suffix, [[_Logged(value, step.batches[0].number + 1) for value, step in group] for _, group in passes]


def _mean(logged: list[_Logged]) -> float:
    """Return the mean of a pass, weighted by batch size."""
    return round(sum(value * size for value, size in logged) / sum(size for _, size in logged), 3)


def _expect_values(name: str, expected: list[float], ledger: Ledger) -> None:
    """Expect the logger to get just these values under the name, at any steps."""
    expect_sequence(f"`{name}` at the logger", expected, [value for _, value in _received(ledger, name)], ledger)


def _means(stage: str, case: Scenario, judge: Judge) -> None:
    """Expect one weighted mean for each pass over each loader."""
    ledger = judge.run(case)
    for suffix, passes in _passes(stage, ledger):
        _expect_values(f"{stage}_mean{suffix}", list(map(_mean, passes)), ledger)


def _epoch_rows(stage: str, case: Scenario, judge: Judge) -> None:
    """Expect one weighted mean and one sum for each pass over each loader."""
    _means(stage, case, judge)
    ledger = judge.run(case)
    for suffix, passes in _passes(stage, ledger):
        _expect_values(f"{stage}_sum{suffix}", [float(sum(value for value, _ in logged)) for logged in passes], ledger)


def _extremes(stage: str, case: Scenario, judge: Judge) -> None:
    """Expect the minimum and the maximum of each pass."""
    ledger = judge.run(case)
    for suffix, passes in _passes(stage, ledger):
        # Values rise, and are negated for the maximum, so both extremes are those of the first step.
        _expect_values(f"{stage}_min{suffix}", [float(logged[0].value) for logged in passes], ledger)
        _expect_values(f"{stage}_max{suffix}", [-float(logged[0].value) for logged in passes], ledger)


def _forked(stage: str, case: Scenario, judge: Judge) -> None:
    """Expect each step's value under `_step`, and each pass's mean under `_epoch`."""
    ledger = judge.run(case)
    for suffix, passes in _passes(stage, ledger):
        _expect_values(f"{stage}_both_step{suffix}", [float(value) for logged in passes for value, _ in logged], ledger)
        _expect_values(f"{stage}_both_epoch{suffix}", list(map(_mean, passes)), ledger)


def _evaluation_rows(stage: str, case: Scenario, judge: Judge) -> None:
    """Expect each evaluation step's value once, and no two of a name at the same step."""
    ledger = judge.run(case)
    for suffix, passes in _passes(stage, ledger):
        name = f"{stage}_now{suffix}"
        _expect_values(name, [float(value) for logged in passes for value, _ in logged], ledger)
        steps = [step for step, _ in _received(ledger, name)]
        expect(None not in steps and steps == sorted(set(steps)), f"`{name}` at rising steps", steps, ledger)


def _epoch_steps(stage: str, case: Scenario, judge: Judge) -> None:
    """Expect each epoch value at the step of the latest training value before it."""
    ledger = judge.run(case)
    latest = None
    expected = []
    for row in ledger.select(Kind.ROW):
        if "train_now" in row["metrics"]:
            latest = row["step"]
        if f"{stage}_mean" in row["metrics"]:
            expected.append(latest)
    expect(expected and None not in expected, "step and epoch values at the logger", "not both", ledger)
    seen = [step for step, _ in _received(ledger, f"{stage}_mean")]
    expect_sequence(f"`{stage}_mean` at the steps", expected, seen, ledger)


def _hook_values(stage: str, case: Scenario, judge: Judge) -> None:
    """Expect what each batch or epoch hook logs to be averaged over one epoch at a time."""
    ledger = judge.run(case)
    planned = plan(ledger)
    sites = [site for site in USER_SITES if site.hook.name in LOGGING_HOOKS and site.hook.stage == SPEC_STAGE[stage]]
    for site in list(filter(judge.has, sites)) or sites:
        judge.require(site)
        takes_a_batch = any(parameter.name == "batch" for parameter in site.hook.parameters)
        calls = len(planned.of(stage)) // planned.runs[stage] if takes_a_batch else 1
        # A hook logs how often it has run, so an epoch's mean is the middle one of its calls.
        _expect_values(str(site), [run * calls + (calls + 1) / 2 for run in range(planned.runs[stage])], ledger)


def _returned(stage: str, case: Scenario, judge: Judge) -> None:
    """Expect the call to return one result for each loader, with that loader's mean alone."""
    ledger = judge.run(case)
    expected = [{f"{stage}_mean{suffix}": _mean(passes[0])} for suffix, passes in _passes(stage, ledger)]
    seen = [
        {name: round(value, 3) for name, value in result.items() if name.startswith(f"{stage}_mean")}
        for result in ledger.outcomes[0].results or ()
    ]
    expect_sequence("the results", expected, seen, ledger)


def _monitored(site: str, stage: str, case: Scenario, judge: Judge) -> None:
    """Expect the hook to be able to read the mean of the pass that has just ended."""
    judge.require(site)
    ledger = judge.run(case)
    for suffix, passes in _passes(stage, ledger):
        name = f"{stage}_mean{suffix}"
        seen = [round(entry["metrics"][name], 3) for entry in ledger.entries(site) if name in entry["metrics"]]
        expect_sequence(f"{site} to read `{name}` as", list(map(_mean, passes)), seen, ledger)


def _withheld(judge: Judge) -> None:
    """Expect the logger to get rows, and nothing that was logged with `logger=False`."""
    ledger = judge.run(_with_logged_values(MATRIX["validation"]))
    names = {name for row in ledger.select(Kind.ROW) for name in row["metrics"]}
    expect(any(name.startswith(("train_", "val_")) for name in names), "logged values at the logger", "none", ledger)
    leaked = sorted(name for name in names if "_private" in name)
    expect(not leaked, "no such value at the logger", ", ".join(leaked), ledger)


def _loader_count_changes(judge: Judge) -> None:
    """Expect a second evaluation, with one more loader, to publish each loader's own name."""
    calls = (evaluate("val", VAL), again(evaluate("val", VAL, SIZED)))
    ledger = judge.run(scenario("loader_count_changes", *calls, logs="one name for each loader"))
    names = sorted(ledger.select(Kind.METRICS, call=1)[0]["values"])
    expect_sequence("the metrics", ["loader_0", "loader_1"], names, ledger)

"""`self.log` follows each hook's record, and loggers get the right numbers at the right steps."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from conformance.checks.coverage import USER_SITES, runs_of
from conformance.judge import Check, Judge, expect, expect_sequence
from conformance.ledger import Event, Kind, Ledger
from conformance.plan import PlannedStep, plan
from conformance.scenario import Loader, Scenario
from conformance.scenarios import MATRIX, SIZED, VAL, again, evaluate, fit, scenario
from spec import Level, LoggingOptions, Site

_STEP_ROWS = {
    "every_step": MATRIX["sized"],
    "every_other_step": scenario("every_other_step", fit(Loader(5), log_every_n_steps=2)),
    "accumulation": MATRIX["accumulation"],
    "validation_interval": MATRIX["validation_interval"],
}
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
}


def checks() -> Iterator[Check]:
    for site in USER_SITES:
        reason = "`self.log` in a hook accepts and defaults to what its record says, or values vanish or are misnamed."
        yield Check(f"logging/{site}", site.hook.level, reason, partial(_options, site))
    for name, each in _STEP_ROWS.items():
        reason = "A logger gets each step value once, at the step that it belongs to, or curves are shifted."
        yield Check(f"logging/steps.{name}", Level.MUST, reason, partial(_step_rows, _logged(each)))
    for name, (stage, matrix_name) in _EPOCH_ROWS.items():
        reason = "An epoch value reduces that epoch's steps alone, weighted by batch size, or the metric is wrong."
        each = _logged(MATRIX[matrix_name])
        yield Check(f"logging/epochs.{name}", Level.MUST, reason, partial(_epoch_rows, stage, each))
    reason = "Logging under names of one's own goes on working when the number of loaders changes."
    yield Check("logging/loader_count_changes", Level.MUST, reason, _loader_count_changes)


def _logged(each: Scenario) -> Scenario:
    return replace(each, logs="values", logger=True)


def _resolved(rule: LoggingOptions | None, attempt: Event) -> tuple[bool, bool] | None:
    """`on_step` and `on_epoch` after defaults, or `None` if the record refuses them."""
    if rule is None:
        return None
    on_step = rule.default_on_step if attempt["on_step"] is None else attempt["on_step"]
    on_epoch = rule.default_on_epoch if attempt["on_epoch"] is None else attempt["on_epoch"]
    return (on_step, on_epoch) if on_step in rule.allowed_on_step and on_epoch in rule.allowed_on_epoch else None


def _options(site: Site, judge: Judge) -> None:
    for ledger in runs_of(judge, site, logs="every option"):
        published = {name for event in ledger.select(Kind.METRICS) for name in event["values"]}
        for attempt in ledger.select(Kind.LOG, str(site)):
            call = f"log(on_step={attempt['on_step']}, on_epoch={attempt['on_epoch']}) in {site}"
            resolved = _resolved(site.hook.logging, attempt)
            if resolved is None:
                expect(not attempt["accepted"], f"{call} to be refused", "it was accepted", ledger)
            elif any(resolved):  # With neither, refusing and ignoring are both sound.
                expect(attempt["accepted"], f"{call} to be accepted", "it was refused", ledger)
                _expect_published(call, attempt["metric"], resolved, published, ledger)


def _expect_published(call: str, metric: str, resolved: tuple[bool, bool], published: set[str], ledger: Ledger) -> None:
    """A name gains `_epoch` exactly when both options are on, which shows what the other one defaulted to."""
    meaning = f"{call} to mean on_step={resolved[0]}, on_epoch={resolved[1]}"
    forked = f"{metric}_epoch" in published
    expect(forked == all(resolved), meaning, f"{'an' if forked else 'no'} `_epoch` metric", ledger)
    expect(metric in published or not resolved[1], meaning, "no value at the end of the epoch", ledger)


def _received(ledger: Ledger, name: str) -> list[Any]:
    return [(row["step"], round(row["metrics"][name], 3)) for row in ledger.select(Kind.ROW) if name in row["metrics"]]


def _numbered(each: Scenario, stage: str) -> list[tuple[int, PlannedStep]]:
    """Each planned step of a stage, with the value that it logs."""
    return [(value, step) for value, step in enumerate(plan(each).steps, start=1) if step.stage == stage]


def _step_rows(each: Scenario, judge: Judge) -> None:
    ledger, every = judge.run(each), each.calls[0].settings.log_every_n_steps
    due = [
        (value, step)
        for value, step in _numbered(each, "train")
        if step.updates and (step.global_step + 1) % every == 0
    ]
    expected = [(step.global_step, float(value)) for value, step in due]
    expect_sequence("(step, value) at the logger", expected, _received(ledger, "train_now"), ledger)


def _epoch_rows(stage: str, each: Scenario, judge: Judge) -> None:
    ledger, loaders = judge.run(each), each.calls[0].loaders(stage)
    for loader in range(len(loaders)):
        steps = [
            (value, step)
            for value, step in _numbered(each, stage)
            if step.batches[0].loader == loader and not step.sanity
        ]
        means, sums = [], []
        for _, run in groupby(steps, lambda pair: pair[1].epoch if stage == "train" else pair[1].global_step):
            weighted = [(value, step.batches[0].number + 1) for value, step in run]
            means.append(round(sum(value * size for value, size in weighted) / sum(size for _, size in weighted), 3))
            sums.append(float(sum(value for value, _ in weighted)))
        suffix = f"/dataloader_idx_{loader}" if len(loaders) > 1 else ""
        for name, expected in ((f"{stage}_mean{suffix}", means), (f"{stage}_sum{suffix}", sums)):
            expect_sequence(
                f"`{name}` at the logger", expected, [value for _, value in _received(ledger, name)], ledger
            )


def _loader_count_changes(judge: Judge) -> None:
    calls = (evaluate("val", VAL), again(evaluate("val", VAL, SIZED)))
    ledger = judge.run(scenario("loader_count_changes", *calls, logs="one name for each loader"))
    names = sorted(ledger.select(Kind.METRICS, call=1)[0]["values"])
    expect_sequence("the metrics", ["loader_0", "loader_1"], names, ledger)

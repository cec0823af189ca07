"""Whatever is logged, and wherever, it arrives as often as its options say, and with the right value."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from conformance.contract import Feature, Unsupported
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.judging.plan import plan
from conformance.judging.readings import reading, readings
from conformance.ledger import Ledger
from conformance.scenario import Loader, Moment, Scenario
from conformance.scenario.builtins import Checkpointing
from conformance.scenario.idioms import Idioms
from conformance.scenario.matrix import MATRIX, SAVE, SIZED, VAL, evaluate, fit, scenario
from conformance.trace import Event, Kind
from spec import Level

_STAGE_WORDS = {"_validation_": "val", "_test_": "test"}
_CASES: dict[str, tuple[Any, str]] = {
    "steps": ("in steps", "sanity_check_several test_several"),
    "hooks": ("in hooks", "accumulation_validation several_validation_loaders test_several"),
    "some_batches": ("some batches", "validation"),
    "tensors": ("tensors", "validation"),
    "own_epoch": ("reserved names", "sized"),
    "objects": ("metric objects", "sanity_check validation_interval test_several"),
    "shapes": ("shapes", "validation"),
    "unsent": ("unsent", "validation test_several"),
}
ARRIVALS = "Each logged value arrives as often as its options say, rightly reduced, or curves and monitors are wrong."
LABELS = "A logger's row carries the step and the epoch that its values belong to, or curves are shifted."
RESULTS = "What a call returns and leaves for callbacks is what it last logged, or reported scores are stale."
RATES = "The logged learning rate is the one that the step used, or the curve misleads."
COUNTED = "Each evaluation loader's step values are numbered on from 0 without gaps, or its curves cannot be compared."
CLOSED = "A logger is told how the call ended, after its last row, or rows are never written and runs look unfinished."
_COUNTED = (
    scenario("several", fit(VAL, val=(VAL, SIZED), num_sanity_val_steps=1)),
    scenario("test", evaluate("test", VAL, SIZED)),
    scenario("resumed", fit(VAL, val=(VAL,), max_epochs=1), SAVE, replace(fit(VAL, val=(VAL,)), resume=True)),
)
_CLOSING = {
    "fit": fit(VAL, val=(VAL,)),
    "test": evaluate("test", VAL),
    "fault": replace(fit(SIZED), fault_at=Moment("module.training_step", 2)),
    "fault_in_test": replace(evaluate("test", SIZED), fault_at=Moment("module.test_step", 2)),
}
# Each with what it makes of 0, 1, 2 and 3.
_REDUCTIONS = {"avg": ("avg", 1.5), "capitals": ("SUM", 6), "function": (max, 3)}


def checks() -> Iterator[Check]:
    for kind, (logs, names) in _CASES.items():
        for name in names.split():
            each = replace(MATRIX[name], logs=logs, logger=True)
            yield Check(f"metrics/{kind}.{name}", Level.MUST, ARRIVALS, partial(expect_arrivals, each))
    double = replace(MATRIX["validation"], logs="tensors", logger=True, precision="64-true")
    yield Check("metrics/tensors.double", Level.MUST, ARRIVALS, partial(expect_arrivals, double))
    for name in ("sanity_check_several", "test_several"):
        each = replace(MATRIX[name], logs="in steps", logger=True)
        yield Check(f"metrics/labels.{name}", Level.MUST, LABELS, partial(expect_labels, each))
        yield Check(f"metrics/results.{name}", Level.MUST, RESULTS, partial(expect_results, each))
    unsent = replace(MATRIX["test_several"], logs="unsent", logger=True)
    yield Check("metrics/results.unsent", Level.MUST, RESULTS, partial(expect_results, unsent))
    yield Check("metrics/labels.own_step", Level.SHOULD, LABELS, _own_step)
    for each in _COUNTED:
        each = replace(each, logs="in steps", logger=True)
        yield Check(f"metrics/evaluation_steps.{each.name}", Level.SHOULD, COUNTED, partial(expect_counted_rows, each))
    for name, call in _CLOSING.items():
        each = scenario(f"closed_{name}", call, logs="in steps", logger=True)
        yield Check(f"metrics/closed.{name}", Level.MUST, CLOSED, partial(expect_closed_logger, each))
    reason = "One metric object that is logged for two loaders keeps them apart or draws a warning, or both are wrong."
    yield Check("metrics/objects.shared", Level.MUST, reason, _shared_object)
    reason = "A synced metric reduces the values of all ranks, each with its own weight, or it is inflated or skewed."
    for name, metrics in (("even", ("equal", "sum", "max")), ("uneven", ("mean",))):
        yield Check(f"metrics/synced.{name}", Level.MUST, reason, partial(_synced, metrics))
    reason = (
        "A synced step value is the mean over the ranks, and leaves the user's tensor alone, or losses are changed."
    )
    yield Check("metrics/synced.steps", Level.MUST, reason, _synced_steps)
    for name, call, options in (
        ("each_step", fit(SIZED), {}),
        ("accumulation", fit(Loader(4), accumulate_grad_batches=2), {}),
        ("manual", fit(SIZED), {"manual": True}),
    ):
        each = scenario(f"rates_{name}", call, scheduler="step", rate_monitor=True, logger=True, **options)
        yield Check(f"metrics/rates.{name}", Level.MUST, RATES, partial(expect_logged_rates, each))
    yield from _logger_checks()


def _logger_checks() -> Iterator[Check]:
    call = fit(VAL, val=(VAL,))
    idioms = Idioms(second_logger=True)
    both = scenario("loggers", call, logs="in steps", logger=True, checkpointing=Checkpointing(), idioms=idioms)
    for name, level, reason, judge in (
        ("same_rows", Level.MUST, "Each of several loggers gets every row, or one's curves have gaps.", _same_rows),
        ("epoch", Level.SHOULD, "A training row says which epoch it is from, or none can be plotted by it.", _epochs),
        ("checkpoints", Level.MUST, "A logger is told of each checkpoint, or it uploads none.", _told_of_checkpoints),
    ):
        yield Check(f"metrics/loggers.{name}", level, reason, partial(judge, both))
    reason = "With `logger=True`, what is logged reaches a file under the root folder, or it is lost."
    yield Check("metrics/loggers.default", Level.MUST, reason, _default_logger)
    reason = "A reduction means the same under each of its names, or an epoch's value is another one."
    for name, value in _REDUCTIONS.items():
        yield Check(f"metrics/reduction.{name}", Level.MUST, reason, partial(_reduction, *value))


class _Place(NamedTuple):
    step: Event
    run: int
    """Which training epoch, or which evaluation, the step is part of."""
    is_sanity: bool
    is_due: bool
    """Whether its step values go to the logger."""


def _places(ledger: Ledger) -> list[_Place]:
    call, places, trained = ledger.scenario.calls[0], [], False
    steps, updates = steps_of(ledger), [each.at for each in ledger.select(Kind.UPDATE)]
    ends = dict(zip((each.at for each in steps), [*(each.at for each in steps[1:]), math.inf], strict=True))
    for run, (stage, group) in enumerate(groupby(steps, lambda step: step.name)):
        trained |= stage == "train"
        for step in group:
            if stage == "train":
                epoch, global_step = step["counters"]
                updated = any(step.at < at < ends[step.at] for at in updates)
                places.append(
                    _Place(step, epoch, False, updated and (global_step + 1) % call.settings.log_every_n_steps == 0)
                )
            else:
                places.append(_Place(step, run, bool(call.train) and not trained, True))
    return places


def _logged(ledger: Ledger) -> Iterator[tuple[Event, _Place, str]]:
    """Each logged value, with the step that it goes with, and the suffix that tells its loader."""
    places = _places(ledger)
    for value in ledger.select(Kind.VALUE):
        is_hook = "." in value.name
        stage = (
            next((each for word, each in _STAGE_WORDS.items() if word in value.name), "train")
            if is_hook
            else value.name
        )
        own = [place for place in places if place.step.name == stage]
        if value.name.endswith("_start"):
            near = [place for place in own if place.step.at > value.at][:1]
        else:
            near = [place for place in own if place.step.at < value.at][-1:]
        for place in near:
            several = stage != "train" and len(ledger.scenario.calls[0].loaders(stage)) > 1
            has_loader = several and "_epoch_" not in value.name
            yield value, place, f"/dataloader_idx_{place.step['batches'][0].loader}" * has_loader


def _reduced(values: list[Event]) -> float:
    numbers, sizes = [each["value"] for each in values], [each["options"].get("batch_size", 1) for each in values]
    match values[0]["options"].get("reduce_fx"):
        case "sum":
            return float(sum(numbers))
        case "max":
            return float(max(numbers))
    return float(sum(number * size for number, size in zip(numbers, sizes, strict=True)) / sum(sizes))


def _expected(ledger: Ledger) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """The step values and the epoch values that have to arrive under each name."""
    by_step: dict[str, list[float]] = defaultdict(list)
    by_run: dict[str, dict[int, list[Event]]] = defaultdict(dict)
    for value, place, suffix in _logged(ledger):
        on_step, on_epoch = value["options"]["on_step"], value["options"]["on_epoch"]
        if on_step:
            arrives = place.is_due and not place.is_sanity
            by_step[value["metric"] + "_step" * on_epoch + suffix] += [value["value"]] * arrives
        if on_epoch:
            runs = by_run[value["metric"] + "_epoch" * on_step + suffix]
            if not place.is_sanity:
                runs.setdefault(place.run, []).append(value)
    return by_step, {name: list(map(_reduced, runs.values())) for name, runs in by_run.items()}


def _expect_close(what: str, expected: list[float], seen: list[float], ledger: Ledger) -> None:
    """Trainers reduce in float32."""
    near = [ours if abs(ours - theirs) < 2e-3 else theirs for ours, theirs in zip(expected, seen, strict=False)]
    rounded = [[round(each, 3) for each in values] for values in (expected, near + seen[len(near) :])]
    expect(expected or not seen, f"no {what}", rounded[1], ledger)
    if expected:
        expect_sequence(what, rounded[0], rounded[1], ledger)


def _unsent(ledger: Ledger) -> tuple[str, ...]:
    """The names that are kept from loggers. A call may leave them out of its results too."""
    return tuple({each["metric"] for each in ledger.select(Kind.VALUE) if each["options"].get("logger") is False})


def expect_arrivals(each: Scenario, judge: Judge) -> None:
    ledger = judge.run(each)
    by_step, by_epoch = _expected(ledger)
    expect(by_step or by_epoch, "the hooks that log to run", "none did", ledger)
    rows = [row["metrics"] for row in ledger.select(Kind.ROW)]
    unsent = _unsent(ledger)
    for name, expected in (by_step | by_epoch).items():
        # The trainer's own `epoch` is in the other rows, and below 100.
        seen = [row[name] for row in rows if name in row and (name != "epoch" or row[name] > 100)]
        _expect_close(f"`{name}` at the logger", [] if name.startswith(unsent) else expected, seen, ledger)


def expect_labels(each: Scenario, judge: Judge) -> None:
    ledger = judge.run(each)
    steps = steps_of(ledger)
    expect(ledger.select(Kind.ROW), "rows at the logger", "none", ledger)
    for row in ledger.select(Kind.ROW):
        before = [step for step in steps if step.at < row.at and step.name == "train"]
        if not before or not any(name.startswith(("train_", "val_")) for name in row["metrics"]):
            continue
        epoch, global_step = before[-1]["counters"]
        seen = row["metrics"].get("epoch", epoch)
        expect(seen == epoch, f"epoch {epoch} in the row of `{next(iter(row['metrics']))}`", f"{seen:g}", ledger)
        if "train_now" in row["metrics"]:
            expect(row["step"] == global_step, f"`train_now` at step {global_step}", row["step"], ledger)
    for name in {name: None for row in ledger.select(Kind.ROW) for name in row["metrics"] if "_now" in name}:
        at = [row["step"] for row in ledger.select(Kind.ROW) if name in row["metrics"]]
        expect(None not in at and at == sorted(set(at)), f"`{name}` at rising steps", at, ledger)


def expect_results(each: Scenario, judge: Judge) -> None:
    ledger = judge.run(each)
    left, returned = ledger.select(Kind.METRICS)[-1]["values"], ledger.outcomes[0].results or ()
    sources = {"left for callbacks": left}
    if not each.calls[0].train:
        sources["returned"] = {name: value for result in returned for name, value in result.items()}
    for name, expected in _expected(ledger)[1].items():
        for how, values in list(sources.items())[: 1 if name.startswith(_unsent(ledger)) else None]:
            _expect_close(f"`{name}` {how}", expected[-1:], [values[name]] if name in values else [], ledger)


def _own_step(judge: Judge) -> None:
    ledger = judge.run(replace(MATRIX["sized"], logs="own step", logger=True))
    expected = [repr(1000 * place) for place, _ in enumerate(steps_of(ledger), start=1)]
    seen = [repr(row["step"]) for row in ledger.select(Kind.ROW) if "train_now" in row["metrics"]]
    expect_sequence("rows at the whole numbers that were logged as `step`,", expected, seen, ledger)


def expect_counted_rows(each: Scenario, judge: Judge) -> None:
    ledger = judge.run(each)
    rows = ledger.select(Kind.ROW)
    names = {
        name: None for row in rows for name in row["metrics"] if name.startswith(("val_both_step", "test_both_step"))
    }
    if not names and not any(step.stage != "train" and not step.sanity for step in plan(ledger).steps):
        raise Unsupported("No evaluation is due.")
    expect(names, "step values of an evaluation at the logger", "none", ledger)
    for name in names:
        seen = [row["step"] for row in rows if name in row["metrics"]]
        expect_sequence(f"`{name}` at the steps", range(len(seen)), seen, ledger)


def expect_closed_logger(each: Scenario, judge: Judge) -> None:
    judge.require_feature(Feature.CLOSED_LOGGERS)
    ledger = judge.attempt(each)
    steps_of(ledger)
    last_row = max((row.at for row in ledger.select(Kind.ROW)), default=0)
    seen = [event.name for event in ledger.select(Kind.LOGGER_CLOSED) if event.at > last_row]
    has_failed = bool(ledger.outcomes[0].error)
    expected = f"the logger to be told of {'the failure' if has_failed else 'success'}, after its last row"
    expect(seen and (seen[-1] != "success") == has_failed, expected, seen or "nothing", ledger)


def _shared_object(judge: Judge) -> None:
    each = scenario("shared_object", evaluate("val", VAL, SIZED), logs="shared metric object", logger=True)
    if not any("val_object" in notice.name for notice in judge.run(each).select(Kind.NOTICE)):
        expect_arrivals(each, judge)


def _synced(metrics: tuple[str, ...], judge: Judge) -> None:
    call = fit(Loader(6), val=(Loader(2),), max_epochs=1)
    ledger = judge.run(scenario("synced", call, logs="synced", ranks=2))
    for name in (f"{stage}_{metric}" for stage in ("val", "train") for metric in metrics):
        values = [each for rank in ledger.ranks() for each in rank.select(Kind.VALUE) if each["metric"] == name]
        expect(values, "steps", "none", ledger)
        for number, rank in enumerate(ledger.ranks()):
            left = rank.select(Kind.METRICS)[-1]["values"]
            _expect_close(
                f"`{name}` on rank {number}", [_reduced(values)], [left[name]] if name in left else [], ledger
            )


def _synced_steps(judge: Judge) -> None:
    ledger = judge.run(scenario("synced_steps", fit(Loader(4)), logs="synced steps", logger=True, ranks=2))
    for name in ("train_float", "train_whole"):
        logged = [[each for each in rank.select(Kind.VALUE) if each["metric"] == name] for rank in ledger.ranks()]
        expect(logged[0], "steps", "none", ledger)
        expected = [(one["value"] + other["value"]) / 2 for one, other in zip(*logged, strict=False)]
        seen = [row["metrics"][name] for row in ledger.select(Kind.ROW) if name in row["metrics"]]
        _expect_close(f"`{name}` at the logger", expected, seen, ledger)
        before, after = ([each[key] for each in logged[0]] for key in ("value", "afterwards"))
        expect_sequence("the tensors that were logged to stay", before, after, ledger)


def expect_logged_rates(each: Scenario, judge: Judge) -> None:
    ledger = judge.run(each)
    due = [place.step for place in _places(ledger) if place.step.name == "train" and place.is_due]
    expected = [(step["counters"][1], f"{step['learning_rate']:.4g}") for step in due]
    rows = ledger.select(Kind.ROW)
    seen = [
        (row["step"], f"{rate:.4g}") for row in rows for name, rate in row["metrics"].items() if name.startswith("lr")
    ]
    seen = list(dict.fromkeys(seen))  # Each batch of a window may log it.
    expect(
        expected == seen[: len(expected)] and len(seen) <= len(expected) + 1,
        f"(step, rate) at the logger {expected}",
        seen,
        ledger,
    )


def _same_rows(each: Scenario, judge: Judge) -> None:
    ledger = judge.run(each)
    first = [(row["step"], row["metrics"]) for row in ledger.select(Kind.ROW)]
    expect(first, "rows at the first logger", "none", ledger)
    expect_sequence("the second logger to get", first, readings(ledger, "second logger's row"), ledger)


def _epochs(each: Scenario, judge: Judge) -> None:
    ledger = judge.run(each)
    seen = [row["metrics"].get("epoch") for row in ledger.select(Kind.ROW) if "train_now" in row["metrics"]]
    expect_sequence("rows with the epochs", [step.epoch for step in plan(ledger).of("train")], seen, ledger)


def _told_of_checkpoints(each: Scenario, judge: Judge) -> None:
    ledger = judge.run(each)
    best = ledger.select(Kind.FILES)[-1]["best"]
    told = readings(ledger, "checkpoint that the second logger is told of")
    expect(best and told and told[-1].endswith(best), f"the logger to be told of {best}", "it was not", ledger)


def _default_logger(judge: Judge) -> None:
    ledger = judge.run(scenario("default_logger", fit(VAL), logs="in steps", idioms=Idioms(trainer={"logger": True})))
    files = [name for name, size in reading(ledger, "files").items() if size and "hparams" not in name]
    expect(files, "a file of metrics", "none", ledger)


def _reduction(how: object, expected: float, judge: Judge) -> None:
    idioms = Idioms(logs=({"on_step": False, "on_epoch": True, "reduce_fx": how},))
    ledger = judge.run(scenario("reduction", fit(Loader(4)), logger=True, idioms=idioms))
    seen = [row["metrics"]["extra"] for row in ledger.select(Kind.ROW) if "extra" in row["metrics"]]
    expect_sequence("each epoch's value", [expected] * 2, seen, ledger)

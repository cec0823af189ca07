"""Whatever is logged, and wherever, it arrives as often as its options say, and with the right value.

`probes/logged_values.py` notes each call of `self.log` in the ledger, and what has to arrive follows from those.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from conformance.contract import Feature, Unsupported
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.judging.occasions import no_row_was_due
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
# What is logged, and the names in the matrix of the scenarios that log it.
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
            case = replace(MATRIX[name], logs=logs, logger=True)
            yield Check(f"metrics/{kind}.{name}", Level.MUST, ARRIVALS, partial(expect_arrivals, case))
    double = replace(MATRIX["validation"], logs="tensors", logger=True, precision="64-true")
    yield Check("metrics/tensors.double", Level.MUST, ARRIVALS, partial(expect_arrivals, double))
    for name in ("sanity_check_several", "test_several"):
        case = replace(MATRIX[name], logs="in steps", logger=True)
        yield Check(f"metrics/labels.{name}", Level.MUST, LABELS, partial(expect_labels, case))
        yield Check(f"metrics/results.{name}", Level.MUST, RESULTS, partial(expect_results, case))
    unsent = replace(MATRIX["test_several"], logs="unsent", logger=True)
    yield Check("metrics/results.unsent", Level.MUST, RESULTS, partial(expect_results, unsent))
    yield Check("metrics/labels.own_step", Level.SHOULD, LABELS, _own_step)
    for case in _COUNTED:
        case = replace(case, logs="in steps", logger=True)
        yield Check(f"metrics/evaluation_steps.{case.name}", Level.SHOULD, COUNTED, partial(expect_counted_rows, case))
    for name, call in _CLOSING.items():
        case = scenario(f"closed_{name}", call, logs="in steps", logger=True)
        yield Check(f"metrics/closed.{name}", Level.MUST, CLOSED, partial(expect_closed_logger, case))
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
        case = scenario(f"rates_{name}", call, scheduler="step", rate_monitor=True, logger=True, **options)
        yield Check(f"metrics/rates.{name}", Level.MUST, RATES, partial(expect_logged_rates, case))
    yield from _logger_checks()


def _logger_checks() -> Iterator[Check]:
    """Yield the checks of several loggers, of the default one, and of the names of reductions."""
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
    """A step, and where it stands in its call."""

    step: Event
    run: int
    """Which training epoch, or which evaluation, the step is part of."""
    is_sanity: bool
    is_due: bool
    """Whether its step values go to the logger."""


def _places(ledger: Ledger) -> list[_Place]:
    """Return the place of each step that ran."""
    call = ledger.scenario.calls[0]
    steps = steps_of(ledger)
    updates = [update.at for update in ledger.select(Kind.UPDATE)]
    # What happens before the next step begins belongs to this one.
    ends = dict(pairwise([*(step.at for step in steps), math.inf]))
    places = []
    has_trained = False
    for run, (stage, group) in enumerate(groupby(steps, lambda step: step.name)):
        has_trained |= stage == "train"
        for step in group:
            if stage == "train":
                epoch, global_step = step["counters"]
                has_updated = any(step.at < at < ends[step.at] for at in updates)
                is_due = has_updated and (global_step + 1) % call.settings.log_every_n_steps == 0
                places.append(_Place(step, epoch, is_sanity=False, is_due=is_due))
            else:
                places.append(_Place(step, run, is_sanity=bool(call.train) and not has_trained, is_due=True))
    return places


def _stage_of(value: Event) -> str:
    """Return the stage in which a value was logged. A step's is named after its stage, and a hook's after the hook."""
    if "." not in value.name:
        return value.name
    return next((stage for word, stage in _STAGE_WORDS.items() if word in value.name), "train")


def _logged(ledger: Ledger) -> Iterator[tuple[Event, _Place, str]]:
    """Yield each logged value, with the step that it goes with, and the suffix that tells its loader."""
    places = _places(ledger)
    for value in ledger.select(Kind.VALUE):
        stage = _stage_of(value)
        own = [place for place in places if place.step.name == stage]
        # A start hook goes with the step after it, and all else with the step before.
        if value.name.endswith("_start"):
            near = [place for place in own if place.step.at > value.at][:1]
        else:
            near = [place for place in own if place.step.at < value.at][-1:]
        for place in near:
            several = stage != "train" and len(ledger.scenario.calls[0].loaders(stage)) > 1
            has_loader = several and "_epoch_" not in value.name
            yield value, place, f"/dataloader_idx_{place.step['batches'][0].loader}" * has_loader


def _reduced(values: list[Event]) -> float:
    """Return the epoch value of these logged values, by the reduction that they were logged with."""
    numbers = [value["value"] for value in values]
    sizes = [value["options"].get("batch_size", 1) for value in values]
    match values[0]["options"].get("reduce_fx"):
        case "sum":
            return float(sum(numbers))
        case "max":
            return float(max(numbers))
    return float(sum(number * size for number, size in zip(numbers, sizes, strict=True)) / sum(sizes))


class _Arrivals(NamedTuple):
    """The values that have to arrive under each name, in order."""

    by_step: dict[str, list[float]]
    by_epoch: dict[str, list[float]]


def _expected(ledger: Ledger) -> _Arrivals:
    """Work out, from what was logged, what has to arrive."""
    by_step: dict[str, list[float]] = defaultdict(list)
    by_run: dict[str, dict[int, list[Event]]] = defaultdict(dict)
    for value, place, suffix in _logged(ledger):
        on_step = value["options"]["on_step"]
        on_epoch = value["options"]["on_epoch"]
        # A name gets its entry even if nothing is to arrive under it, so that a stray row is noticed.
        if on_step:
            arrives = place.is_due and not place.is_sanity
            by_step[value["metric"] + "_step" * on_epoch + suffix] += [value["value"]] * arrives
        if on_epoch:
            runs = by_run[value["metric"] + "_epoch" * on_step + suffix]
            if not place.is_sanity:
                runs.setdefault(place.run, []).append(value)
    return _Arrivals(by_step, {name: list(map(_reduced, runs.values())) for name, runs in by_run.items()})


def _expect_close(what: str, expected: list[float], seen: list[float], ledger: Ledger) -> None:
    """Expect these values, or none if there are none, to within the float32 in which trainers reduce."""
    near = [ours if abs(ours - theirs) < 2e-3 else theirs for ours, theirs in zip(expected, seen, strict=False)]
    rounded = [[round(value, 3) for value in values] for values in (expected, near + seen[len(near) :])]
    expect(expected or not seen, f"no {what}", rounded[1], ledger)
    if expected:
        expect_sequence(what, rounded[0], rounded[1], ledger)


def _unsent(ledger: Ledger) -> tuple[str, ...]:
    """Return the names that are kept from loggers. A call may leave them out of its results too."""
    return tuple({value["metric"] for value in ledger.select(Kind.VALUE) if value["options"].get("logger") is False})


def expect_arrivals(case: Scenario, judge: Judge) -> None:
    """Expect the logger to get just the step values and epoch values that follow from what was logged."""
    ledger = judge.run(case)
    by_step, by_epoch = _expected(ledger)
    expect(by_step or by_epoch, "the hooks that log to run", "none did", ledger)
    rows = [row["metrics"] for row in ledger.select(Kind.ROW)]
    unsent = _unsent(ledger)
    for name, expected in (by_step | by_epoch).items():
        # The trainer's own `epoch` is in the other rows, and below 100.
        seen = [row[name] for row in rows if name in row and (name != "epoch" or row[name] > 100)]
        _expect_close(f"`{name}` at the logger", [] if name.startswith(unsent) else expected, seen, ledger)
    if not any((by_step | by_epoch).values()):
        no_row_was_due(ledger)


def expect_labels(case: Scenario, judge: Judge) -> None:
    """Expect each row to have the latest training step's epoch, and step values to be at their own steps."""
    ledger = judge.run(case)
    steps = steps_of(ledger)
    expect(ledger.select(Kind.ROW), "rows at the logger", "none", ledger)
    has_epochs = False
    for row in ledger.select(Kind.ROW):
        before = [step for step in steps if step.at < row.at and step.name == "train"]
        if not before or not any(name.startswith(("train_", "val_")) for name in row["metrics"]):
            continue
        epoch, global_step = before[-1]["counters"]
        has_epochs |= "epoch" in row["metrics"]
        seen = row["metrics"].get("epoch", epoch)
        expect(seen == epoch, f"epoch {epoch} in the row of `{next(iter(row['metrics']))}`", f"{seen:g}", ledger)
        if "train_now" in row["metrics"]:
            expect(row["step"] == global_step, f"`train_now` at step {global_step}", row["step"], ledger)
    names = {name: None for row in ledger.select(Kind.ROW) for name in row["metrics"] if "_now" in name}
    if not (names or has_epochs):
        due = [name for name, values in _expected(ledger).by_step.items() if values and "_now" in name]
        expect(not due, f"rows with {due} at the logger", "none", ledger)
        raise Unsupported("No row has a step or an epoch that the suite can judge.")
    for name in names:
        row_steps = [row["step"] for row in ledger.select(Kind.ROW) if name in row["metrics"]]
        expect(
            None not in row_steps and row_steps == sorted(set(row_steps)),
            f"`{name}` at rising steps",
            row_steps,
            ledger,
        )


def _if_there(name: str, values: dict[str, float]) -> list[float]:
    """Return the value of that name as a list, which is empty if there is none."""
    return [values[name]] if name in values else []


def expect_results(case: Scenario, judge: Judge) -> None:
    """Expect each name's last epoch value to be left for callbacks, and to be returned by an evaluation."""
    ledger = judge.run(case)
    left = ledger.select(Kind.METRICS)[-1]["values"]
    returned = ledger.outcomes[0].results or ()
    results = {name: value for result in returned for name, value in result.items()}
    by_epoch = _expected(ledger).by_epoch
    for name, expected in by_epoch.items():
        _expect_close(f"`{name}` left for callbacks", expected[-1:], _if_there(name, left), ledger)
        if not case.calls[0].train and not name.startswith(_unsent(ledger)):
            _expect_close(f"`{name}` returned", expected[-1:], _if_there(name, results), ledger)
    if not any(by_epoch.values()):
        raise Unsupported("No epoch value was logged.")


def _own_step(judge: Judge) -> None:
    """Expect rows to be at the step that the module logged as `step`."""
    ledger = judge.run(replace(MATRIX["sized"], logs="own step", logger=True))
    # They are compared as text, since 1000.0 equals 1000 and is no whole number.
    expected = [repr(1000 * place) for place, _ in enumerate(steps_of(ledger), start=1)]
    seen = [repr(row["step"]) for row in ledger.select(Kind.ROW) if "train_now" in row["metrics"]]
    expect_sequence("rows at the whole numbers that were logged as `step`,", expected, seen, ledger)


def expect_counted_rows(case: Scenario, judge: Judge) -> None:
    """Expect each evaluation loader's step values to be at the steps 0, 1, 2 and so on."""
    ledger = judge.run(case)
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


def expect_closed_logger(case: Scenario, judge: Judge) -> None:
    """Expect the logger to be told, after its last row, whether the call succeeded."""
    judge.require_feature(Feature.CLOSED_LOGGERS)
    ledger = judge.attempt(case)
    steps_of(ledger)
    last_row = max((row.at for row in ledger.select(Kind.ROW)), default=0)
    seen = [event.name for event in ledger.select(Kind.LOGGER_CLOSED) if event.at > last_row]
    has_failed = bool(ledger.outcomes[0].error)
    expected = f"the logger to be told of {'the failure' if has_failed else 'success'}, after its last row"
    expect(seen and (seen[-1] != "success") == has_failed, expected, seen or "nothing", ledger)


def _shared_object(judge: Judge) -> None:
    """Expect a warning that names a metric object which two loaders share, or else the right values."""
    case = scenario("shared_object", evaluate("val", VAL, SIZED), logs="shared metric object", logger=True)
    if not any("val_object" in notice.name for notice in judge.run(case).select(Kind.NOTICE)):
        expect_arrivals(case, judge)


def _synced(metrics: tuple[str, ...], judge: Judge) -> None:
    """Expect every rank to be left with the reduction of all ranks' values."""
    call = fit(Loader(6), val=(Loader(2),), max_epochs=1)
    ledger = judge.run(scenario("synced", call, logs="synced", ranks=2))
    for name in (f"{stage}_{metric}" for stage in ("val", "train") for metric in metrics):
        values = [value for rank in ledger.ranks() for value in rank.select(Kind.VALUE) if value["metric"] == name]
        expect(values, "steps", "none", ledger)
        for number, rank in enumerate(ledger.ranks()):
            left = rank.select(Kind.METRICS)[-1]["values"]
            _expect_close(f"`{name}` on rank {number}", [_reduced(values)], _if_there(name, left), ledger)


def _synced_steps(judge: Judge) -> None:
    """Expect each step's row to hold the mean of both ranks, and the logged tensors to be unchanged."""
    ledger = judge.run(scenario("synced_steps", fit(Loader(4)), logs="synced steps", logger=True, ranks=2))
    for name in ("train_float", "train_whole"):
        logged = [[value for value in rank.select(Kind.VALUE) if value["metric"] == name] for rank in ledger.ranks()]
        expect(all(logged), "steps on every rank", list(map(len, logged)), ledger)
        expected = [(one["value"] + other["value"]) / 2 for one, other in zip(*logged, strict=False)]
        seen = [row["metrics"][name] for row in ledger.select(Kind.ROW) if name in row["metrics"]]
        _expect_close(f"`{name}` at the logger", expected, seen, ledger)
        before, after = ([value[key] for value in logged[0]] for key in ("value", "afterwards"))
        expect_sequence("the tensors that were logged to stay", before, after, ledger)


def expect_logged_rates(case: Scenario, judge: Judge) -> None:
    """Expect the rate monitor to log, at each step that is due, the rate that the step used."""
    ledger = judge.run(case)
    due = [place.step for place in _places(ledger) if place.step.name == "train" and place.is_due]
    expected = [(step["counters"][1], f"{step['learning_rate']:.4g}") for step in due]
    rows = ledger.select(Kind.ROW)
    seen = [
        (row["step"], f"{rate:.4g}") for row in rows for name, rate in row["metrics"].items() if name.startswith("lr")
    ]
    seen = list(dict.fromkeys(seen))  # Each batch of a window may log it.
    # One further row is allowed, after the last step that is due.
    is_right = expected == seen[: len(expected)] and len(seen) <= len(expected) + 1
    expect(is_right, f"(step, rate) at the logger {expected}", seen, ledger)
    if not expected:
        no_row_was_due(ledger)


def _same_rows(case: Scenario, judge: Judge) -> None:
    """Expect the second logger to get just the rows of the first."""
    ledger = judge.run(case)
    first = [(row["step"], row["metrics"]) for row in ledger.select(Kind.ROW)]
    expect(first, "rows at the first logger", "none", ledger)
    expect_sequence("the second logger to get", first, readings(ledger, "second logger's row"), ledger)


def _epochs(case: Scenario, judge: Judge) -> None:
    """Expect each training step's row to hold its epoch."""
    ledger = judge.run(case)
    seen = [row["metrics"].get("epoch") for row in ledger.select(Kind.ROW) if "train_now" in row["metrics"]]
    expect_sequence("rows with the epochs", [step.epoch for step in plan(ledger).of("train")], seen, ledger)


def _told_of_checkpoints(case: Scenario, judge: Judge) -> None:
    """Expect the latest checkpoint that the second logger was told of to be the best one."""
    ledger = judge.run(case)
    best = ledger.select(Kind.FILES)[-1]["best"]
    told = readings(ledger, "checkpoint that the second logger is told of")
    expect(best and told and told[-1].endswith(best), f"the logger to be told of {best}", "it was not", ledger)


def _default_logger(judge: Judge) -> None:
    """Expect the default logger to write some file, other than the hyperparameters, that is not empty."""
    ledger = judge.run(scenario("default_logger", fit(VAL), logs="in steps", idioms=Idioms(trainer={"logger": True})))
    files = [name for name, size in reading(ledger, "files").items() if size and "hparams" not in name]
    expect(files, "a file of metrics", "none", ledger)


def _reduction(how: object, expected: float, judge: Judge) -> None:
    """Expect both epochs' value to be `expected`, when `reduce_fx` is `how`."""
    idioms = Idioms(logs=({"on_step": False, "on_epoch": True, "reduce_fx": how},))
    ledger = judge.run(scenario("reduction", fit(Loader(4)), logger=True, idioms=idioms))
    seen = [row["metrics"]["extra"] for row in ledger.select(Kind.ROW) if "extra" in row["metrics"]]
    expect_sequence("each epoch's value", [expected] * 2, seen, ledger)

"""The trainer's own monitors, timer, progress bar and summary say true things about the run."""

import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from conformance.checks.console import summarizing
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.judging.readings import console, reading, readings
from conformance.judging.states import states_of
from conformance.scenario import Call, Loader, Scenario
from conformance.scenario.builtins import Always, BuiltIn, built_in
from conformance.scenario.idioms import Idioms
from conformance.scenario.matrix import ENTRY_POINTS, SAVE, again, evaluate, fit, scenario
from conformance.scenario.models import LINEAR, Backbone
from conformance.trace import Kind
from spec import Level

_BATCHES = 3
_TRAIN = Loader(_BATCHES)
_FIT = fit(_TRAIN)
_VALIDATED = fit(_TRAIN, val=(Loader(2),), num_sanity_val_steps=1)
_INSTANT = timedelta(microseconds=1)
_DAY = 86_400
_SAMPLES = 5
_ITEMS = 7


def _using(name: str, callback: BuiltIn, *calls: Call, **options: Any) -> Scenario:
    """Build a scenario with one of the trainer's own callbacks."""
    return scenario(name, *calls, built_ins=(callback,), **options)


def _rates(name: str, optimizer: Any, scheduler: Any, **options: Any) -> Scenario:
    """Build a fit with a rate monitor that has these options."""
    callback = built_in("LearningRateMonitor", **options)
    return _using(name, callback, _FIT, backbone=Backbone(optimizer), scheduler=scheduler, logger=True)


_RATES = (
    _rates("each_epoch", "sgd", "step", logging_interval="epoch"),
    _rates("as_the_scheduler", "sgd", "epoch"),
    _rates("groups", "groups", "step", logging_interval="step"),
    _rates("no_scheduler", "groups", None, logging_interval="step"),
    _rates("momentum", "sgd", "step", logging_interval="step", log_momentum=True),
    _rates("betas", "adam", None, logging_interval="step", log_momentum=True),
    _rates("weight_decay", "groups", "step", logging_interval="step", log_weight_decay=True),
)
# Each with the steps that it allows.
_DURATIONS = {
    "step": (built_in("Timer", duration=_INSTANT), 1),
    "epoch": (built_in("Timer", duration=_INSTANT, interval="epoch"), _BATCHES),
    "text": (built_in("Timer", duration="01:00:00:00"), 2 * _BATCHES),
    "dict": (built_in("Timer", duration={"days": 1}, interval="epoch"), 2 * _BATCHES),
}
_BARS = {"text": built_in("TQDMProgressBar"), "rich": built_in("RichProgressBar", leave=True)}


def checks() -> Iterator[Check]:
    reason = "The rate monitor logs what the optimizer has in each group, or a schedule is tuned by false curves."
    for case in _RATES:
        yield Check(f"monitors/rates.{case.name}", Level.MUST, reason, partial(_logged_rates, case))
    reason = "A timer stops a run at its first chance once time is up, and no sooner, or a job is cut off or overruns."
    for name, (timer, steps) in _DURATIONS.items():
        yield Check(f"monitors/timer.{name}", Level.MUST, reason, partial(_stops_in_time, timer, steps))
    reason = "A timer counts the time of each stage, that before resuming too, or a job overruns its budget."
    yield Check("monitors/timer.elapsed", Level.MUST, reason, _elapsed)
    reason = "The throughput monitor counts each batch and sample once, or the speed that it reports is false."
    calls = {"train": _VALIDATED} | {stage: evaluate(stage, _TRAIN) for stage in ENTRY_POINTS}
    for stage, call in calls.items():
        yield Check(f"monitors/throughput.{stage}", Level.MUST, reason, partial(_throughput, stage, call))
    reason = "The throughput monitor's rates follow from its own counts and times, or the speed is false."
    yield Check("monitors/throughput.rates", Level.MUST, reason, _speeds)
    reason = "The progress bar ends at each loader's length, with what was logged for it, or it misleads its reader."
    calls = {"train": _VALIDATED} | {stage: evaluate(stage, Loader(2), _TRAIN) for stage in ENTRY_POINTS}
    for kind, bar in _BARS.items():
        for stage, call in calls.items():
            case = _using(f"bar_{kind}", bar, call, console=True, logs="on the bar", file_logger=stage == "train")
            yield Check(f"monitors/bar.{kind}.{stage}", Level.SHOULD, reason, partial(_bar, case, stage))
    reason = "The summary counts trainable and frozen parameters rightly, or a frozen layer goes unnoticed."
    for kind, name in (("text", "ModelSummary"), ("rich", "RichModelSummary")):
        yield Check(f"monitors/summary.{kind}", Level.SHOULD, reason, partial(_summary, summarizing(name)))
    reason = "A callback that is made of functions runs each of them as its hook, or their work is left undone."
    yield Check("monitors/functions", Level.MUST, reason, _functions)
    reason = "A detector of spikes ends the run at a loss that is not finite, and no sooner, or it trains on in vain."
    for returned in ("tensor", "dict"):
        yield Check(f"monitors/spike.{returned}", Level.MUST, reason, partial(_spike, returned))


def _logged_rates(case: Scenario, judge: Judge) -> None:
    """Expect the rate monitor to log what the optimizer's groups held at each step that is due.

    A trainer names the values as it likes, so each row is compared as a sorted list.
    """
    ledger = judge.run(case)
    options = case.built_ins[0].options
    keys = ["lr", *["momentum", "betas"] * options.get("log_momentum", 0)]
    keys += ["weight_decay"] * options.get("log_weight_decay", 0)
    groups = ("weight", f"{LINEAR}weight") if case.backbone == Backbone("groups") else ("weight",)
    names = [f"{group}.{key}" for group in groups for key in keys]
    every = 1 if options.get("logging_interval", case.scheduler) == "step" else _BATCHES
    expected = [
        (step, sorted(round(state["optimizer"][name][0], 7) for name in names if name in state["optimizer"]))
        for step, state in enumerate(states_of(ledger))
    ]
    seen = [
        (row["step"], sorted(round(value, 7) for name, value in row["metrics"].items() if name.startswith("lr")))
        for row in ledger.select(Kind.ROW)
    ]
    expect_sequence("the steps and values", expected[::every], [row for row in seen if row[1]], ledger)


def _stops_in_time(timer: BuiltIn, steps: int, judge: Judge) -> None:
    """Expect the timer to allow that many steps. One that has time to spare has to account for its day."""
    ledger = judge.run(_using("timer", timer, _FIT))
    seen = len(steps_of(ledger, "train"))
    expect(seen == steps, f"{steps} training steps", seen, ledger)
    if steps == 2 * _BATCHES:
        timer_says = reading(ledger, "timer", 0)
        total = timer_says["train"] + timer_says["remaining"]
        expect(abs(total - _DAY) < 1e-3, f"the time spent and left to add up to {_DAY} s", f"{total:g} s", ledger)


def _elapsed(judge: Judge) -> None:
    """Expect the timer's time for each stage to include its steps, and training's from before resuming.

    Only lower bounds are judged, which hold on a machine of any speed.
    """
    first = fit(Loader(1), val=(Loader(1),), max_epochs=4)
    resumed = fit(Loader(1), val=(Loader(1),), max_epochs=5)
    calls = (first, SAVE, replace(resumed, resume=True), again(evaluate("test", Loader(1))))
    ledger = judge.run(_using("elapsed", built_in("Timer"), *calls))
    steps_of(ledger, "train")
    for stage, site, call in (("train", "training", 2), ("validate", "validation", 2), ("test", "test", 3)):
        least = sum(entry["seconds"] for entry in ledger.entries(f"module.{site}_step", call))
        if stage == "train":
            least += reading(ledger, "timer")["train"]
        seen = reading(ledger, "timer", call)[stage]
        expect(seen >= least > 0, f"the time to {stage} to include all of its steps", "less than they took", ledger)


def _throughput(stage: str, call: Call, judge: Judge) -> None:
    """Expect a row after each step, with the running totals of batches, samples and items."""
    monitor = built_in("ThroughputMonitor", batch_size_fn=Always(_SAMPLES), length_fn=Always(_ITEMS))
    ledger = judge.run(_using("throughput", monitor, call, logger=True))
    counts = range(1, len(steps_of(ledger, stage)) + 1)
    names = [f"{ENTRY_POINTS.get(stage, stage)}/{name}" for name in ("batches", "samples", "lengths")]
    rows = [row["metrics"] for row in ledger.select(Kind.ROW) if names[0] in row["metrics"]]
    expected = [[count, count * _SAMPLES, count * _ITEMS] for count in counts]
    expect_sequence("the batches, samples and items", expected, [list(map(row.get, names)) for row in rows], ledger)


def _speeds(judge: Judge) -> None:
    """Expect the rates of samples and operations to be that of batches, times what a batch holds.

    With a window of 2, a rate is that of the latest update. Rows are due only once an update is complete.
    """
    flops = 1000
    monitor = built_in("ThroughputMonitor", batch_size_fn=Always(_SAMPLES), window_size=2)
    call = fit(Loader(4), max_epochs=1, accumulate_grad_batches=2)
    idioms = Idioms(attributes={"flops_per_batch": flops})
    ledger = judge.run(_using("speeds", monitor, call, logger=True, idioms=idioms))
    rows = [row["metrics"] for row in ledger.select(Kind.ROW) if "train/batches" in row["metrics"]]
    expect_sequence("rows after the batches", [2, 4], [row["train/batches"] for row in rows], ledger)
    rates = [rows[-1].get(f"train/device/{name}_per_sec", 0) for name in ("batches", "samples", "flops")]
    expect(rates[0] > 0, "a rate of batches", "none", ledger)
    seen = [round(rate / rates[0]) for rate in rates[1:]]
    expect_sequence("the samples and operations for each batch", [_SAMPLES, flops], seen, ledger)


def _spike(returned: Any, judge: Judge) -> None:
    """Expect the run to end with an error at the step whose loss is infinite."""
    detector = built_in("SpikeDetection", atol=1e6)
    case = _using("spike", detector, fit(Loader(5)), overflowing_batch=3, idioms=Idioms(step_returns=returned))
    ledger = judge.attempt(case)
    error = ledger.outcomes[0].error or "none"
    expect("spike" in error.lower(), "an error that names the spike", error, ledger)
    expect(len(steps_of(ledger)) == 4, "the run to end with its fourth step", len(steps_of(ledger)), ledger)


def _functions(judge: Judge) -> None:
    """Expect a callback's functions to be called just where the same hooks of another callback run."""
    hooks = ("on_train_start", "on_train_batch_end", "on_validation_end")
    ledger = judge.run(_using("functions", built_in("LambdaCallback", **dict.fromkeys(hooks)), _VALIDATED))
    steps_of(ledger)
    names = [entry.name.removeprefix("callback.") for entry in ledger.select(Kind.ENTER)]
    expected = [name for name in names if name in hooks]
    expect_sequence("calls of the functions for", expected, readings(ledger, "function for a hook"), ledger)


def _bar(case: Scenario, stage: str, judge: Judge) -> None:
    """Expect the bar to reach its total and not pass it, and to show just the values that were logged for it."""
    ledger = judge.run(case)
    steps_of(ledger, stage)
    text = console(ledger)
    shown = [(int(done), int(total)) for done, total in re.findall(r"(\d+)/(\d+)", text)]
    # One bar may stand for both loaders of the call.
    ends = {(length, length) for length in (_BATCHES, _BATCHES + 2)}
    expect(ends.intersection(shown), f"the bar to reach {_BATCHES}/{_BATCHES}", shown[-3:], ledger)
    expect(all(done <= total for done, total in shown), "no bar to pass its end", shown, ledger)
    if stage == "train":
        latest = [event["value"] for event in ledger.select(Kind.VALUE) if event["metric"] == "shown"][-1]
        values = [float(value) for value in re.findall(r"shown[=:] ?([\d.]+)", text)]
        expect(values[-1:] == [latest], f"the bar to end with shown={latest:g}", values[-1:], ledger)
        expect("unlisted" not in text, "no value on the bar that was not logged for it", "unlisted", ledger)


def _summary(case: Scenario, judge: Judge) -> None:
    """Expect the summary to give the numbers of trainable and of frozen parameters."""
    ledger = judge.run(case)
    state = states_of(ledger)[0]
    text = console(ledger)
    total = sum(map(len, state["weights"].values()))
    trainable = sum(len(values) for name, values in state["weights"].items() if state["trainability"][name] == [1])
    for label, count in (("(?<!-)trainable", trainable), ("(?:non-trainable|frozen)", total - trainable)):
        found = re.search(rf"(\d+) +{label}|{label} params: *(\d+)", text, re.IGNORECASE)
        expected = f"{trainable} trainable and {total - trainable} frozen parameters"
        expect(found and str(count) in found.groups(), expected, found[0] if found else "no such count", ledger)

"""A device's stats reach the logger as they were measured, and cost nothing on other steps."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from conformance.checks.effects import expect_weights_by_hand
from conformance.judging.judge import Check, Judge, expect, expect_sequence
from conformance.judging.plan import plan
from conformance.ledger import Ledger
from conformance.scenario import Loader, Scenario
from conformance.scenario.matrix import MATRIX, fit, scenario
from conformance.trace import Event, Kind
from spec import Level


def _monitored(case: Scenario) -> Scenario:
    """Return the scenario with the trainer's device monitor on, and a logger for it."""
    return replace(case, device_stats=True, logger=True)


_STAGES = {"train": "sized", "val": "validate_sized", "test": "test_sized"}
_SPARSE = (
    scenario("every_third_step", fit(Loader(5), log_every_n_steps=3)),
    scenario("every_other_window", fit(Loader(4), accumulate_grad_batches=2, log_every_n_steps=2)),
)


def checks() -> Iterator[Check]:
    for stage, name in _STAGES.items():
        reason = "What is measured of a device reaches the logger unchanged, as finite numbers, or its curves mislead."
        level = Level.MUST if stage == "train" else Level.SHOULD
        yield Check(f"devices/values.{stage}", level, reason, partial(_values, _monitored(MATRIX[name])))
    for case in map(_monitored, _SPARSE):
        reason = "Device stats are logged at just the steps that other values are, or their curves do not line up."
        yield Check(f"devices/steps.{case.name}", Level.MUST, reason, partial(_steps, case))
        reason = "A device is asked only for stats that get logged, since asking can stall it."
        yield Check(f"devices/sampling.{case.name}", Level.SHOULD, reason, partial(_sampling, case))
    reason = "Watching a device leaves training as it was, or a run cannot be repeated without the monitor."
    yield Check("devices/weights", Level.MUST, reason, partial(_weights, _monitored(MATRIX["accumulation"])))


def _samples(ledger: Ledger) -> list[Event]:
    """Return the measurements of the device. Fail if there are none."""
    samples = [sample for sample in ledger.select(Kind.SAMPLE) if sample["stats"]]
    expect(samples, "the device to be measured", "it never was", ledger)
    return samples


def _rows(ledger: Ledger) -> list[Event]:
    """Return the logger's rows of device stats. A trainer may put a prefix before each key."""
    keys = tuple(_samples(ledger)[0]["stats"])
    return [row for row in ledger.select(Kind.ROW) if any(name.endswith(keys) for name in row["metrics"])]


def _values(case: Scenario, judge: Judge) -> None:
    """Expect each row to hold the latest measurement, unchanged and finite."""
    ledger = judge.run(case)
    rows = _rows(ledger)
    expect(rows, "device stats at the logger", "none", ledger)
    for row in rows:
        latest = [sample["stats"] for sample in _samples(ledger) if sample.at < row.at][-1]
        for key, measured in latest.items():
            logged = [value for name, value in row["metrics"].items() if name.endswith(key)]
            # No figure is quoted, since it would differ from run to run.
            is_same = any(math.isclose(value, measured, rel_tol=1e-6) for value in logged)
            expect(is_same and math.isfinite(measured), f"`{key}` as it was just measured", "something else", ledger)


def _steps(case: Scenario, judge: Judge) -> None:
    """Expect device stats at just the steps that `log_every_n_steps` makes due."""
    ledger = judge.run(case)
    every = case.calls[0].settings.log_every_n_steps
    due = [step.global_step for step in plan(ledger).steps if step.updates and (step.global_step + 1) % every == 0]
    expect_sequence("device stats at the steps", due, list(dict.fromkeys(row["step"] for row in _rows(ledger))), ledger)


def _sampling(case: Scenario, judge: Judge) -> None:
    """Expect as many measurements as there are rows of them."""
    ledger = judge.run(case)
    samples = len(_samples(ledger))
    rows = len(_rows(ledger))
    expect(samples == rows, f"{rows} measurements, one for each row that is logged", samples, ledger)


def _weights(case: Scenario, judge: Judge) -> None:
    """Expect a run whose device is measured to train as the hand calculation does."""
    _samples(judge.run(case))
    expect_weights_by_hand(case, judge)

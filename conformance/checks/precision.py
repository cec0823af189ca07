"""Another precision changes the number format of a step, and nothing else about training."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.checks.effects import expect_gradients, expect_rates, expect_weights_by_hand
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.scenario import Loader, Scenario
from conformance.scenario.matrix import ENTRY_POINTS, MATRIX, SAVE, SIZED, VAL, evaluate, fit, scenario
from conformance.trace import Kind
from spec import Level

_PRECISIONS: dict[str, Any] = {"double": "64-true", "autocast": "bf16-mixed", "scaled": "16-mixed"}
_DTYPES = {"64-true": "torch.float64", "bf16-mixed": "torch.bfloat16", "16-mixed": "torch.float16"}
_CLIPPED = fit(Loader(5), gradient_clip_val=0.5, accumulate_grad_batches=2)
_CLIPPING = scenario("clipped", _CLIPPED)
_OVERFLOWING = scenario("overflow", fit(SIZED), overflowing_batch=1)
_SCALED = (
    MATRIX["accumulation"],
    MATRIX["manual"],
    MATRIX["skipped_step"],
    _CLIPPING,
    scenario("manual_clipped", fit(SIZED), manual=True, manual_clip_norm=0.5),
    scenario("skipped_closing_window", fit(Loader(4), accumulate_grad_batches=2), skipped_batch=1),
    _OVERFLOWING,
    scenario("overflow_in_window", _CLIPPED, overflowing_batch=2),
)
FORMAT = "Each step computes in the precision that was asked for, on the current weights, or its results are wrong."


def checks() -> Iterator[Check]:
    weights = "In any precision the weights equal a hand calculation, and an overflow moves none, or they are ruined."
    for name, precision in _PRECISIONS.items():
        fitting = scenario(name, fit(SIZED, val=(VAL,), num_sanity_val_steps=1), precision=precision)
        yield Check(f"precision/weights.{name}", Level.MUST, weights, partial(expect_weights_by_hand, fitting))
        yield Check(f"precision/format.{name}", Level.MUST, FORMAT, partial(expect_format, fitting))
        for stage in ("test", "predict"):
            case = scenario(name, evaluate(stage, VAL), precision=precision)
            yield Check(
                f"precision/format.{name}.{ENTRY_POINTS[stage]}", Level.MUST, FORMAT, partial(expect_format, case)
            )
    for unscaled in _SCALED:
        case = replace(unscaled, precision="16-mixed")
        yield Check(f"precision/weights.scaled.{case.name}", Level.MUST, weights, partial(expect_weights_by_hand, case))
    reason = "The hook before an update sees the true gradient, or norms that it logs or clips by are wrong."
    clipped = replace(_CLIPPING, precision="16-mixed")
    yield Check("precision/gradients", Level.MUST, reason, partial(_gradients, clipped))
    reason = "A step schedule does not advance when an overflow skips the update, or its first rates are never used."
    yield Check("precision/schedule.overflow", Level.SHOULD, reason, _schedule)
    reason = "A resumed run in float64 goes on from the very weights that were saved, or their precision is lost."
    yield Check("precision/resumed_double", Level.MUST, reason, _resumed_double)
    reason = "A resumed run goes on with the gradient scaler's state, or it overflows where the first would not."
    yield Check("precision/resumed_scale", Level.MUST, reason, _resumed_scale)


def expect_format(case: Scenario, judge: Judge) -> None:
    """Expect each step to compute in the scenario's number format, from a cast of the current weights."""
    ledger = judge.run(case)
    for step in steps_of(ledger):
        seen = step["number_format"]
        expected = _DTYPES[str(case.precision)]
        expect(seen["dtype"] == expected, f"a {step.name} step to compute in {expected}", seen["dtype"], ledger)
        is_current = math.dist(seen["weights"], step["weights"]) < 0.01 * max(1.0, math.hypot(*step["weights"]))
        expect(is_current, f"a {step.name} step to compute with {step['weights']}", seen["weights"], ledger)
        expect(
            seen["grad"] or step.name != "train", "a training step's cast weights to have a gradient", "none", ledger
        )


def _gradients(case: Scenario, judge: Judge) -> None:
    """Expect the hook before an update to see the gradient without the loss scale."""
    steps_of(judge.run(case))  # A trainer that ran none has failed, and does not merely lack the hook.
    expect_gradients(case, judge)


def _schedule(judge: Judge) -> None:
    """Expect a step schedule to stand still where an overflow skips the update."""
    expect_rates(judge.run(replace(_OVERFLOWING, precision="16-mixed", scheduler="step")))


def _resumed_scale(judge: Judge) -> None:
    """Expect an interrupted run and its resumption together to have the loss scales of a whole run."""
    whole = fit(Loader(4))
    calls = (whole, fit(Loader(4), max_epochs=1), SAVE, replace(whole, resume=True))
    ledger = judge.run(scenario("resume_scaled", *calls, precision="16-mixed"))
    scales = [[backward["scale"] for backward in ledger.select(Kind.BACKWARD, call=call)] for call in (0, 1, 3)]
    expect(len(set(scales[0])) > 1, "the loss scale to grow", scales[0], ledger)
    expect_sequence("the loss scales", scales[0], scales[1] + scales[2], ledger)


def _resumed_double(judge: Judge) -> None:
    """Expect the first resumed step to have the saved weights, to the last digit."""
    calls = (fit(SIZED, max_epochs=1), SAVE, replace(fit(SIZED), resume=True))
    ledger = judge.run(scenario("resume_double", *calls, precision="64-true"))
    seen = [step["weights"] for step in steps_of(ledger) if step.call == 2][:1]
    expect_sequence("the first step's weights", [ledger.outcomes[0].weights], seen, ledger)

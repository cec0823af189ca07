"""A run ends just where its limits, or the trainer's own early stopping, say that it has to."""

import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import groupby
from typing import Any

from conformance.checks.fetch import expect_planned_batches
from conformance.judging.judge import Check, Judge, expect, steps_of
from conformance.judging.occasions import require_validation
from conformance.judging.plan import plan
from conformance.ledger import Ledger
from conformance.scenario import Call, Loader, Scenario
from conformance.scenario.builtins import Checkpointing, EarlyStop, score
from conformance.scenario.matrix import SAVE, SIZED, UNSIZED, VAL, again, evaluate, fit, scenario
from conformance.trace import Kind
from spec import Level

_ONE = (Loader(1),)


def _fit(batches: int = 2, **settings: Any) -> Call:
    """Build a validated fit that is long enough for early stopping to cut it short."""
    return fit(Loader(batches), val=_ONE, **{"max_epochs": 8, **settings})


def _stopping(name: str, *calls: Call, **options: Any) -> Scenario:
    """Build a scenario with early stopping, with `options` as its `EarlyStop`."""
    return scenario(name, *calls, early_stop=EarlyStop(**{"patience": 2, **options}))


_SCENARIOS = (
    _stopping("patience", _fit()),
    _stopping("highest", _fit(), mode="max"),
    _stopping("never", _fit(max_epochs=5)),
    _stopping("min_delta", _fit(), min_delta=10.0),
    _stopping("min_delta_highest", _fit(), min_delta=10.0, mode="max"),
    _stopping("good_enough", _fit(), stopping_threshold=35.0),
    _stopping("diverged", _fit(), divergence_threshold=60.0),
    _stopping("sanity_check", _fit(num_sanity_val_steps=1)),
    _stopping("within_epochs", _fit(5, val_check_interval=1)),
    _stopping("sparse_validation", _fit(1, max_epochs=14, check_val_every_n_epoch=2)),
    _stopping("resumed", _fit(max_epochs=5), SAVE, replace(_fit(), resume=True)),
    replace(
        _stopping("resumed_from_last", _fit(max_epochs=5), replace(_fit(), resume_from="last")),
        checkpointing=Checkpointing(monitor=None, save_last=True),
    ),
    _stopping("min_epochs", _fit(min_epochs=4), mode="max", patience=1),
    _stopping("min_steps", _fit(min_steps=8), mode="max", patience=1),
    _stopping(
        "min_epochs_within_epochs", _fit(4, min_epochs=2, val_check_interval=2), mode="max", patience=1, min_delta=20.0
    ),
    replace(_stopping("ranks", replace(_fit(4), val=(Loader(2),))), ranks=2),
    replace(_stopping("nan", _fit(), patience=5), diverges_at=4),
    replace(
        _stopping("from_module", _fit(max_epochs=5), SAVE, replace(_fit(), resume=True)), callbacks_from_module=True
    ),
    _stopping("no_patience", _fit(), patience=0),
    _stopping("validation_fraction", _fit(4, val_check_interval=0.5)),
    _stopping("across_epochs", _fit(3, val_check_interval=2, check_val_every_n_epoch=None)),
    _stopping("unsized", replace(_fit(), train=(Loader(2, sized=False),))),
    _stopping("after_validate", replace(evaluate("val", *_ONE), settings=_fit().settings), again(_fit())),
)
_INSTANT = timedelta(microseconds=1)
_DAY = timedelta(days=1)
_LIMITS = {
    "steps_alone": fit(SIZED, val=(VAL,), max_epochs=-1, max_steps=7),
    "steps_alone_unsized": fit(UNSIZED, max_epochs=-1, max_steps=7, accumulate_grad_batches=2),
    "time_to_spare": fit(SIZED, val=(VAL,), max_time=_DAY),
    "debug_run": fit(Loader(4), val=(SIZED, SIZED), fast_dev_run=2, num_sanity_val_steps=1),
    "debug_run_of_one": fit(SIZED, val=(VAL,), fast_dev_run=1, val_check_interval=2, check_val_every_n_epoch=2),
    "debug_run_unsized": fit(UNSIZED, val=(UNSIZED,), fast_dev_run=2),
    "debug_test": evaluate("test", SIZED, fast_dev_run=1),
    "debug_predict": evaluate("predict", SIZED, fast_dev_run=2),
}
_OUT_OF_TIME = fit(SIZED, max_epochs=-1, max_time=_INSTANT, min_steps=4)
# The scenario, and how many training steps its calls take.
_TIMED = (
    (scenario("min_steps", _OUT_OF_TIME), 4),
    (scenario("min_epochs", fit(SIZED, max_epochs=4, max_time=_INSTANT, min_epochs=2)), 6),
    (scenario("ranks", replace(_OUT_OF_TIME, train=(Loader(6),)), ranks=2), 4),
    (scenario("resumed", _OUT_OF_TIME, SAVE, replace(_OUT_OF_TIME, resume=True)), 4),
)
STOP = "Early stopping ends the run just when its patience is spent, or training is cut short or goes on in vain."


def checks() -> Iterator[Check]:
    for case in _SCENARIOS:
        yield Check(f"stopping/{case.name}", Level.MUST, STOP, partial(expect_stop, case))
    reason = "A run takes just the steps that its limits allow, or it trains too little or does not end."
    for name, call in _LIMITS.items():
        yield Check(f"stopping/limit.{name}", Level.MUST, reason, partial(expect_planned_batches, scenario(name, call)))
    reason = "A run whose time is up stops as soon as its minimum allows, or a job outlasts its allocation."
    for case, steps in _TIMED:
        yield Check(f"stopping/time.{case.name}", Level.MUST, reason, partial(_out_of_time, case, steps))


def _validations(ledger: Ledger) -> Iterator[tuple[int, float]]:
    """Yield, for each validation but the sanity check, the number of training steps before it and its score."""
    trained = 0
    for stage, group in groupby(ledger.select(Kind.STEP), lambda step: step.name):
        steps = list(group)
        if stage == "train":
            trained += len(steps)
        elif trained:
            updates = steps[0]["updates"]
            yield trained, math.nan if updates == ledger.scenario.diverges_at else score(updates)


def _due_after(ledger: Ledger, stop: EarlyStop) -> int | None:
    """Return the number of training steps after which the run has to stop, if any."""
    sign = 1 if stop.mode == "min" else -1  # With it, lower is better in either mode.
    best = math.inf
    waited = 0
    for trained, measured in _validations(ledger):
        value = sign * measured
        if value < best - stop.min_delta:
            best = value
            waited = 0
        else:
            waited += 1
        is_enough = stop.stopping_threshold is not None and value < sign * stop.stopping_threshold
        has_diverged = stop.divergence_threshold is not None and value > sign * stop.divergence_threshold
        if waited >= max(1, stop.patience) or is_enough or has_diverged or math.isnan(value):
            return trained
    return None


def expect_stop(case: Scenario, judge: Judge) -> None:
    """Expect each rank to train until the stop is due and the minimum is reached, or else to the end."""
    assert case.early_stop is not None
    for ledger in judge.run(case).ranks():
        settings = case.calls[-1].settings
        whole = plan(ledger, case.calls[-1]).of("train")
        least = sum(
            step.epoch < (settings.min_epochs or 0) or step.global_step < (settings.min_steps or 0) for step in whole
        )
        due = _due_after(ledger, case.early_stop)
        seen = len(steps_of(ledger, "train"))
        if due is None:
            expected = len(whole) // case.ranks
            why = "with no cause to stop"
        else:
            expected = max(due, least)
            why = f"as the stop is due after {due}"
        expect(seen == expected, f"{expected} training steps, {why}", seen, ledger)
        require_validation(ledger)


def _out_of_time(case: Scenario, steps: int, judge: Judge) -> None:
    """Expect each rank to take just that many training steps."""
    for ledger in judge.run(case).ranks():
        seen = len(steps_of(ledger, "train"))
        expect(seen == steps, f"{steps} training steps", seen, ledger)

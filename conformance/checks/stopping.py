"""The trainer's own early stopping ends a run at the validation that its settings name."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from conformance.judging.judge import Check, Judge, expect, steps_of
from conformance.judging.plan import plan
from conformance.ledger import Ledger
from conformance.scenario import Call, Loader, Scenario
from conformance.scenario.builtins import Checkpointing, EarlyStop, score
from conformance.scenario.matrix import SAVE, fit, scenario
from conformance.trace import Kind
from spec import Level

_ONE = (Loader(1),)


def _fit(batches: int = 2, **settings: Any) -> Call:
    return fit(Loader(batches), val=_ONE, **{"max_epochs": 8, **settings})


def _stopping(name: str, *calls: Call, **options: Any) -> Scenario:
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
)
STOP = "Early stopping ends the run just when its patience is spent, or training is cut short or goes on in vain."


def checks() -> Iterator[Check]:
    for each in _SCENARIOS:
        yield Check(f"stopping/{each.name}", Level.MUST, STOP, partial(expect_stop, each))


def _validations(ledger: Ledger) -> Iterator[tuple[int, float]]:
    """For each validation after the first training step: how many training steps came before it, and its score."""
    trained = 0
    for stage, group in groupby(ledger.select(Kind.STEP), lambda step: step.name):
        steps = list(group)
        if stage == "train":
            trained += len(steps)
        elif trained:
            yield trained, score(steps[0]["updates"])


def _due_after(ledger: Ledger, stop: EarlyStop) -> int | None:
    """The number of training steps after which the run has to stop, if any."""
    sign, best, waited = (1 if stop.mode == "min" else -1), float("inf"), 0
    for trained, measured in _validations(ledger):
        value = sign * measured
        best, waited = (value, 0) if value < best - stop.min_delta else (best, waited + 1)
        is_enough = stop.stopping_threshold is not None and value < sign * stop.stopping_threshold
        has_diverged = stop.divergence_threshold is not None and value > sign * stop.divergence_threshold
        if waited >= stop.patience or is_enough or has_diverged:
            return trained
    return None


def expect_stop(each: Scenario, judge: Judge) -> None:
    assert each.early_stop is not None
    for ledger in judge.run(each).ranks():
        settings, whole = each.calls[-1].settings, plan(ledger, each.calls[-1]).of("train")
        least = sum(
            step.epoch < (settings.min_epochs or 0) or step.global_step < (settings.min_steps or 0) for step in whole
        )
        due, seen = _due_after(ledger, each.early_stop), len(steps_of(ledger, "train"))
        expected = len(whole) // each.ranks if due is None else max(due, least)
        why = "with no cause to stop" if due is None else f"as the stop is due after {due}"
        expect(seen == expected, f"{expected} training steps, {why}", seen, ledger)

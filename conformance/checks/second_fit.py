"""The part of the `resume` family without a checkpoint: a second `fit` of the same trainer.

A trainer may take its run for finished, go on from where it was, or start its counters, optimizer and schedule anew.
What it may not do is a mixture that equals none of those.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from conformance.contract import Unsupported
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.ledger import Ledger
from conformance.scenario import Call, Loader, Moment, arithmetic
from conformance.scenario.matrix import SIZED, again, fit, scenario
from conformance.trace import Event, Kind
from spec import Level

_ABOUT_THE_END = "epoch|step|iteration|finish|complete|already|left|remain|nothing|done|reached|trained|once|again"
# An error that Python raises for a bug is no refusal, whatever its words.
_REFUSAL = re.compile(rf"(?!Type|Key|Index|Attribute|Name|Unbound)\w+: .*(?<![a-z])({_ABOUT_THE_END})", re.IGNORECASE)


def checks() -> Iterator[Check]:
    scheduled = "A second `fit` goes on with the schedule or starts it anew, or it trains at rates that nobody set."
    for name, reason, judge in (
        ("batches", "A second `fit` trains whole epochs or nothing, or data is silently left out.", _batches),
        ("epoch_schedule", scheduled, partial(_schedule, by_epoch=True)),
        ("step_schedule", scheduled, partial(_schedule, by_epoch=False)),
        ("window", "A second `fit` finishes an open accumulation window or drops it, or an update is wrong.", _window),
        ("after_resuming", "Having resumed does not change a later `fit`, or it silently trains less.", _after_resume),
    ):
        yield Check(f"resume/second_fit.{name}", Level.MUST, reason, judge)
    reason = "A `fit` after a failed one works, and uses no stale gradient, or a retry crashes or takes a wrong step."
    for name, window in (("after_a_fault", 1), ("after_a_fault_in_window", 2)):
        yield Check(f"resume/second_fit.{name}", Level.SHOULD, reason, partial(_after_fault, window))


def is_refusal(error: str | None) -> bool:
    """Return whether the error says that nothing is left to train."""
    return bool(_REFUSAL.match(error or ""))


def _twice(name: str, call: Call, judge: Judge, **options: Any) -> tuple[Ledger, list[Event]]:
    """Make the call twice on one trainer. Return the ledger, and the training steps of the second call."""
    return _two_calls(name, call, call, judge, **options)


def _two_calls(name: str, first: Call, second: Call, judge: Judge, **options: Any) -> tuple[Ledger, list[Event]]:
    """Make both calls on one trainer. Return the ledger, and the training steps of the second call."""
    ledger = judge.attempt(scenario(f"second_fit_{name}", first, again(second), **options))
    # Any error but a refusal to train further fails the check, which `judge.run` sees to.
    if ledger.call == 0 or not is_refusal(ledger.outcomes[1].error):
        judge.run(ledger.scenario)
    steps_of(ledger, "train")
    return ledger, ledger.select(Kind.STEP, "train", 1)


def _with_more_to_do(name: str, call: Call, judge: Judge, **options: Any) -> tuple[Ledger, list[Event]]:
    """Return the same as `_twice`, of a second fit that trains.

    A trainer that takes its run for finished gets one that a stop request has ended after the first of two epochs.
    """
    ledger, second = _twice(name, call, judge, **options)
    if second:
        return ledger, second
    longer = replace(call, settings=replace(call.settings, max_epochs=2))
    stopped = replace(longer, stop_at=Moment("callback.on_train_epoch_end"))
    ledger, second = _two_calls(f"{name}_stopped", stopped, longer, judge, **options)
    if not second or len(ledger.select(Kind.STEP, "train", 0)) != SIZED.batches:
        raise Unsupported("The trainer has nothing to do in a second fit, even after one that was asked to stop.")
    return ledger, second


def starts_anew(judge: Judge) -> bool:
    """Return whether the trainer's second fit is a whole run again."""
    with suppress(Unsupported):
        ledger, second = _twice("plain", fit(SIZED), judge)
        return len(second) == len(ledger.select(Kind.STEP, "train", 0))
    return False


def _batches(judge: Judge) -> None:
    """Expect a second fit that trains at all to take the batches of the first."""
    ledger, second = _twice("plain", fit(SIZED), judge)
    if second:
        first = [step["batches"] for step in ledger.select(Kind.STEP, "train", 0)]
        expect_sequence("the second fit's steps on", first, [step["batches"] for step in second], ledger)


def _schedule(judge: Judge, *, by_epoch: bool) -> None:
    """Expect a second fit's rates to be the first one's, or to go on from where those ended."""
    call = fit(SIZED)
    scheduler = "epoch" if by_epoch else "step"
    whole, _ = _twice("scheduled", call, judge, scheduler=scheduler)
    ledger, second = _with_more_to_do("scheduled", call, judge, scheduler=scheduler)
    if any(step["learning_rate"] is None for step in second):
        raise Unsupported("The weights do not show the rate of a trainer's own optimizer that has run before.")
    anew = [step["learning_rate"] for step in whole.select(Kind.STEP, "train", 0)]
    if ledger.scenario.calls[0].stop_at:  # The second fit may take just the epoch that is left.
        anew = anew[: len(second)]
    done = len(ledger.select(Kind.STEP, "train", 0))
    decays = done // SIZED.batches if by_epoch else done
    onward = [rate and rate * arithmetic.DECAY**decays for rate in anew]
    seen = [step["learning_rate"] for step in second]
    expect_sequence("the second fit's rates", anew if seen[0] == anew[0] else onward, seen, ledger)


def _window(judge: Judge) -> None:
    """Expect a second fit's first update to be that of a new window, or to close the one that was left open."""
    ledger, second = _with_more_to_do("accumulated", fit(SIZED, max_epochs=1, accumulate_grad_batches=2), judge)
    first = ledger.select(Kind.STEP, "train", 0)
    start = second[0]["weights"]
    # The velocity is the first fit's last move. That fit ends with one batch, whose window may have stayed open.
    is_open = start == first[-1]["weights"]
    earlier = first[0 if is_open else -1]["weights"]
    velocity = [(old - new) / arithmetic.LEARNING_RATE for old, new in zip(earlier, start, strict=True)]
    _expect_first_update([(0, 1), *[(2, 0)] * is_open], velocity, ledger)


def _expect_first_update(windows: list[tuple[int, ...]], velocity: list[float], ledger: Ledger) -> None:
    """Expect the second fit's first update to be that of one of the windows, with this velocity or with none."""
    start, *later = (step["weights"] for step in ledger.select(Kind.STEP, "train", 1))
    sound = []
    for numbers, kept in product(windows, (velocity, [0.0, 0.0])):
        gradients = [arithmetic.gradient(start, number) for number in numbers]
        slope = [sum(parts) / len(numbers) for parts in zip(*gradients, strict=True)]
        sound.append(arithmetic.updated(start, kept, slope)[0])
    seen = next((weights for weights in later if weights != start), start)
    rounded = [round(weight, 4) for weight in sound[0]]
    expected = f"the second fit's first update to be that of the batches {list(windows[0])}, such as {rounded}"
    expect(
        any(math.dist(weights, seen) < 1e-4 for weights in sound),
        expected,
        [round(weight, 4) for weight in seen],
        ledger,
    )


def _after_fault(window: int, judge: Judge) -> None:
    """Expect a fit after a failed one to train, and no stale gradient to spoil its first update.

    The first fit fails with the gradient of its first batch in place, before any update.
    """
    before_update = ("callback.on_after_backward", "callback.on_before_optimizer_step")
    moment = Moment(next(filter(judge.has, before_update), before_update[0]))
    call = fit(Loader(4), accumulate_grad_batches=window)
    failing = replace(call, fault_at=moment if window == 1 else Moment("module.training_step", 2))
    ledger = judge.attempt(scenario("second_fit_after_a_fault", failing, replace(again(call), despite_error=True)))
    expect(ledger.select(Kind.FAULT), "the fault to be raised", "its hook never ran", ledger)
    numbers = [step["batches"][0].number for step in ledger.select(Kind.STEP, "train", 1)]
    if is_refusal(ledger.outcomes[1].error) and not numbers:
        raise Unsupported(f"The trainer refuses a second fit: {ledger.outcomes[1].error}")
    judge.run(ledger.scenario)
    expect(numbers, "the second fit to train", "no steps", ledger)
    finished = [(0, numbers[0])] * (window > 1)
    _expect_first_update([tuple(numbers[:window]), *finished], [0.0, 0.0], ledger)


def _after_resume(judge: Judge) -> None:
    """Expect a second fit to take as many steps after a resumed fit as after a plain one."""
    call = fit(SIZED)
    plain = len(_twice("plain", call, judge)[1])
    saving = replace(call, save_at=Moment("callback.on_train_epoch_end"))
    resuming = replace(call, resume=True)
    ledger = judge.attempt(scenario("second_fit_after_resuming", saving, resuming, again(call)))
    if ledger.call < 2 or not is_refusal(ledger.outcomes[2].error):
        judge.run(ledger.scenario)
    seen = len(ledger.select(Kind.STEP, "train", 2))
    expect(seen == plain, f"{plain} steps, as in a second fit that follows no resuming", f"{seen} steps", ledger)

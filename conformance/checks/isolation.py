"""Nothing leaks from one call, or one stage, into the next."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from conformance.checks.errors import after_sigterm
from conformance.checks.fetch import expect_steps
from conformance.contract import Unsupported
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.judging.occasions import require_validation
from conformance.judging.plan import plan
from conformance.ledger import Ledger
from conformance.scenario import Call, Loader, Moment, arithmetic
from conformance.scenario.matrix import (
    ENTRY_POINTS,
    MATRIX,
    RANKS_FIT,
    SAVE,
    SIZED,
    VAL,
    again,
    evaluate,
    fit,
    scenario,
)
from conformance.trace import Kind
from spec import Level

_FIT = fit(SIZED, val=(VAL,))
_SEQUELS = {
    "fit_on_a_new_trainer": (_FIT, replace(_FIT, new_module=False)),
    "fit_after_validate": (replace(evaluate("val", Loader(4)), settings=_FIT.settings), again(_FIT)),
    "fit_after_test": (replace(evaluate("test", Loader(4)), settings=_FIT.settings), again(_FIT)),
    **{f"{name}_after_fit": (_FIT, again(evaluate(stage, Loader(4)))) for stage, name in ENTRY_POINTS.items()},
    **{
        f"{name}_twice": (evaluate(stage, VAL), again(evaluate(stage, SIZED, Loader(1))))
        for stage, name in ENTRY_POINTS.items()
    },
}
_SAVED_IN_VALIDATION = replace(_FIT, save_at=Moment("callback.on_validation_batch_end"))
_VALIDATION = evaluate("val", Loader(4))
_AFTER_A_CUT = {
    "saved_in_validation": (_SAVED_IN_VALIDATION, replace(_VALIDATION, resume=True)),
    "saved_after_test": (_FIT, again(evaluate("test", VAL)), SAVE, replace(evaluate("test", SIZED), resume=True)),
    "step_limit": (fit(SIZED, val=(VAL,), max_steps=4), again(_VALIDATION)),
}
_STEPPING = {
    "training": fit(SIZED),
    "validation": _FIT,
    "test": evaluate("test", VAL),
    "predict": evaluate("predict", VAL),
}
RESTORED = "A call leaves torch's global settings as they were, even if it fails, or later code computes otherwise."


def checks() -> Iterator[Check]:
    for name, calls in _SEQUELS.items():
        reason = "A call uses its own loaders from their first batch, whatever the trainer or module did before."
        yield Check(f"isolation/sequel.{name}", Level.MUST, reason, partial(_sequel, name, calls))
    for provider in ("module", "datamodule"):
        for name in ("validate_after_fit", "fit_after_validate", "test_twice"):
            reason = "A call asks the loader hooks afresh, or it runs on the data of the call before."
            sequel = partial(_sequel, name, _SEQUELS[name], provider=provider)
            yield Check(f"isolation/sequel.{name}.{provider}", Level.MUST, reason, sequel)
    reason = (
        "An evaluation takes all of its batches, wherever an earlier run was saved or cut, or its score is partial."
    )
    for name, series in _AFTER_A_CUT.items():
        yield Check(f"isolation/whole_evaluation.{name}", Level.MUST, reason, partial(_whole_evaluation, name, series))
    reason = "A checkpoint is loaded by the call that names it, and no later one, or a test scores old weights."
    yield Check("isolation/checkpoint_path", Level.MUST, reason, _checkpoint_path)
    reason = "`prepare_data` runs on one rank of a machine, or downloads write over each other."
    yield Check("isolation/prepare_data.ranks", Level.MUST, reason, _prepared_once)
    reason = "What the sanity check logs is gone when training starts, or monitors act on an untrained model's score."
    yield Check("isolation/sanity_check_metrics", Level.MUST, reason, _sanity_metrics)
    for name in ENTRY_POINTS.values():
        reason = "Evaluation leaves the weights and the grad mode as it found them, or later training goes wrong."
        yield Check(f"isolation/state.{name}", Level.MUST, reason, partial(_state, f"{name}_sized"))
        reason = "Evaluation puts the module back in training mode, or the user's own code runs it without dropout."
        yield Check(f"isolation/mode.{name}", Level.SHOULD, reason, partial(_mode, f"{name}_sized"))
    reason = "A stop request ends one `fit` only, or the next one silently does nothing."
    yield Check("isolation/stop_request", Level.MUST, reason, _stop_request)
    reason = "A call's epoch metrics hold its own steps only, or a second evaluation is averaged with the first."
    yield Check("isolation/metrics", Level.MUST, reason, _metrics)
    reason = "A failed call's values do not count towards the next call's metrics, or a retried evaluation is wrong."
    yield Check("isolation/metrics.after_a_fault", Level.SHOULD, reason, _metrics_after_a_fault)
    reason = "A second `fit` goes on from the weights that the first one left, or its training is thrown away."
    yield Check("isolation/weights_kept", Level.MUST, reason, _weights_kept)
    reason = "A submodule that was put in eval mode stays there through validation, or a frozen part starts to train."
    yield Check("isolation/frozen_part", Level.SHOULD, reason, _frozen_part)
    reason = "The sanity check leaves the random generator as it was, or turning it off changes the training run."
    yield Check("isolation/sanity_check_randomness", Level.SHOULD, reason, _sanity_randomness)
    reason = "A run gives the SIGTERM handler back, or the program cannot be ended afterwards."
    yield Check("isolation/sigterm_handler", Level.SHOULD, reason, _sigterm_handler)
    yield Check("isolation/global_state", Level.SHOULD, RESTORED, _global_state)


def _sequel(name: str, calls: tuple[Call, Call], judge: Judge, provider: str = "argument") -> None:
    """Expect the second call to take the steps that it would take on a new trainer."""
    ledger = judge.run(scenario(name, *calls, provider=provider))
    expect_steps("the second call's steps", plan(ledger, calls[1]).steps, ledger, call=1)


def _whole_evaluation(name: str, calls: tuple[Call, ...], judge: Judge) -> None:
    """Expect the last call to take all of its steps, whatever came before it."""
    ledger = judge.run(scenario(name, *calls))
    expect_steps("the last call's steps", plan(ledger, calls[-1]).steps, ledger, call=len(calls) - 1)


def _checkpoint_path(judge: Judge) -> None:
    """Expect a test after a resumed fit to use that fit's weights, and not the checkpoint's."""
    calls = (fit(SIZED, max_epochs=1), SAVE, replace(fit(SIZED), resume=True), again(evaluate("test", VAL)))
    ledger = judge.run(scenario("test_after_resuming", *calls))
    _expect_updates(ledger, 2)
    expected = ledger.outcomes[2].weights
    seen = steps_of(ledger, "test")[0]["weights"]
    expect(seen == expected, f"a test of the weights {expected}", seen, ledger)


def _expect_updates(ledger: Ledger, call: int) -> None:
    """Expect the call to train. Otherwise the weights that it leaves cannot be told from those that it found."""
    expect(ledger.select(Kind.UPDATE, call=call), f"call {call + 1} to train", "no update", ledger)


def _prepared_once(judge: Judge) -> None:
    """Expect `prepare_data` to run on the first of two ranks only."""
    sites = ("datamodule.prepare_data", "module.prepare_data")
    judge.require(*sites)
    ledger = judge.run(replace(RANKS_FIT, provider="datamodule"))
    for site in sites:
        counts = [len(rank.entries(site)) for rank in ledger.ranks()]
        expect_sequence(f"{site} to run, by rank,", [1, 0], counts, ledger)


def _state(name: str, judge: Judge) -> None:
    """Expect an evaluation to leave the weights unchanged, and grad mode on."""
    ledger = judge.run(replace(MATRIX[name], keeps_defaults=True))
    steps_of(ledger)
    outcome = ledger.outcomes[0]
    expect_sequence("the weights", arithmetic.INITIAL_WEIGHTS, outcome.weights, ledger)
    expect(outcome.modes["grad"], "grad mode on afterwards", "off", ledger)


def _mode(name: str, judge: Judge) -> None:
    """Expect an evaluation to put every part of the module back in training mode."""
    ledger = judge.run(replace(MATRIX[name], keeps_defaults=True))
    steps_of(ledger)
    modes = ledger.outcomes[0].modes
    expect(modes["training"] and modes["frozen part training"], "training mode afterwards", modes, ledger)


def _stop_request(judge: Judge) -> None:
    """Expect a fit to train after one that was asked to stop."""
    stopping = MATRIX["stop_request"].calls[0]
    ledger = judge.run(scenario("fit_after_a_stop", stopping, again(replace(stopping, stop_at=None))))
    steps = len(ledger.select(Kind.STEP, "train", 1))
    expect(steps >= SIZED.batches, "the second fit to train for an epoch or more", f"{steps} steps", ledger)


def _metrics(judge: Judge) -> None:
    """Expect each of two tests to sum its own steps' values alone."""
    ledger = judge.run(scenario("test_twice", evaluate("test", VAL), again(evaluate("test", VAL)), logs="values"))
    sums = [event["values"].get("test_sum") for event in ledger.select(Kind.METRICS)]
    # Each step logs its place among all the steps of the scenario.
    expect_sequence("the two calls' sums", [1.0 + 2.0, 3.0 + 4.0], sums, ledger)


def _metrics_after_a_fault(judge: Judge) -> None:
    """Expect the value that a failed test logged to be left out of the next one's sum."""
    sound = evaluate("test", VAL)
    calls = (replace(sound, fault_at=Moment("module.test_step", 2)), replace(again(sound), despite_error=True))
    ledger = judge.run(scenario("test_after_a_fault", *calls, logs="values"))
    sums = [event["values"].get("test_sum") for event in ledger.select(Kind.METRICS, call=1)]
    expect_sequence("the second call's sum", [2.0 + 3.0], sums, ledger)


def _weights_kept(judge: Judge) -> None:
    """Expect a fit on a new trainer to start from the weights that the module was left with."""
    ledger = judge.run(scenario("fit_on_a_new_trainer", *_SEQUELS["fit_on_a_new_trainer"]))
    _expect_updates(ledger, 0)
    first = _in_training_steps(ledger, "weights", 1)[0]
    left = ledger.outcomes[0].weights
    expect(first == left, f"the second fit to start from {left}", first, ledger)


def _sanity_metrics(judge: Judge) -> None:
    """Expect no metric of the sanity check to be left at the first training step."""
    ledger = judge.run(replace(MATRIX["sanity_check"], logs="values", logger=True))
    _expect_sanity_check(ledger, 0)
    left, *later = _in_training_steps(ledger, "metrics")
    expect(not left, "no metrics at the first training step", left, ledger)
    if not any(later):
        raise Unsupported("Training steps see no metrics at all.")


def _expect_sanity_check(ledger: Ledger, call: int) -> None:
    """Expect the call to validate before it trains."""
    stages = [step.name for step in ledger.select(Kind.STEP, call=call)]
    expect(stages[:1] == ["val"], "a sanity check", "no validation step before training", ledger)


def _in_training_steps(ledger: Ledger, key: str, call: int = 0) -> list[object]:
    """Return what each of a call's training steps recorded under `key`. Fail if there are none."""
    values = [step[key] for step in ledger.select(Kind.STEP, "train", call)]
    expect(values, "training steps", "none", ledger)
    return values


def _frozen_part(judge: Judge) -> None:
    """Expect a part that starts in eval mode to be in it at every training step."""
    ledger = judge.run(replace(MATRIX["validation"], frozen_part=True, keeps_defaults=True))
    thawed = [step["modes"]["frozen part training"] for step in ledger.select(Kind.STEP, "train")]
    expect_sequence("the part's training mode at each step", [False] * len(plan(ledger).of("train")), thawed, ledger)
    require_validation(ledger)


def _sanity_randomness(judge: Judge) -> None:
    """Expect training to draw the same random numbers with a sanity check and without."""
    with_check = fit(SIZED, val=(VAL,), num_sanity_val_steps=2)
    ledger = judge.run(scenario("with_and_without_sanity_check", _FIT, with_check))
    _expect_sanity_check(ledger, 1)
    draws = [_in_training_steps(ledger, "random_draw", call) for call in (0, 1)]
    expect_sequence("the training steps to draw", draws[0], draws[1], ledger)


def expect_nothing_left(ledger: Ledger) -> None:
    """Expect the process's global settings to be as they were before the scenario."""
    left = ", ".join(f"{name} left {value}" for name, value in ledger.left_behind.items())
    expect(not left, "the process's settings as before the call", left, ledger)


def _global_state(judge: Judge) -> None:
    """Expect global settings to be put back after each kind of step, in each precision, with a fault or without."""
    steps_of(judge.run(MATRIX["sized"]))
    for name, call in _STEPPING.items():
        failing = replace(call, fault_at=Moment(f"module.{name}_step", 2))
        for plain in (scenario(name, call), scenario(f"fault_in_{name}", failing)):
            for precision in (None, "64-true", "bf16-mixed"):
                with suppress(Unsupported):
                    expect_nothing_left(judge.attempt(replace(plain, precision=precision)))


def _sigterm_handler(judge: Judge) -> None:
    """Expect the earlier SIGTERM handler to be back after a run that got the signal."""
    ledger = after_sigterm(judge)
    expect(ledger.outcomes[0].restored_handler, "the earlier handler afterwards", "the trainer's own", ledger)

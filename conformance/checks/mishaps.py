"""Pre-emption, damaged files and misnamed hooks lose nothing in silence. The ids belong to several families."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from conformance.judging.judge import Check, Judge, expect
from conformance.ledger import Kind, Ledger
from conformance.scenario import Moment
from conformance.scenario.matrix import SAVE, SIZED, fit, scenario
from spec import Level

_TERMINATED = scenario("terminated", replace(fit(SIZED), terminate_at=Moment("module.training_step", 2)))
_STRAY_METHODS = {"misspelt": "on_trian_start", "removed": "on_epoch_end"}


def checks() -> Iterator[Check]:
    reason = "SIGTERM ends a run after its batch, with a failing status, or a scheduler takes the run for finished."
    yield Check("errors/sigterm.status", Level.SHOULD, reason, _status)
    reason = "What was set up is torn down after SIGTERM, or resources leak."
    yield Check("errors/sigterm.teardown", Level.SHOULD, reason, _teardown)
    reason = "A run gives the SIGTERM handler back, or the program cannot be ended afterwards."
    yield Check("isolation/sigterm_handler", Level.SHOULD, reason, _handler)
    reason = "A damaged checkpoint is refused with an error that names the file, or wrong weights are trained on."
    for how in ("truncated", "flipped"):
        yield Check(f"resume/damaged.{how}", Level.SHOULD, reason, partial(_damaged, how))
    reason = "A method that looks like a hook and is never called draws a warning, or its code is skipped in silence."
    for kind, name in _STRAY_METHODS.items():
        yield Check(f"errors/{kind}_hook", Level.SHOULD, reason, partial(_stray, name))


def _terminated(judge: Judge) -> Ledger:
    ledger = judge.attempt(_TERMINATED)
    expect(ledger.select(Kind.FAULT), "the step that gets the signal to run", "it never did", ledger)
    return ledger


def _status(judge: Judge) -> None:
    ledger = _terminated(judge)
    updates, outcome = len(ledger.select(Kind.UPDATE)), ledger.outcomes[0]
    expect(updates == 2, "the run to end after the 2 updates that it had begun", f"{updates} updates", ledger)
    expect(outcome.fails_process, "a failing exit status", outcome.error or "a normal return", ledger)


def _teardown(judge: Judge) -> None:
    judge.require("module.teardown")
    ledger = _terminated(judge)
    count = len(ledger.entries("module.teardown"))
    expect(count == 1, "module.teardown once", f"{count} times", ledger)


def _handler(judge: Judge) -> None:
    ledger = _terminated(judge)
    expect(ledger.outcomes[0].restored_handler, "the earlier handler afterwards", "the trainer's own", ledger)


def _damaged(how: str, judge: Judge) -> None:
    resuming = replace(fit(SIZED), resume=True, damage=how)
    ledger = judge.attempt(scenario(f"resume_{how}", fit(SIZED, max_epochs=1), SAVE, resuming))
    saved = ledger.call == 2 and ledger.select(Kind.UPDATE, call=0)
    expect(saved, "the first fit to train and be saved", ledger.outcomes[ledger.call].error or "no update", ledger)
    error = ledger.outcomes[2].error or "a normal return"
    expect("saved.ckpt" in error, "an error that names saved.ckpt", error, ledger)


def _stray(name: str, judge: Judge) -> None:
    ledger = judge.attempt(scenario("stray_method", fit(SIZED, max_epochs=1), stray_method=name))
    told = [ledger.outcomes[0].error or "", *(each.name for each in ledger.select(Kind.NOTICE))]
    expect(any(name in each for each in told), f"`{name}` to be called, or named in a warning", "neither", ledger)

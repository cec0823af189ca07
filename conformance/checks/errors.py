"""A fault in a hook ends the run, reaches the caller, and leaves things in order."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from conformance.checks.fetch import expect_steps
from conformance.contract import Feature, Unsupported
from conformance.judging.coverage import USER_SITES, runs_of
from conformance.judging.judge import Check, Failure, Judge, expect, expect_sequence
from conformance.judging.plan import plan
from conformance.ledger import Ledger
from conformance.scenario import SPEC_STAGE, Moment, Scenario
from conformance.scenario.matrix import COVERAGE, MATRIX, SIZED, again, evaluate, fit, scenario
from conformance.trace import Kind
from spec import Hook, Level, Site

HEARD_ONCE = "Callbacks hear of a fault exactly once, which is their chance to save or report."
NO_OPEN_SPAN = "A fault leaves no profiler span open, or the next run's profile is wrong."
_FAULTY_SITES = [site for site in USER_SITES if not site.hook.event_driven]
# The scenario, the stage whose last loader breaks, and the batch that it breaks at.
_BROKEN_BATCHES = {
    **{name: (name, "train", 1) for name in ("sized", "unsized", "combined_cycled", "dataloader_iter")},
    **{name: (name, "test", 1) for name in ("test_sized", "test_unsized", "test_several")},
    **{name: (name, "val", 1) for name in ("validation", "sanity_check")},
    "predict_sized": ("predict_sized", "predict", 1),
    "unsized_first": ("unsized", "train", 0),
    "unsized_last": ("unsized", "train", 2),
}
_CORNERS = {
    "last_batch": (MATRIX["unsized"], Moment("module.training_step", 6)),
    "last_epoch_end": (MATRIX["sized"], Moment("module.on_train_epoch_end", 2)),
    "sanity_check": (MATRIX["sanity_check"], Moment("module.validation_step")),
    "second_loader": (MATRIX["several_validation_loaders"], Moment("module.validation_step", 3)),
    "accumulation": (MATRIX["accumulation"], Moment("module.training_step", 3)),
    "manual": (MATRIX["manual"], Moment("module.training_step", 2)),
    "dataloader_iter": (MATRIX["dataloader_iter"], Moment("module.training_step", 2)),
    "second_callback": (MATRIX["sized"], Moment("callback.on_train_batch_end", 2)),
}
_Problem = Callable[[Judge, Ledger], str | None]
"""Says what is wrong after a fault, if anything."""
_KINDS = {
    "no_message": ("An exception without a message", Level.MUST),
    "subclass": ("A user's subclass of a built-in exception", Level.MUST),
    # A trainer may add context by building the exception again from a message, which this one does not allow.
    "structured": ("An exception with a constructor of its own", Level.SHOULD),
}
# Those that trainers catch for purposes of their own, such as finding out whether a callback has a hook.
_BUILT_IN = ("AttributeError", "KeyError", "NotImplementedError", "ValueError", "FileNotFoundError")
# Where each kind of exception is raised.
_PLACES = ("module.training_step", "callback.on_train_batch_end", "callback.on_train_epoch_end")
_FAILED_SAVE = re.compile("planted in saving|fail|unable|could not|cannot", re.IGNORECASE)
_TERMINATED = scenario("terminated", replace(fit(SIZED), terminate_at=Moment("module.training_step", 2)))
_TERMINATIONS = {
    "mid_epoch": Moment("module.training_step", 2),
    "validation": Moment("module.validation_step"),
    "epoch_end": Moment("module.on_train_epoch_end"),
}
_STRAY_METHODS = {"misspelt": "on_trian_start", "removed": "on_epoch_end"}


def _check_of(site: Site) -> Check:
    """Return the check that an exception from this hook reaches the caller."""
    reason = "An exception from a hook ends the run and reaches the caller with its type and text, or is hidden."
    return Check(f"errors/{site}", site.hook.level, reason, partial(_propagates, site))


def checks() -> Iterator[Check]:
    yield from map(_check_of, _FAULTY_SITES)
    yield from _checks_after_any_fault()
    reason = "An exception while fetching reaches the caller, or a broken dataset looks like a short one."
    for name, (matrix_name, stage, number) in _BROKEN_BATCHES.items():
        yield Check(f"errors/dataset.{name}", Level.MUST, reason, partial(_dataset, matrix_name, stage, number))
    for name, (case, moment) in _CORNERS.items():
        reason = "A fault reaches the caller, and every callback once, wherever in a run it happens."
        faulty = replace(case, calls=(replace(case.calls[0], fault_at=moment),))
        yield Check(f"errors/during.{name}", Level.MUST, reason, partial(_corner, faulty))
    for kind, (what, level) in _KINDS.items():
        reason = f"{what} reaches the caller as that type, or the caller's `except` misses it."
        yield Check(f"errors/kind.{kind}", level, reason, partial(_kind, kind))
    reason = "A built-in exception from a hook is not taken for one that the trainer expects, or a bug is hidden."
    yield Check("errors/kind.built_in", Level.MUST, reason, _built_in)
    reason = "An exception keeps all its values, or the caller cannot tell what it was about."
    yield Check("errors/kind.two_values", Level.SHOULD, reason, _two_values)
    reason = "A save that fails raises or says so, or the run ends without the checkpoint that it was asked for."
    yield Check("errors/failed_save", Level.MUST, reason, _failed_save)
    reason = "A fault reaches the caller under the profiler too, or timing a run hides its bugs."
    yield Check("errors/profiled", Level.MUST, reason, _profiled)
    reason = "Ctrl-C reaches the caller or fails the process, or a script goes on with a half-trained model."
    yield Check("errors/interrupt", Level.SHOULD, reason, _interrupt)
    reason = "After a failed call the trainer works again, and nothing of the failed call is left in it."
    yield Check("errors/reusable", Level.SHOULD, reason, partial(_reusable, "test", 2))
    yield Check("errors/reusable.last_batch", Level.SHOULD, reason, partial(_reusable, "val", SIZED.batches))
    reason = "SIGTERM ends a run after its batch, with a failing status, or a scheduler takes the run for finished."
    yield Check("errors/sigterm.status", Level.SHOULD, reason, _sigterm_status)
    reason = "What was set up is torn down after SIGTERM, or resources leak."
    yield Check("errors/sigterm.teardown", Level.SHOULD, reason, _sigterm_teardown)
    reason = "After SIGTERM a run takes no further step, or it is killed before it has saved and cleaned up."
    for name, moment in _TERMINATIONS.items():
        yield Check(f"errors/terminated.{name}", Level.SHOULD, reason, partial(_ends_promptly, moment))
    reason = "A method that looks like a hook and is never called draws a warning, or its code is skipped in silence."
    for kind, name in _STRAY_METHODS.items():
        yield Check(f"errors/{kind}_hook", Level.SHOULD, reason, partial(_stray, name))


def _checks_after_any_fault() -> Iterator[Check]:
    """Yield the checks that give one verdict on faults in all hooks."""
    reason = "A `StopIteration` from a hook is an error, or a bug in the hook silently ends the epoch."
    yield Check("errors/stop_iteration", Level.MUST, reason, partial(_every_hook, _swallowed, fault="StopIteration"))
    unheard = partial(_not_once, "callback.on_exception")
    yield Check("errors/on_exception", Level.MUST, HEARD_ONCE, partial(_every_hook, unheard))
    reason = "What was set up is torn down after a fault, or resources leak."
    yield Check("errors/teardown", Level.SHOULD, reason, partial(_every_hook, _not_torn_down))
    reason = "A fault does not leave the module in eval mode, or it then trains wrongly."
    yield Check("errors/modes", Level.SHOULD, reason, partial(_every_hook, _modes_left_off))
    yield Check("errors/spans", Level.SHOULD, NO_OPEN_SPAN, partial(_every_hook, _open_spans, profiled=True))


def custom_checks(hook: Hook) -> Iterator[Check]:
    return (_check_of(Site(owner, hook)) for owner in hook.owners)


def _with_fault(judge: Judge, site: Site, fault: str = "error", profiled: bool = False) -> Ledger:
    """Return a run in which the hook raises, the first time that it is called."""
    sound = runs_of(judge, site)[0]
    index = sound.entries(site)[0].call
    calls = sound.scenario.calls
    faulty = replace(calls[index], fault_at=Moment(str(site)), fault=fault)
    ledger = judge.run(replace(sound.scenario, calls=(*calls[:index], faulty), profiled=profiled))
    expect(ledger.select(Kind.FAULT), f"{site} to run", "it never did", ledger)
    return ledger


def _propagates(site: Site, judge: Judge) -> None:
    """Expect an exception from the hook to end the run and reach the caller."""
    expect_raised(_with_fault(judge, site))


def expect_raised(ledger: Ledger) -> None:
    """Expect the call to end with the planted exception, and no step to follow it."""
    fault = ledger.select(Kind.FAULT)[0]
    outcome = ledger.outcomes[ledger.call]
    expect(outcome.raised_the_fault, f"the exception from {fault.name}", outcome.error or "a normal return", ledger)
    later = sum(step.at > fault.at for step in ledger.select(Kind.STEP))
    expect(not later, f"no step after the fault in {fault.name}", f"{later} steps", ledger)


def _raising(kind: str, site: str, judge: Judge) -> Ledger:
    """Return a fit in which the hook raises that kind of exception."""
    ledger = judge.run(scenario(f"{kind}_fault", replace(fit(SIZED), fault_at=Moment(site), fault=kind)))
    expect(ledger.select(Kind.FAULT), f"{site} to run", "it never did", ledger)
    return ledger


def _kind(kind: str, judge: Judge) -> None:
    """Expect that kind of exception to reach the caller from a step and from callbacks."""
    for site in filter(judge.has, _PLACES):
        expect_raised(_raising(kind, site, judge))


def _built_in(judge: Judge) -> None:
    """Expect each of the built-in exceptions to reach the caller with its type and its text."""
    for kind, site in product(_BUILT_IN, filter(judge.has, _PLACES)):
        ledger = _raising(kind, site, judge)
        error = ledger.outcomes[0].error or "a normal return"
        expect(error.startswith(kind) and "planted" in error, f"the {kind} from {site}", error, ledger)


def _two_values(judge: Judge) -> None:
    """Expect an exception with two arguments to keep the second."""
    for site in filter(judge.has, _PLACES):
        ledger = _raising("two_values", site, judge)
        error = ledger.outcomes[0].error or "a normal return"
        expect("its second value" in error, f"both values of the exception from {site}", error, ledger)


def _failed_save(judge: Judge) -> None:
    """Expect a save that fails to raise, or to be followed by a warning or a message that says so."""
    call = replace(fit(SIZED), save_at=Moment("callback.on_train_epoch_end"), save_fails=True)
    ledger = judge.attempt(scenario("failed_save", call))
    expect(ledger.select(Kind.SAVE), "the hook that saves to run", "it never did", ledger)
    if not (faults := ledger.select(Kind.FAULT)):
        raise Unsupported("The trainer saves without the model's `state_dict`, so the suite cannot make that fail.")
    is_told = any(_FAILED_SAVE.search(notice.name) for notice in ledger.select(Kind.NOTICE) if notice.at > faults[0].at)
    expect(ledger.outcomes[0].error or is_told, "an error, a warning or a message", "a silent, normal return", ledger)


def _profiled(judge: Judge) -> None:
    """Expect an exception from a step to reach the caller while the profiler is on."""
    for name in filter(judge.has, ("module.training_step", "module.validation_step")):
        site = next(site for site in _FAULTY_SITES if str(site) == name)
        expect_raised(_with_fault(judge, site, profiled=True))


def _interrupt(judge: Judge) -> None:
    """Expect a `KeyboardInterrupt` in a step to end the script with a failing status."""
    ledger = _raising("KeyboardInterrupt", _PLACES[0], judge)
    outcome = ledger.outcomes[0]
    expect(outcome.fails_process, "the interrupt, or a failing status", outcome.error or "a normal return", ledger)


def _corner(case: Scenario, judge: Judge) -> None:
    """Expect the scenario's fault to reach the caller, and each callback's `on_exception` once."""
    if Feature.SEVERAL_CALLBACKS in judge.capabilities.features:
        case = replace(case, callbacks=2)
    ledger = judge.run(case)
    expect(ledger.select(Kind.FAULT), "the fault to be raised", "its hook did not run that often", ledger)
    expect_raised(ledger)
    if judge.has("callback.on_exception"):
        told = [entry["host"] for entry in ledger.entries("callback.on_exception")]
        expect_sequence("`on_exception` on the callbacks", range(case.callbacks), told, ledger)


def _dataset(name: str, stage: str, number: int, judge: Judge) -> None:
    """Expect an exception from the dataset of the stage's last loader to reach the caller."""
    sound = MATRIX[name]
    call = sound.calls[0]
    *others, last = call.loaders(stage)
    broken: dict[str, Any] = {stage: (*others, replace(last, fails_at=number))}
    ledger = judge.attempt(replace(sound, calls=(replace(call, **broken),)))
    error = ledger.outcomes[0].error or "a normal return"
    expect("planted in the dataset" in error, "the exception from the dataset", error, ledger)


def _every_hook(problem: _Problem, judge: Judge, *, fault: str = "error", profiled: bool = False) -> None:
    """Plant a fault in each hook in turn, and fail if `problem` finds anything wrong after any of them.

    One verdict for all hooks: a trainer that gets this wrong has one cause, not one for each hook.
    """
    judged = 0
    problems = []
    for site in _FAULTY_SITES:
        try:
            runs_of(judge, site)
        except (Unsupported, Failure):
            continue  # The hook's own checks report that.
        ledger = _with_fault(judge, site, fault, profiled)
        judged += 1
        if found := problem(judge, ledger):
            problems.append((site, found, ledger))
    if not judged:
        raise Failure("a hook to plant a fault in", "none ran", COVERAGE["train"])
    if problems:
        site, found, ledger = problems[0]
        seen = f"it does not for {len(problems)} of {judged} hooks; after a fault in {site}, {found}"
        raise Failure("this to hold after a fault in any hook", seen, ledger.scenario)


def _is_in_a_run(ledger: Ledger) -> bool:
    """Return whether the fault came while a run was under way.

    A failed `save_checkpoint` between runs has no run to end, and teardown is the end already.
    """
    in_teardown = ledger.select(Kind.FAULT)[0].name.endswith(".teardown")
    return ledger.scenario.calls[-1].entry_point != "save_checkpoint" and not in_teardown


def _not_once(site: str, judge: Judge, ledger: Ledger) -> str | None:
    """Say how often the hook ran in the failed call, unless that was once."""
    judge.require(site)
    count = len(ledger.entries(site, ledger.call))
    if count != 1 and _is_in_a_run(ledger):
        return f"{site} ran {count} times"
    return None


def _not_torn_down(judge: Judge, ledger: Ledger) -> str | None:
    """Say how often `teardown` ran, unless that was once."""
    has_begun = ledger.entries("module.setup", ledger.call) or ledger.select(Kind.STEP, call=ledger.call)
    if judge.has("module.setup") and not has_begun:
        return None  # The fault came before anything was set up.
    return _not_once("module.teardown", judge, ledger)


def _swallowed(judge: Judge, ledger: Ledger) -> str | None:
    """Say so if the call hid the fault."""
    return None if ledger.outcomes[ledger.call].error else "the call returned normally"


def _modes_left_off(judge: Judge, ledger: Ledger) -> str | None:
    """Say which of training mode and grad mode the fault left off."""
    off = [name for name in ("training", "grad") if not ledger.outcomes[ledger.call].modes[name]]
    return f"{' and '.join(off)} mode stayed off" if off else None


def _open_spans(judge: Judge, ledger: Ledger) -> str | None:
    """Name a profiler span that the fault left open."""
    judge.require_spans()
    spans = list(ledger.spans())
    if not spans and ledger.select(Kind.STEP):
        return "the profiler had seen no span at all"
    return next((f"{name} stayed open" for name, _, stop in spans if stop is None), None)


def _reusable(stage: str, nth: int, judge: Judge) -> None:
    """Expect an evaluation to be whole after one that failed in its `nth` step, on the same trainer."""
    sound = evaluate(stage, SIZED)
    moment = Moment(f"module.{SPEC_STAGE[stage].step_name}", nth)
    calls = (replace(sound, fault_at=moment), replace(again(sound), despite_error=True))
    ledger = judge.run(scenario("after_a_fault", *calls))
    expect(ledger.select(Kind.FAULT), "the fault to be raised", "its hook never ran", ledger)
    expect_steps("the next call's steps", plan(ledger, sound).steps, ledger, call=1)


def after_sigterm(judge: Judge) -> Ledger:
    """Return a fit whose process gets SIGTERM in the second step."""
    ledger = judge.attempt(_TERMINATED)
    expect(ledger.select(Kind.FAULT), "the step that gets the signal to run", "it never did", ledger)
    return ledger


def _sigterm_status(judge: Judge) -> None:
    """Expect the run to finish the signalled batch, and then to end with a failing status."""
    ledger = after_sigterm(judge)
    updates = len(ledger.select(Kind.UPDATE))
    outcome = ledger.outcomes[0]
    expect(updates == 2, "the run to end after the 2 updates that it had begun", f"{updates} updates", ledger)
    expect(outcome.fails_process, "a failing exit status", outcome.error or "a normal return", ledger)


def _ends_promptly(moment: Moment, judge: Judge) -> None:
    """Expect no training step after SIGTERM. A trainer may finish the validation that it is in."""
    ledger = judge.attempt(scenario("terminated", replace(fit(SIZED, val=(SIZED,)), terminate_at=moment)))
    signals = ledger.select(Kind.FAULT)
    expect(signals, f"{moment.site} to run", "it never did", ledger)
    returned_at = ledger.entries(moment.site)[moment.nth - 1]["exit"]
    later = [step for step in ledger.select(Kind.STEP, "train") if step.at > returned_at]
    expect(not later, "no further training step", f"{len(later)} more", ledger)


def _sigterm_teardown(judge: Judge) -> None:
    """Expect `teardown` to run once after SIGTERM."""
    judge.require("module.teardown")
    ledger = after_sigterm(judge)
    count = len(ledger.entries("module.teardown"))
    expect(count == 1, "module.teardown once", f"{count} times", ledger)


def _stray(name: str, judge: Judge) -> None:
    """Expect a method that only looks like a hook to be called, or named in a warning or an error."""
    ledger = judge.attempt(scenario("stray_method", fit(SIZED, max_epochs=1), stray_method=name))
    told = [ledger.outcomes[0].error or "", *(notice.name for notice in ledger.select(Kind.NOTICE))]
    expect(any(name in text for text in told), f"`{name}` to be called, or named in a warning", "neither", ledger)

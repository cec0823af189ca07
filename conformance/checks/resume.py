"""A resumed run does what the uninterrupted run did after the checkpoint."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from conformance.checks import second_fit
from conformance.checks.checkpoints import expect_best
from conformance.contract import Feature, Unsupported
from conformance.judging.judge import Check, Failure, Judge, expect, expect_none, expect_sequence, steps_of
from conformance.judging.plan import plan
from conformance.judging.samplers import require_told_samplers
from conformance.ledger import Ledger
from conformance.rules import field_difference
from conformance.scenario import Call, Loader, Moment, Scenario
from conformance.scenario.builtins import Checkpointing
from conformance.scenario.matrix import COVERAGE, ENTRY_POINTS, SAVE, SIZED, again, evaluate, fit, scenario
from conformance.trace import Event, Kind
from spec import Level

_PLAIN = Loader(4)
_STATEFUL = Loader(4, stateful=True)
_VAL = (Loader(1),)
_BATCH_END = "callback.on_train_batch_end"
_EPOCH_END = "callback.on_train_epoch_end"


class _Tails(NamedTuple):
    """A stage's steps after the save, in the two runs that have to agree."""

    uninterrupted: list[Event]
    resumed: list[Event]


class _Aspect(NamedTuple):
    """One thing that has to carry over, wherever the run is saved."""

    level: Level
    reason: str
    compare: Callable[[Ledger], None]


def _interrupted(name: str, call: Call, site: str, nth: int, **options: Any) -> Scenario:
    """Build a scenario that saves in the `nth` call of a hook, and then resumes from there.

    The first call runs to its end, saving on the way, so it is also the run to compare with.
    """
    calls = (replace(call, save_at=Moment(site, nth)), replace(call, resume=True))
    return scenario(f"resume_{name}", *calls, **{"scheduler": "step", "uses_counters": True, **options})


def _continued(name: str, whole: Call, **first_settings: Any) -> Scenario:
    """Build a scenario that runs `whole`, then a shorter run with `first_settings`, and resumes from its end."""
    first = replace(whole, settings=replace(whole.settings, **first_settings))
    calls = (whole, first, SAVE, replace(whole, resume=True))
    return scenario(f"resume_{name}", *calls, scheduler="epoch", uses_counters=True)


_THREE_EPOCHS = fit(_PLAIN, val=_VAL, max_epochs=3)
_EVERY_OTHER_BATCH = fit(_PLAIN, val=_VAL, val_check_interval=2)
_RELOADING = fit(Loader(2), max_epochs=5, reload_dataloaders_every_n_epochs=3)
_AT_EPOCH_END = ("steps", "validation", "batches", "weights", "starts")

# Each position, with the aspects that a trainer has to get right there.
_POSITIONS: tuple[tuple[Scenario, tuple[str, ...]], ...] = (
    (_continued("after_fit", _THREE_EPOCHS, max_epochs=1), _AT_EPOCH_END),
    (_interrupted("epoch_end", _THREE_EPOCHS, _EPOCH_END, 1), (*_AT_EPOCH_END, "randomness")),
    (_interrupted("epoch_scheduler", _THREE_EPOCHS, _EPOCH_END, 1, scheduler="epoch"), ("weights",)),
    (_interrupted("accumulation", fit(Loader(3), accumulate_grad_batches=2), _EPOCH_END, 1), ("steps", "weights")),
    (
        _interrupted("validation_end", _THREE_EPOCHS, "callback.on_validation_end", 1),
        ("steps", "validation", "weights"),
    ),
    (_interrupted("last_batch", fit(_PLAIN), _BATCH_END, 4), ("steps", "weights")),
    (_interrupted("mid_epoch", fit(_PLAIN), _BATCH_END, 2), ("steps", "data_position", "randomness")),
    (_interrupted("in_window", fit(_STATEFUL, accumulate_grad_batches=2), _BATCH_END, 1), ("gradients",)),
    (_interrupted("logged", fit(_STATEFUL), _BATCH_END, 2, logs="batch numbers", logger=True), ("epoch_values",)),
    (_interrupted("second_epoch", fit(_PLAIN, max_epochs=3), _BATCH_END, 5), ("steps",)),
    (
        _interrupted("second_pass", fit(Loader(4, sized=False), max_epochs=3, max_steps=10), _BATCH_END, 6),
        ("data_position",),
    ),
    (_interrupted("limited", fit(_PLAIN, max_epochs=3, limit_train_batches=2), _EPOCH_END, 1), ("batches",)),
    (_interrupted("whole_windows", fit(_PLAIN, accumulate_grad_batches=2), _EPOCH_END, 1), ("weights",)),
    (_continued("third_epoch", fit(Loader(2), max_epochs=4), max_epochs=2), ("weights",)),
    (_interrupted("step_limit", fit(_PLAIN, max_steps=6), _BATCH_END, 2), ("steps",)),
    (_interrupted("before_validation", _EVERY_OTHER_BATCH, _BATCH_END, 2), ("steps", "pending_validation")),
    (_interrupted("after_validation", _EVERY_OTHER_BATCH, "callback.on_validation_end", 1), ("steps", "validation")),
    (_interrupted("stateful_loader", fit(_STATEFUL), _BATCH_END, 2), ("batches", "weights")),
    (
        _interrupted("estimated_steps", fit(_STATEFUL), _BATCH_END, 2, provider="module", reads_estimated_steps=True),
        ("batches",),
    ),
    (_interrupted("reload", _RELOADING, _EPOCH_END, 3, provider="module"), ("loaders",)),
    (_interrupted("unsized", fit(Loader(3, sized=False), val=_VAL), _EPOCH_END, 1), _AT_EPOCH_END),
    (_interrupted("manual", fit(_PLAIN), _EPOCH_END, 1, manual=True, scheduler=None), ("steps", "weights")),
    (_interrupted("between_windows", fit(_STATEFUL, accumulate_grad_batches=2), _BATCH_END, 2), ("steps", "weights")),
    (_interrupted("stateful_unsized", fit(Loader(4, sized=False, stateful=True)), _BATCH_END, 2), ("batches",)),
    (_interrupted("stateful_combined", fit(_STATEFUL, _STATEFUL), _BATCH_END, 2, combine="min_size"), ("batches",)),
    (_interrupted("stateful_second_epoch", fit(_STATEFUL, max_epochs=3), _BATCH_END, 6), ("batches",)),
    (
        _interrupted(
            "every_other_epoch", fit(Loader(2), val=_VAL, max_epochs=4, check_val_every_n_epoch=2), _EPOCH_END, 1
        ),
        ("validation",),
    ),
    (_continued("sampler", fit(Loader(2, epoch_sampler=True), max_epochs=4), max_epochs=2), ("sampler", "epoch_hooks")),
    (
        replace(
            _continued("plateau", fit(Loader(2), val=_VAL, max_epochs=5), max_epochs=2),
            logs="values",
            monitor="val_mean",
        ),
        ("weights",),
    ),
    (
        replace(
            _continued("logger", fit(Loader(3), accumulate_grad_batches=2), max_epochs=1), logs="values", logger=True
        ),
        ("logger_steps",),
    ),
)


def _within_features(case: Scenario, judge: Judge, *, needs_validation: bool) -> Scenario:
    """Return the scenario without the features that the trainer lacks, where they only add to what is compared."""
    declared = judge.capabilities
    calls = case.calls
    if not declared.resumes_within_epoch and any(map(_saves_within_epoch, calls)):
        raise Unsupported("The trainer resumes from the ends of epochs only.")
    schedulers: dict[Any, Feature] = {"step": Feature.STEP_SCHEDULERS, "epoch": Feature.EPOCH_SCHEDULERS}
    # Any scheduler that the trainer has will show whether a schedule carries over.
    choices = [case.scheduler, *schedulers] if case.scheduler else []
    scheduler = next((name for name in choices if schedulers[name] in declared.features), None)
    if not (needs_validation or case.monitor or Feature.VALIDATION in declared.features):
        calls = tuple(replace(call, val=()) for call in calls)
    counters = Feature.COUNTERS in declared.features
    return replace(case, calls=calls, scheduler=case.scheduler if case.monitor else scheduler, uses_counters=counters)


def _run(case: Scenario, judge: Judge, *, needs_validation: bool = False) -> Ledger:
    """Run as much of the scenario as the trainer supports."""
    fitted = _within_features(case, judge, needs_validation=needs_validation)
    try:
        return judge.run(fitted)
    except Unsupported:
        if fitted.monitor or not fitted.scheduler:
            raise
        return judge.run(replace(fitted, scheduler=None))  # The adapter may have declined the mix.


def _saves_within_epoch(call: Call) -> bool:
    """Return whether the call saves anywhere but at the end of an epoch."""
    return call.save_at is not None and (call.save_at.site == _BATCH_END or call.settings.val_check_interval != 1)


def _has_counters(ledger: Ledger) -> bool:
    """Return whether the trainer's epoch and step can be compared between the two runs."""
    return ledger.scenario.uses_counters and not ledger.capabilities.restarts_counters


def _steps(ledger: Ledger) -> None:
    """Expect the resumed run to take the remaining training steps, with the same indices and counters."""

    def place(step: Event) -> str:
        batch = "a batch" if step["batch_idx"] is None else f"batch {step['batch_idx']}"
        if not _has_counters(ledger):
            return batch
        return f"epoch {step['counters'][0]} {batch} at step {step['counters'][1]}"

    _expect_same("the training steps", "train", place, ledger)


def _validation(ledger: Ledger) -> None:
    """Expect the resumed run to validate after the same training steps as the uninterrupted one."""
    whole, resumed = _tails(ledger, "val")
    trained = _tails(ledger, "train").uninterrupted
    skipped = len(ledger.select(Kind.STEP, "train", 0)) - len(trained)

    def place(step: Event) -> int:
        if _has_counters(ledger):
            return int(step["counters"][1])
        before = sum(other.at < step.at for other in ledger.select(Kind.STEP, "train", step.call))
        return before + skipped * (step.call > 0)

    saved_at = ledger.scenario.calls[0].save_at
    follows = saved_at and saved_at.site == _EPOCH_END and not ledger.capabilities.validates_before_epoch_end
    if follows or ledger.select(Kind.SAVE)[0].data.get("deferred"):
        # A validation follows the hook, and the trainer may save on either side of it.
        later = [step for step in whole if step.at > trained[0].at]
        if len(resumed) <= len(later):
            whole = later
    expect_sequence("validation at the steps", list(map(place, whole)), list(map(place, resumed)), ledger)


def _epochs_left(ledger: Ledger) -> int:
    """Return how many epochs have steps after the save."""
    return len({step.epoch for step in plan(ledger).of("train")[-len(_tails(ledger, "train").uninterrupted) :]})


def _tails(ledger: Ledger, stage: str) -> _Tails:
    """Return a stage's steps after the save, in the uninterrupted run and in the resumed one."""
    saves = ledger.select(Kind.SAVE)
    expect(saves, "the hook that saves to run", "it never did", ledger)
    calls = ledger.scenario.calls
    save = saves[0]
    # A save between calls belongs to the fit before it.
    saving_call = save.call - (calls[save.call].entry_point == "save_checkpoint")
    before = sum(step.at < save.at for step in ledger.select(Kind.STEP, stage, saving_call))
    tail = ledger.select(Kind.STEP, stage, 0)[before:]
    expect(tail, f"{stage} steps after the save", "none", ledger)
    return _Tails(tail, ledger.select(Kind.STEP, stage, len(calls) - 1))


def _expect_same(what: str, stage: str, view: Callable[[Event], object], ledger: Ledger) -> None:
    """Expect `view` to show the same of each step after the save, in both runs."""
    uninterrupted, resumed = _tails(ledger, stage)
    expect_sequence(what, list(map(view, uninterrupted)), list(map(view, resumed)), ledger)


def _weights(ledger: Ledger) -> None:
    """Expect both runs to have the same weights and rate at each step after the save, and to end alike."""
    # A trainer's own optimizer shows its rate in the weights alone.
    has_rates = all(step["learning_rate"] is not None for step in ledger.select(Kind.STEP, "train"))
    expected, seen = (
        [{"rate": step["learning_rate"] if has_rates else None, "weights": step["weights"]} for step in steps]
        for steps in _tails(ledger, "train")
    )
    expect_none(field_difference("step {} after resuming", expected, seen), ledger)
    final = [ledger.outcomes[index].weights for index in (0, len(ledger.scenario.calls) - 1)]
    expect_sequence("the final weights", final[0], final[1], ledger)


def _starts(ledger: Ledger) -> None:
    """Expect the resumed run to start its loader once for each epoch that is left."""
    epochs = _epochs_left(ledger)
    starts = len(ledger.select(Kind.ITER, "train", len(ledger.scenario.calls) - 1))
    # A trainer whose epochs are not its passes may go through the earlier ones again, to find its place.
    most = epochs if ledger.capabilities.restarts_limited_loader else ledger.scenario.calls[-1].settings.max_epochs
    expect(epochs <= starts <= most, f"{epochs} `iter()` calls on the training loader after resuming", starts, ledger)


def _sampler(ledger: Ledger) -> None:
    """Expect each resumed batch to be drawn while the sampler is at that batch's epoch."""

    def told(step: Event) -> object:
        pulls = ledger.select(Kind.PULL, "train", step.call)
        drawn = max((pull.at for pull in pulls if pull.at < step.at and pull["batch"] in step["batches"]), default=-1)
        epochs = [event["epoch"] for event in ledger.select(Kind.SET_EPOCH, "train", step.call) if event.at < drawn]
        return epochs[-1] if epochs else None

    whole, resumed = _tails(ledger, "train")
    first = ledger.capabilities.first_sampler_epoch
    expected = [first + step.epoch for step in plan(ledger).of("train")[-len(whole) :]]
    expect_sequence("batches drawn with the sampler at the epochs", expected, list(map(told, resumed)), ledger)


def _epoch_hooks(ledger: Ledger) -> None:
    """Expect the resumed run to start and end each epoch that is left, and no other."""
    epochs = _epochs_left(ledger)
    pair = ["callback.on_train_epoch_start", _EPOCH_END]
    seen = [entry.name for entry in ledger.select(Kind.ENTER, call=ledger.call) if entry.name in pair]
    expect_sequence("the epoch hooks", pair * epochs, seen, ledger)


def _logger_steps(ledger: Ledger) -> None:
    """Expect the shorter run and its resumption together to log at the steps of the whole run."""
    whole, first, resumed = (
        [row["step"] for row in ledger.select(Kind.ROW, call=call) if "train_now" in row["metrics"]]
        for call in (0, 1, ledger.call)
    )
    expect(whole, "rows at the logger", "none", ledger)
    expect_sequence("rows at the steps", whole, first + resumed, ledger)


def _epoch_values(ledger: Ledger) -> None:
    """Expect the resumed run to log the epoch means of the uninterrupted one."""
    whole, resumed = (
        [row["metrics"]["number"] for row in ledger.select(Kind.ROW, call=call) if "number" in row["metrics"]]
        for call in (0, 1)
    )
    expect(whole, "epoch values at the logger", "none", ledger)
    expect_sequence("each epoch's mean", whole, resumed, ledger)


_BATCHES = partial(_expect_same, "steps on", "train", lambda step: "+".join(map(str, step["batches"])))
_ASPECTS: dict[str, _Aspect] = {
    "steps": _Aspect(
        Level.MUST,
        "A resumed run goes on at the next batch with the same counters, or steps are repeated or lost.",
        _steps,
    ),
    "validation": _Aspect(
        Level.MUST,
        "A resumed run validates where the uninterrupted one would, or monitors see extra or missing results.",
        _validation,
    ),
    "pending_validation": _Aspect(
        Level.SHOULD,
        "A validation that was due when the checkpoint was saved runs on resuming, or monitors miss a result.",
        _validation,
    ),
    "batches": _Aspect(
        Level.MUST,
        "A resumed run trains on the batches that were still to come, or data is repeated and skipped.",
        _BATCHES,
    ),
    "data_position": _Aspect(
        Level.MUST,
        "Inside an epoch, even a loader without state goes on from its position, or data is repeated and skipped.",
        _BATCHES,
    ),
    "weights": _Aspect(
        Level.MUST,
        "Weights, optimizer state and schedules carry over, so a resumed run ends where the uninterrupted one does.",
        _weights,
    ),
    "randomness": _Aspect(
        Level.SHOULD,
        "The random generators carry over, or shuffling and dropout make a resumed run another run.",
        partial(_expect_same, "the steps to draw", "train", lambda step: step["random_draw"]),
    ),
    "gradients": _Aspect(
        Level.SHOULD,
        "The gradients of an open accumulation window carry over, or its batches are lost.",
        _weights,
    ),
    "epoch_values": _Aspect(
        Level.SHOULD,
        "An epoch's value covers its steps from before the checkpoint too, or it is that of a part.",
        _epoch_values,
    ),
    "starts": _Aspect(
        Level.MUST, "Resuming starts the loader once for each epoch, since each start forks workers.", _starts
    ),
    "sampler": _Aspect(
        Level.MUST,
        "A resumed run tells the sampler its epoch, or it repeats the first one's order.",
        _sampler,
    ),
    "epoch_hooks": _Aspect(
        Level.MUST,
        "A resumed run starts and ends just the epochs that are left, or epoch hooks act twice or not at all.",
        _epoch_hooks,
    ),
    "logger_steps": _Aspect(
        Level.MUST,
        "A resumed run logs on from its step, or it overwrites its own curves.",
        _logger_steps,
    ),
    "loaders": _Aspect(
        Level.MUST,
        "A reload that is due when the run resumes takes place, or an epoch trains on stale data.",
        partial(_expect_same, "batches from loaders built in the epochs", "train", lambda step: step["made_at"][0]),
    ),
}


def _judge_aspect(aspect: Callable[[Ledger], None], case: Scenario, judge: Judge) -> None:
    """Run the scenario as the aspect needs it, and compare the two runs in that aspect."""
    if aspect is _epoch_hooks:
        judge.require("callback.on_train_epoch_start", _EPOCH_END)
        case = replace(case, calls=tuple(replace(call, train=(Loader(2),) * len(call.train)) for call in case.calls))
    if aspect is _sampler:
        case = require_told_samplers(case, judge)
    ledger = _run(case, judge, needs_validation=aspect is _validation)
    if aspect is _weights and case.name == "resume_accumulation" and not judge.capabilities.closes_window_at_epoch_end:
        raise Unsupported("A window is open at this epoch's end, which `resume/gradients.at_epoch_end` judges.")
    aspect(ledger)


def _step_counter(judge: Judge) -> None:
    """Expect the step counter to go on after resuming, even where the adapter says that it restarts."""
    judge.require_feature(Feature.COUNTERS)
    ledger = _run(_interrupted("epoch_end", _THREE_EPOCHS, _EPOCH_END, 1), judge)
    _expect_same("the step counter at", "train", lambda step: step["counters"][1], ledger)


def _open_window(judge: Judge) -> None:
    """Expect the gradients of a window that is open at the end of an epoch to carry over.

    Blame lost gradients only if the run resumes rightly where no window is open.
    """
    is_open = _interrupted("accumulation", fit(Loader(3), accumulate_grad_batches=2), _EPOCH_END, 1)
    is_closed = _interrupted("whole_windows", fit(_PLAIN, accumulate_grad_batches=2), _EPOCH_END, 1)
    for scheduler in (is_open.scheduler, None):  # A schedule that resumes wrongly must not hide the gradients.
        ledger = _run(replace(is_open, scheduler=scheduler), judge)
        steps_of(ledger, "train")
        if _has_same_weights(ledger) or _has_same_weights(_run(replace(is_closed, scheduler=scheduler), judge)):
            _weights(ledger)
            return
    raise Unsupported("The weights differ where no window is open too, which `resume/weights.whole_windows` judges.")


def _has_same_weights(ledger: Ledger) -> bool:
    """Return whether `_weights` passes."""
    try:
        _weights(ledger)
    except Failure:
        return False
    return True


def _after_the_end(call: Call, judge: Judge) -> tuple[Ledger, int, bool]:
    """Resume a run that has finished.

    Return the ledger, the steps after resuming, and whether those are a new run, as in a second fit of one trainer.
    """
    ledger = judge.attempt(scenario("resume_finished", call, SAVE, replace(call, resume=True)))
    # Any error but a refusal to train further fails the check, which `judge.run` sees to.
    if ledger.call < 2 or not second_fit.is_refusal(ledger.outcomes[2].error):
        judge.run(ledger.scenario)
    expect(ledger.select(Kind.STEP, "train", 0), "the first fit to train", "no steps", ledger)
    whole, steps = (len(ledger.select(Kind.STEP, "train", index)) for index in (0, 2))
    return ledger, steps, steps == whole and second_fit.starts_anew(judge)


def _nothing_left(call: Call, judge: Judge) -> None:
    """Expect no training step after resuming a finished run."""
    ledger, steps, is_new_run = _after_the_end(call, judge)
    if is_new_run:
        raise Unsupported("A finished trainer starts anew, which `resume/finished.anew` judges.")
    expect(not steps, "no training step after resuming", f"{steps} steps", ledger)


def _no_new_run(judge: Judge) -> None:
    """Expect resuming a finished run not to train it all again."""
    ledger, steps, is_new_run = _after_the_end(fit(_PLAIN), judge)
    expect(not is_new_run, "no training step after resuming", f"all {steps} again", ledger)


def _evaluation(stage: str, judge: Judge) -> None:
    """Expect each step of an evaluation from a checkpoint to have the saved weights."""
    calls = (fit(_PLAIN, max_epochs=1), SAVE, replace(evaluate(stage, Loader(2)), resume=True))
    ledger = judge.run(scenario(f"{stage}_from_checkpoint", *calls))
    expect(ledger.select(Kind.UPDATE), "the first fit to train", "no update", ledger)
    seen = [step["weights"] for step in ledger.select(Kind.STEP, stage, 2)]
    expect_sequence("steps with the saved weights", [ledger.outcomes[0].weights] * 2, seen, ledger)


def _fit_after_evaluation(judge: Judge) -> None:
    """Expect a fit to start from the weights that the evaluation before it loaded."""
    later = fit(_PLAIN, val=_VAL)
    loading = replace(evaluate("val", *_VAL), settings=later.settings, resume=True)
    ledger = judge.run(scenario("fit_after_loading", fit(_PLAIN, max_epochs=1), SAVE, loading, again(later)))
    first = [step["weights"] for step in ledger.select(Kind.STEP, "train", 3)[:1]]
    expect_sequence("the fit to start from the loaded weights", [ledger.outcomes[0].weights], first, ledger)


def _twice(site: str, judge: Judge) -> None:
    """Expect a run that is resumed twice to take only the steps that are left.

    The run is resumed after its first epoch, and again from the first time that the hook runs after that.
    """
    call = fit(SIZED, max_epochs=3)
    calls = (replace(call, save_at=Moment(_EPOCH_END)), replace(call, resume=True, save_at=Moment(site)))
    case = _within_features(scenario("resume_twice", *calls, replace(call, resume=True)), judge, needs_validation=False)
    ledger = judge.attempt(case)
    if (ledger.outcomes[ledger.call].error or "").startswith("FileExistsError"):
        raise Unsupported("The trainer does not save over the checkpoint that it resumed from.")
    whole, last = (judge.run(case).select(Kind.STEP, "train", index) for index in (0, 2))
    expect(whole, "training steps", "none", ledger)
    if site == _EPOCH_END:
        expected, seen = ([step["weights"] for step in steps] for steps in (whole[-SIZED.batches :], last))
        expect_sequence("the last epoch alone, with the weights", expected, seen, ledger)
    else:  # Where in that epoch it goes on is for the checks of one resumption.
        left = range(SIZED.batches, 2 * SIZED.batches + 1)
        expect(len(last) in left, f"at most the {left[-1]} steps of the last two epochs", f"{len(last)} steps", ledger)


def _best_checkpoint(judge: Judge) -> None:
    """Expect the best checkpoint from before resuming to stay the best.

    The first run's last epoch has the best score of all.
    """
    first, whole = (fit(Loader(2), val=_VAL, max_epochs=epochs) for epochs in (4, 6))
    expect_best(scenario("resume_best", first, SAVE, replace(whole, resume=True), checkpointing=Checkpointing()), judge)


def _callback_states(judge: Judge) -> None:
    """Expect each of three callbacks of one class to get its own state back."""
    judge.require("callback.state_dict", "callback.load_state_dict")
    ledger = judge.run(replace(COVERAGE["checkpoint"], callbacks=3))
    seen = [(entry["host"], entry["arguments"]["state_dict"]) for entry in ledger.entries("callback.load_state_dict")]
    expect_sequence("(callback, whose state it got)", [(host, f"callback{host}") for host in range(3)], seen, ledger)


def _own_checkpoint(judge: Judge) -> None:
    """Expect resuming to load the weights without the adapter's bridges."""
    ledger = judge.run(replace(COVERAGE["checkpoint"], bridged=False))
    first = [step["weights"] for step in ledger.select(Kind.STEP, "train", 2)[:1]]
    expect_sequence("the resumed run to start from", [ledger.outcomes[0].weights], first, ledger)


def _after_damage(how: str, judge: Judge) -> Ledger:
    """Return a run that resumes from a checkpoint which was damaged in that way."""
    resuming = replace(fit(SIZED), resume=True, damage=how)
    ledger = judge.attempt(scenario(f"resume_{how}", fit(SIZED, max_epochs=1), SAVE, resuming))
    saved = ledger.call == 2 and ledger.select(Kind.UPDATE, call=0)
    expect(saved, "the first fit to train and be saved", ledger.outcomes[ledger.call].error or "no update", ledger)
    return ledger


def _damaged(how: str, judge: Judge) -> None:
    """Expect an error that names the damaged file."""
    ledger = _after_damage(how, judge)
    error = ledger.outcomes[2].error or "a normal return"
    names = ledger.select(Kind.FAULT)[0]["names"]
    expect(any(name in error for name in names), f"an error that names {names[0]}", error, ledger)


def _weights_missing(judge: Judge) -> None:
    """Expect a checkpoint without its weights not to be resumed on untrained ones.

    A trainer may refuse, begin again as if there were no checkpoint, or find another copy.
    """
    ledger = _after_damage("missing", judge)
    steps = [step["weights"] for step in ledger.select(Kind.STEP, "train", 2)]
    is_sound = len(steps) == 2 * SIZED.batches or steps[:1] == [ledger.outcomes[0].weights]
    seen = f"{len(steps)} steps, without the saved weights"
    expect(ledger.outcomes[2].error or is_sound, "an error, or both epochs from the start", seen, ledger)


def checks() -> Iterator[Check]:
    for name, call in (("epochs", fit(_PLAIN)), ("steps", fit(_PLAIN, max_steps=6))):
        reason = "Resuming a run that has reached its limit trains no further, or a restarted job changes its result."
        yield Check(f"resume/finished.{name}", Level.MUST, reason, partial(_nothing_left, call))
    reason = "A trainer that starts anew once it has finished does not do so on resuming, or a job trains twice."
    yield Check("resume/finished.anew", Level.SHOULD, reason, _no_new_run)
    for stage, name in ENTRY_POINTS.items():
        reason = "Evaluation from a checkpoint uses its weights, or the scores are those of another model."
        yield Check(f"resume/evaluation.{name}", Level.MUST, reason, partial(_evaluation, stage))
    reason = "A `fit` goes on from the weights that an evaluation has loaded, or it silently trains from scratch."
    yield Check("resume/evaluation.then_fit", Level.MUST, reason, _fit_after_evaluation)
    reason = "A resumed run's own checkpoints hold its true position, or a second interruption repeats or loses epochs."
    for name, site in (("epoch_end", _EPOCH_END), ("mid_epoch", _BATCH_END)):
        yield Check(f"resume/twice.{name}", Level.MUST, reason, partial(_twice, site))
    reason = "A resumed run remembers the best score so far, or a worse model takes the best checkpoint's place."
    yield Check("resume/best_checkpoint", Level.MUST, reason, _best_checkpoint)
    reason = "Each callback gets its own state back, or it goes on from another's or from none."
    yield Check("resume/callback_states", Level.MUST, reason, _callback_states)
    for case, aspects in _POSITIONS:
        for name in aspects:
            level, reason, aspect = _ASPECTS[name]
            yield Check(
                f"resume/{name}.{case.name.removeprefix('resume_')}",
                level,
                reason,
                partial(_judge_aspect, aspect, case),
            )
    yield Check("resume/gradients.at_epoch_end", Level.SHOULD, _ASPECTS["gradients"].reason, _open_window)
    reason = "Even a step counter that restarts with each fit goes on after resuming, or curves overwrite each other."
    yield Check("resume/step_counter", Level.SHOULD, reason, _step_counter)
    reason = "A trainer loads its own checkpoint on the installed torch, with no workaround, or no run can be resumed."
    yield Check("resume/own_checkpoint", Level.MUST, reason, _own_checkpoint)
    yield from second_fit.checks()
    reason = "A damaged checkpoint is refused with an error that names the file, or wrong weights are trained on."
    for how in ("truncated", "flipped"):
        yield Check(f"resume/damaged.{how}", Level.SHOULD, reason, partial(_damaged, how))
    reason = "A checkpoint that has lost its weights is not resumed, or epochs are skipped on an untrained model."
    yield Check("resume/damaged.missing", Level.MUST, reason, _weights_missing)

"""The trainer's own checkpointing keeps the right files, and says true things about them."""

import math
import re
import string
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Literal, NoReturn

from conformance.contract import Unsupported
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.judging.occasions import require_validation
from conformance.judging.plan import plan
from conformance.judging.readings import readings
from conformance.ledger import Ledger
from conformance.scenario import Call, Loader, Moment, Scenario
from conformance.scenario.builtins import Checkpointing, built_in, score
from conformance.scenario.idioms import Idioms
from conformance.scenario.matrix import again, evaluate, fit, scenario
from conformance.trace import Event, Kind
from spec import Level

_ONE = (Loader(1),)
_FIT = fit(Loader(2), val=_ONE, max_epochs=6)
_SHORT = fit(Loader(2), val=_ONE, max_epochs=3)
_UNVALIDATED = fit(Loader(3), max_epochs=3)
_EVERY_THIRD = fit(Loader(12), val=_ONE, max_epochs=1, val_check_interval=3)
_CRASHING = replace(_FIT, fault_at=Moment("module.training_step", 10))
_FROM_LAST = replace(_FIT, resume_from="last", despite_error=True)


def _saving(name: str, *calls: Call, **options: Any) -> Scenario:
    """Build a scenario in which the trainer saves by itself, with `options` as its `Checkpointing`."""
    return scenario(name, *calls, checkpointing=Checkpointing(**options))


# These three serve the checks of the last checkpoint too.
_TOP_THREE = _saving("top_three", _FIT, save_top_k=3, save_last=True)
_RESUMED = _saving("resumed", _SHORT, _FROM_LAST, save_top_k=2, mode="max", save_last=True)
_ON_RANKS = replace(
    _saving("ranks", fit(Loader(4), val=(Loader(2),), max_epochs=6), save_top_k=2, save_last=True), ranks=2
)
# Files are kept by the score that validation logs.
_RANKED = (
    _saving("lowest", _FIT),
    _saving("highest", _FIT, mode="max", save_top_k=2),
    _TOP_THREE,
    _saving("sanity_check", fit(Loader(2), val=_ONE, num_sanity_val_steps=1)),
    _saving("within_epochs", _EVERY_THIRD, save_top_k=2),
    _saving("every_n_steps", _EVERY_THIRD, every_n_train_steps=3, mode="max"),
    _saving("every_n_epochs", _FIT, every_n_epochs=3, save_top_k=2),
    _saving("sparse_validation", fit(Loader(2), val=_ONE, max_epochs=5, check_val_every_n_epoch=2), save_top_k=-1),
    _RESUMED,
    _saving("after_a_crash", _CRASHING, _FROM_LAST, save_top_k=2, save_last=True),
    _saving("after_validate", replace(evaluate("val", *_ONE), settings=_SHORT.settings), again(_SHORT), save_top_k=-1),
    _saving("weights_only", _FIT, save_top_k=2, save_weights_only=True),
    _saving("named_epoch", _FIT, monitor="epoch", save_top_k=2),
    _saving("named_step", _FIT, monitor="step", filename="{epoch}", mode="max"),
    _saving("at_validation_end", _SHORT, _FROM_LAST, save_top_k=2, save_last=True, save_on_train_epoch_end=False),
    _saving("last_apart", fit(Loader(2), val=_ONE, max_epochs=4), _FROM_LAST, last_apart=True),
    _saving("from_best", _SHORT, replace(_FIT, resume_from="best"), save_top_k=2),
    _saving("step_limit", fit(Loader(4), val=_ONE, max_epochs=-1, max_steps=10), save_top_k=2),
    _saving("background", _FIT, save_top_k=2, background=True),
    _saving(
        "background_after_validate",
        replace(evaluate("val", *_ONE), settings=_FIT.settings),
        again(_FIT),
        background=True,
    ),
    replace(_saving("from_module", _SHORT, _FROM_LAST, save_top_k=2, save_last=True), callbacks_from_module=True),
    _saving("default_folder", _SHORT, save_top_k=2, default_folder=True),
    replace(_saving("logger_folder", _SHORT, save_top_k=2, default_folder=True), file_logger=True),
    replace(_saving("logger_without_folder", _SHORT, save_top_k=2, default_folder=True), logger=True),
    _saving("verbose", _SHORT, verbose=True),
    _saving(
        "steps_at_validation",
        fit(Loader(2), val=_ONE, max_epochs=4),
        every_n_train_steps=2,
        save_on_train_epoch_end=False,
        save_top_k=2,
    ),
    replace(_saving("nan_first", _SHORT), diverges_at=2),
    replace(_saving("nan_later", _FIT, mode="max", save_top_k=2), diverges_at=4),
    _ON_RANKS,
)
_UNRANKED = (
    _saving("latest", _UNVALIDATED, monitor=None),
    _saving("each_epoch", _UNVALIDATED, monitor=None, save_top_k=-1),
    _saving("steps", _UNVALIDATED, monitor=None, save_top_k=-1, every_n_train_steps=2),
    _saving("windows", fit(Loader(6), accumulate_grad_batches=2), monitor=None, save_top_k=-1, every_n_train_steps=2),
    _saving("one_name", _FIT, filename="model", save_top_k=3),
    _saving("by_step", _UNVALIDATED, monitor="step", by_counter=True, mode="max", save_top_k=2, every_n_train_steps=2),
    _saving("by_epoch", _FIT, monitor="epoch", by_counter=True, mode="max", save_top_k=2),
    _saving("home", _UNVALIDATED, monitor=None, in_home=True),
    _saving("every_other_epoch", fit(Loader(2), max_epochs=5), monitor=None, save_top_k=-1, every_n_epochs=2),
    replace(_saving("manual_steps", _UNVALIDATED, monitor=None, save_top_k=-1, every_n_train_steps=2), manual=True),
    _saving("background_steps", _UNVALIDATED, monitor=None, save_top_k=-1, every_n_train_steps=2, background=True),
)
_LAST = (
    _TOP_THREE,
    _saving("alone", _SHORT, monitor=None, save_top_k=0, save_last=True),
    _saving("steps", _UNVALIDATED, monitor=None, every_n_train_steps=2, save_last=True),
    _saving("no_validation", _UNVALIDATED, monitor=None, save_on_train_epoch_end=False, save_last=True),
    _saving("link", _FIT, save_last="link"),
    _saving("link_to_latest", _SHORT, monitor=None, save_top_k=-1, save_last="link"),
    _saving("link_alone", _SHORT, monitor=None, save_top_k=0, save_last="link"),
    _saving("link_resumed", _SHORT, _FROM_LAST, save_top_k=-1, save_last="link"),
    _RESUMED,
    _saving("after_validation", _SHORT, monitor=None, save_on_train_epoch_end=False, save_last=True),
    _saving("link_to_one_name", _SHORT, monitor=None, filename="model", save_last="link"),
    _saving("background", _SHORT, monitor=None, save_last=True, background=True),
    _saving("background_resumed", _SHORT, _FROM_LAST, save_top_k=-1, save_last=True, background=True),
    _ON_RANKS,
    replace(_saving("manual_steps", _UNVALIDATED, monitor=None, every_n_train_steps=2, save_last=True), manual=True),
)
_LATEST = (
    _saving("past_the_best", _FIT, save_last=True),
    _saving("within_epochs", _EVERY_THIRD, mode="max", save_last=True),
    _saving("after_a_crash", replace(_FIT, fault_at=Moment("module.training_step", 5)), save_last=True),
    _saving("second_run_apart", _SHORT, fit(Loader(2), val=_ONE), save_top_k=-1, save_last=True),
    _saving("all_kept", _SHORT, save_top_k=-1, save_last=True),
    _saving(
        "second_run", _SHORT, fit(Loader(2), val=_ONE), save_top_k=-1, save_last=True, enable_version_counter=False
    ),
)
_NAMED = (
    _saving("counters", _SHORT, save_top_k=-1, filename="{epoch}-{step}"),
    _saving("metrics", _SHORT, save_top_k=-1, filename="{score:.1f}-{score_doubled:.1f}"),
    _saving("dotted", _SHORT, monitor="val.score", filename="{val.score:.1f}"),
    _saving("bare", _SHORT, save_top_k=-1, filename="{step}-{score:.1f}", auto_insert_metric_name=False),
    _saving("fixed", fit(Loader(2), val=_ONE, max_epochs=4), filename="model", monitor=None),
)
# The second call of each must leave the first one's files alone.
_EARLIER_FILES = (
    _saving("new_folder", _SHORT, replace(_FROM_LAST, subfolder="second"), save_last=True),
    _saving("new_folder_unranked", _SHORT, replace(_FROM_LAST, subfolder="second"), monitor=None, save_last=True),
    _saving("another_run", _SHORT, _FIT),
    _saving("another_runs_last", _SHORT, fit(Loader(2), val=_ONE), save_top_k=-1, save_last=True),
    _saving("evaluation", _SHORT, again(evaluate("val", *_ONE)), save_last=True),
)
_FAULTS = {
    "training": Moment("module.training_step", 4),
    "validation": Moment("module.validation_step", 2),
    "epoch_start": Moment("module.on_train_epoch_start", 2),
}

KEPT = "The checkpoints that are kept are those that the settings ask for, or the best model is deleted or never saved."
BEST = "The checkpoint that is called best has the best score, and that score is its own, or the wrong model is used."
LAST = "The last checkpoint exists and is no older than any other, or a restarted job loses its progress."


def checks() -> Iterator[Check]:
    for case in (*_RANKED, *_UNRANKED):
        if case.name != "every_n_steps":  # Which is kept follows from which is best.
            yield Check(f"checkpoints/kept.{case.name}", Level.MUST, KEPT, partial(expect_kept, case))
    for case in _RANKED:
        yield Check(f"checkpoints/best.{case.name}", Level.MUST, BEST, partial(expect_best, case))
    for case in _LAST:
        yield Check(f"checkpoints/last.{case.name}", Level.MUST, LAST, partial(expect_last, case))
    reason = "The last checkpoint is from the latest validation, good or bad, or a restarted job loses what came since."
    for case in _LATEST:
        yield Check(f"checkpoints/latest.{case.name}", Level.MUST, reason, partial(_latest, case))
    reason = "A checkpoint that is due by time is saved under manual optimization too, or such a job has none."
    yield Check("checkpoints/by_time.manual", Level.MUST, reason, partial(_by_time, 1, manual=True))
    reason = "A write that fails in the background ends the run with its error, or the job seems to have checkpoints."
    yield Check("checkpoints/background_failure", Level.MUST, reason, _background_failure)
    reason = "A monitor that is never logged draws an error or a warning, or the run ends with no best checkpoint."
    for name, call in (("validated", _SHORT), ("unvalidated", _UNVALIDATED)):
        yield Check(f"checkpoints/missing_monitor.{name}", Level.MUST, reason, partial(_missing_monitor, call))
    reason = "An exported ranking has the true score of each kept file, or a script picks the wrong one."
    yield Check("checkpoints/exported", Level.MUST, reason, _exported)
    reason = "A checkpoint's name holds its own counters and metrics, or people and scripts pick the wrong file."
    for case in _NAMED:
        yield Check(f"checkpoints/names.{case.name}", Level.MUST, reason, partial(_names, case))
    reason = "A call leaves alone the checkpoints of another folder or run, or finished work is deleted."
    for case in _EARLIER_FILES:
        yield Check(f"checkpoints/untouched.{case.name}", Level.MUST, reason, partial(_untouched, case))
    reason = "Evaluating the best or the last checkpoint uses that file's weights, or the scores are another model's."
    for which in ("best", "last"):
        yield Check(f"checkpoints/loaded.{which}", Level.MUST, reason, partial(_loaded, which))
    reason = "A new trainer finds the last checkpoint and goes on from it, or a restarted job begins again."
    for name, link in (("copy", True), ("link", "link")):
        case = _saving(f"found_{name}", _SHORT, replace(_FIT, resume_from="found"), save_top_k=-1, save_last=link)
        yield Check(f"checkpoints/found.{name}", Level.MUST, reason, partial(_found, case))
    reason = "A module that steps its own optimizer gets checkpoints or a warning, or the run ends with nothing."
    yield Check("checkpoints/raw_optimizer", Level.MUST, reason, _raw_optimizer)
    reason = "A checkpoint that is due by time is saved as training goes on, or a long epoch is lost with its job."
    for ranks in (1, 2):
        yield Check(f"checkpoints/by_time{'.ranks' * (ranks > 1)}", Level.MUST, reason, partial(_by_time, ranks))
    reason = "What is due by time comes no sooner than its interval allows, or saving or validating eats the run."
    for name in ("saving", "validating"):
        yield Check(f"checkpoints/spaced.{name}", Level.MUST, reason, partial(_spaced, name))
    reason = "An exception leaves a checkpoint of the current weights, if one was asked for, or their training is lost."
    for name, moment in _FAULTS.items():
        yield Check(f"checkpoints/on_exception.{name}", Level.MUST, reason, partial(_on_exception, moment))
    reason = "The link to the last checkpoint is relative, or it leads nowhere once the folder is moved or mounted."
    yield Check("checkpoints/relative_link", Level.SHOULD, reason, _relative_link)
    reason = "The checkpoint that a run has resumed from is not deleted, since the user may start from it again."
    yield Check("checkpoints/untouched.resumed_from", Level.SHOULD, reason, _spares_its_start)
    reason = "A short run for debugging saves nothing, or its untrained weights pass for a result."
    yield Check("checkpoints/debug_run", Level.MUST, reason, _debug_run)


def _checkpointing(ledger: Ledger) -> Checkpointing:
    """Return how the scenario has the trainer save."""
    assert ledger.scenario.checkpointing is not None
    return ledger.scenario.checkpointing


def _files(ledger: Ledger, call: int | None = None) -> Event:
    """Return the files that a call left, by default the last call. Fail if nothing was trained.

    The event's `updates` gives, for each file, the number of updates behind its weights. That number identifies a
    checkpoint in this family, and its true score follows from it.
    """
    steps_of(ledger, "train")
    return ledger.select(Kind.FILES, call=call)[-1]


def _without_last(files: Event) -> dict[str, int]:
    """Return the updates behind each file but the one that is called last."""
    return {name: updates for name, updates in files["updates"].items() if name != files["last"]}


def _goes_by_score(settings: Checkpointing) -> bool:
    """Return whether files are ranked by the logged score, and not by their age."""
    return bool(settings.monitor) and not settings.by_counter


def _occasions(ledger: Ledger) -> list[int]:
    """Return after how many updates a checkpoint was due. A ranked one is due only where its score was measured."""
    settings = _checkpointing(ledger)
    if _goes_by_score(settings):
        chances = [
            (step["updates"], step["counters"][0] if settings.every_n_epochs else 0)
            for step in ledger.select(Kind.STEP, "val")
            if ledger.scenario.calls[step.call].entry_point == "fit"
        ]
    else:
        chances = [(step.global_step + step.updates, step.epoch) for step in plan(ledger).of("train")]
        if not settings.every_n_train_steps:  # Then only the last step of each epoch counts.
            ends = {epoch: updates for updates, epoch in chances}
            chances = [(updates, epoch) for epoch, updates in ends.items()]
    every_step = settings.every_n_train_steps or 1
    every_epoch = settings.every_n_epochs or 1
    due = {updates for updates, epoch in chances if updates % every_step == 0 and (epoch + 1) % every_epoch == 0}
    return sorted(updates for updates in due if updates)  # A sanity check comes before any update, and saves nothing.


def _best_first(ledger: Ledger) -> list[int]:
    """Return the occasions to save, from the one most worth keeping to the least."""
    settings = _checkpointing(ledger)
    if not _goes_by_score(settings):
        return _occasions(ledger)[::-1]
    ranked = sorted(_occasions(ledger), key=score, reverse=settings.mode == "max")
    # A score that is NaN ranks below all others.
    return sorted(ranked, key=lambda updates: updates == ledger.scenario.diverges_at)


def _nothing_was_due(ledger: Ledger) -> NoReturn:
    """End a check that has no file to judge. It fails if that is because the trainer left out its validations."""
    if _goes_by_score(_checkpointing(ledger)):
        require_validation(ledger)
    raise Unsupported("No checkpoint is due.")


def expect_kept(case: Scenario, judge: Judge) -> None:
    """Expect the files that are left to be the `save_top_k` best, or the latest where there is no score."""
    ledger = judge.run(case)
    count = _checkpointing(ledger).save_top_k
    seen = sorted(_without_last(_files(ledger)).values())
    expected = _best_first(ledger)
    if count != -1:
        expected = expected[:count]
    expected = sorted(expected)
    if case.calls[-1].resume_from == "best":  # The file that a run has resumed from may be spared.
        start = _files(ledger, 0)["updates"].get(_files(ledger, 0)["best"])
        seen = [updates for updates in seen if updates in expected or updates != start]
    expect(seen == expected, f"checkpoints from after {expected} updates", f"from after {seen}", ledger)
    if not _occasions(ledger):
        _nothing_was_due(ledger)


def expect_best(case: Scenario, judge: Judge) -> None:
    """Expect every rank to call the file with the best score best, and that score to be given rightly."""
    ledger = judge.run(case)
    files = _files(ledger)
    ranked = _best_first(ledger)
    updates = files["updates"].get(files["best"])
    claimed = files["best_score"]
    if not ranked:
        expect(updates is None, "no best checkpoint, as no score was measured", files["best"], ledger)
        _nothing_was_due(ledger)
    expected = f"the best checkpoint to be from after {ranked[0]} updates, with the score {score(ranked[0]):g}"
    expect(updates is not None and claimed is not None, expected, "there is none", ledger)
    for number, rank in enumerate(ledger.peers, start=1):
        its_best = _files(rank)["best"]
        expect(its_best == files["best"], f"rank {number} to name the same file", its_best, ledger)
    seen = f"one from after {updates}, which scores {score(updates):g} and is said to score {claimed:g}"
    expect(updates == ranked[0] and math.isclose(claimed, score(updates), rel_tol=1e-4), expected, seen, ledger)


def expect_true_score(ledger: Ledger) -> None:
    """Expect a best file if one was due, and the score that is given for it to be that of its weights."""
    files = _files(ledger)
    updates = files["updates"].get(files["best"])
    if updates is None:
        due = _occasions(ledger)
        expect(not due, f"a best checkpoint, as one was due with a score after {due} updates", "there is none", ledger)
        _nothing_was_due(ledger)
    expected = f"the best checkpoint, from after {updates} updates, to be said to score {score(updates):g}"
    is_true = math.isclose(files["best_score"] or 0, score(updates), rel_tol=1e-4)
    expect(is_true, expected, files["best_score"], ledger)


def expect_last(case: Scenario, judge: Judge) -> None:
    """Expect a last checkpoint that is no older than any other, and is a link if one was asked for."""
    ledger = judge.run(case)
    files = _files(ledger)
    settings = _checkpointing(ledger)
    if settings.monitor:
        # Where no other file is kept, any last one will do. `kept` judges the others.
        newest = max(_without_last(files).values(), default=min(_occasions(ledger), default=None))
    else:
        newest = max(_occasions(ledger), default=None)
    if newest is None:
        _nothing_was_due(ledger)
    updates = files["updates"].get(files["last"])
    seen = "none that can be read" if updates is None else f"one from after {updates}"
    expect((updates or 0) >= (newest or 1), f"a last checkpoint from after {newest} updates or more", seen, ledger)
    # A last checkpoint that is newer than every kept file has nothing to link to.
    if settings.save_last == "link" and settings.save_top_k and updates in _without_last(files).values():
        expect(files["last"] in files["links"], "the last checkpoint to be a link", "a copy", ledger)


def _latest(case: Scenario, judge: Judge) -> None:
    """Expect the last checkpoint to hold the weights of the latest validation, whatever they scored."""
    ledger = judge.run(case)
    files = _files(ledger)
    latest = steps_of(ledger, "val")[-1]["updates"]
    updates = files["updates"].get(files["last"])
    expect(updates == latest, f"a last checkpoint from after {latest} updates", f"one from after {updates}", ledger)


def _background_failure(judge: Judge) -> None:
    """Expect the error of a write in the background to reach the caller."""
    ledger = judge.attempt(_saving("full_disk", _SHORT, monitor=None, background=True, full_disk=True))
    steps_of(ledger, "train")
    error = ledger.outcomes[0].error
    expect("no space left" in (error or ""), "the write's error", error or "a normal return", ledger)


def _missing_monitor(call: Call, judge: Judge) -> None:
    """Expect an error or a warning to name a monitor that is never logged."""
    saver = built_in("ModelCheckpoint", monitor="unheard_of")
    ledger = judge.attempt(scenario("missing_monitor", call, built_ins=(saver,)))
    said = [ledger.outcomes[0].error or "", *(notice.name for notice in ledger.select(Kind.NOTICE))]
    expect(any("unheard_of" in text for text in said), "an error or a warning that names it", "neither", ledger)


def _exported(judge: Judge) -> None:
    """Expect the exported ranking to list just the kept files, with their true scores."""
    ledger = judge.run(_saving("exported", _SHORT, save_top_k=2, exported=True))
    expected = sorted((name, score(updates)) for name, updates in _without_last(_files(ledger)).items())
    text = "".join(reading["value"] for reading in ledger.select(Kind.READING))
    seen = sorted((name, float(value)) for name, value in re.findall(r"(first/\S+\.ckpt)['\"]?\s*: (\S+)", text))
    expect(seen == expected and seen, f"the scores {expected}", seen, ledger)


def _names(case: Scenario, judge: Judge) -> None:
    """Expect each file's name to be the template, filled with that file's own counters and scores."""
    ledger = judge.run(case)
    files = _without_last(_files(ledger))
    template = _checkpointing(ledger).filename or ""
    expect(files, "checkpoints", "none", ledger)
    epochs = {step.global_step + 1: step.epoch for step in plan(ledger).of("train")}
    for name, updates in files.items():
        values = {"epoch": epochs[updates], "step": updates, "score_doubled": 2 * score(updates)}
        label = "" if _checkpointing(ledger).auto_insert_metric_name is False else "{}="
        expected = "".join(
            text + (f"{label.format(key)}{values.get(key, score(updates)):{form}}" if key else "")
            for text, key, form, _ in string.Formatter().parse(template)
        )
        expect_sequence("the name", [f"first/{expected}"], [name.removesuffix(".ckpt")], ledger)


def _untouched(case: Scenario, judge: Judge) -> None:
    """Expect each file of the first call to be there after the second, with the same weights."""
    ledger = judge.run(case)
    before, after = (_files(ledger, call)["updates"] for call in (0, 1))
    expect(before, "checkpoints from the first call", "none", ledger)
    expect_sequence("the earlier files", list(before.items()), [(name, after.get(name)) for name in before], ledger)


def _loaded(which: Literal["best", "last"], judge: Judge) -> None:
    """Expect a test of the best or the last checkpoint to run on that file's weights."""
    evaluation = replace(again(evaluate("test", *_ONE)), resume_from=which, resets_weights=True)
    ledger = judge.run(_saving(f"test_{which}", _FIT, evaluation, mode="max", save_last=True))
    files = _files(ledger, 0)
    seen = [step["updates"] for step in steps_of(ledger, "test")]
    expect_sequence("a test of the weights from after the updates", [files["updates"].get(files[which])], seen, ledger)


def _found(case: Scenario, judge: Judge) -> None:
    """Expect the two fits together to take each update once, so that the second went on from the first."""
    ledger = judge.run(case)
    seen = [step["updates"] for step in steps_of(ledger, "train")]
    expect_sequence("steps after the updates", range(len(plan(ledger, _FIT).of("train"))), seen, ledger)


def _raw_optimizer(judge: Judge) -> None:
    """Expect a checkpoint or a warning where the trainer cannot see the module's updates."""
    ledger = judge.run(replace(_saving("raw_optimizer", _SHORT), manual=True, raw_optimizer=True))
    warnings = [notice.name.lower() for notice in ledger.select(Kind.NOTICE)]
    warned = any("global_step" in text or "checkpoint" in text for text in warnings)
    expect(_files(ledger)["updates"] or warned, "a checkpoint or a warning", "neither", ledger)


def _by_time(ranks: int, judge: Judge, *, manual: bool = False) -> None:
    """Expect a checkpoint after each step, where saving goes by time.

    The interval is shorter than any step. A trainer may start its clock at the end of the first.
    """
    call = fit(Loader(4 * ranks), max_epochs=1)
    interval = timedelta(microseconds=1)
    case = _saving("by_time", call, monitor=None, save_top_k=-1, train_time_interval=interval)
    ledger = judge.run(replace(case, ranks=ranks, manual=manual))
    seen = sorted(set(_without_last(_files(ledger)).values()) - {1})
    expect_sequence("checkpoints from after the updates", [2, 3, 4], seen, ledger)


def _spaced(what: str, judge: Judge) -> None:
    """Expect saving or validating by time to happen, and no more often than its interval allows.

    The first step outlasts the interval. Only bounds are judged that hold on a machine of any speed.
    """
    interval = timedelta(seconds=0.1)
    call = fit(Loader(12), max_epochs=1)
    idioms = Idioms(first_step_seconds=1.1 * interval.total_seconds())
    if what == "saving":
        saving = _saving("spaced", call, monitor=None, save_top_k=-1, train_time_interval=interval)
        ledger = judge.run(replace(saving, idioms=idioms))
        count = len(_files(ledger)["updates"])
    else:
        idioms = replace(idioms, trainer={"val_check_interval": interval})
        ledger = judge.run(scenario("spaced", replace(call, val=_ONE), idioms=idioms))
        count = len(ledger.select(Kind.STEP, "val"))
    steps_of(ledger, "train")
    clock = readings(ledger, "clock")
    # One more may come before the first step, and one after the last.
    most = (clock[-1] - clock[0]) / interval.total_seconds() + 2
    expect(count, f"{what} once the interval has passed", "none", ledger)
    expect(count <= most, f"{what} at most once in each interval", "it came more often", ledger)


def _on_exception(moment: Moment, judge: Judge) -> None:
    """Expect a fault to leave one checkpoint, which has every update so far."""
    call = replace(_SHORT, fault_at=moment)
    ledger = judge.run(_saving("on_exception", call, monitor=None, every_n_epochs=3, save_on_exception=True))
    seen = sorted(_without_last(_files(ledger)).values())
    expect_sequence("checkpoints from after the updates", [len(ledger.select(Kind.UPDATE))], seen, ledger)


def _debug_run(judge: Judge) -> None:
    """Expect a short run for debugging to save nothing."""
    ledger = judge.run(_saving("debug_run", fit(Loader(3), val=_ONE, fast_dev_run=2), save_last=True))
    expect(not _files(ledger)["updates"], "no checkpoint", list(_files(ledger)["updates"]), ledger)


def _relative_link(judge: Judge) -> None:
    """Expect the last checkpoint to be a link with a relative target."""
    ledger = judge.run(_saving("link_to_latest", _SHORT, monitor=None, save_top_k=-1, save_last="link"))
    links = _files(ledger)["links"]
    expect(links and not any(links.values()), "a relative link", "an absolute one" if links else "no link", ledger)


def _spares_its_start(judge: Judge) -> None:
    """Expect the file that a run resumed from to outlast the newer ones that would replace it."""
    ledger = judge.run(_saving("from_latest", _SHORT, replace(_FIT, resume_from="best"), monitor=None))
    start = _files(ledger, 0)["best"]
    left = list(_files(ledger, 1)["updates"])
    expect(start in left, f"{start} to be kept", left, ledger)

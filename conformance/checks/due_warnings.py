"""The part of the `warnings` family in which the program does make a mistake.

Each mistake has a twin that differs only in not making it. The mistake has to be named, and the twin not blamed.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from conformance.contract import Feature, Unsupported
from conformance.judging.judge import Check, Judge, expect, steps_of
from conformance.ledger import Ledger
from conformance.scenario import Call, Loader, Moment, Scenario
from conformance.scenario.builtins import Checkpointing, built_in
from conformance.scenario.idioms import Idioms
from conformance.scenario.matrix import MATRIX, RANKS_TEST, SAVE, VAL, again, evaluate, fit, scenario
from conformance.scenario.models import Backbone
from conformance.trace import Kind
from spec import Level


class _Mistake(NamedTuple):
    """A scenario that makes a mistake, and its twin that does not."""

    words: str
    """A pattern that a warning or an error has to match."""
    made: Scenario
    avoided: Scenario


def _run(*calls: Call, **options: Any) -> Scenario:
    return scenario("warned", *calls, **options)


_ONE = Loader(1)
_FIT = fit(VAL, val=(_ONE,))
_LONGER = fit(VAL, val=(_ONE,), max_epochs=3)
_TEST = evaluate("test", _ONE)
_BEST = replace(again(_TEST), resume_from="best")
_LAST = Checkpointing(save_last=True)
_TESTS_BEST = _run(_FIT, _BEST, checkpointing=Checkpointing())
_RESUMES = _run(_FIT, replace(_LONGER, resume_from="last"), checkpointing=_LAST)


def _rebuilding(way: Any) -> Scenario:
    """Build a test of a module that is built from its checkpoint in that way."""
    return _run(fit(VAL, max_epochs=1), SAVE, replace(_TEST, rebuilt=way), hyperparameters="arguments")


def _stopping(monitor: str) -> Scenario:
    """Build a fit whose early stopping only warns if its monitor is missing."""
    callback = built_in("EarlyStopping", monitor=monitor, strict=False, verbose=True)
    return _run(_FIT, built_ins=(callback,), logs="values")


def _plateau(monitor: str) -> Scenario:
    """Build a fit whose plateau scheduler only warns if its monitor is missing."""
    idioms = Idioms(schedule={"monitor": monitor, "strict": False})
    return _run(_FIT, scheduler="epoch", monitor="score", idioms=idioms)


def _momentum(optimizers: Any) -> Scenario:
    """Build a fit that logs the momentum of these optimizers."""
    monitor = built_in("LearningRateMonitor", log_momentum=True)
    return _run(fit(_ONE), built_ins=(monitor,), logger=True, idioms=Idioms(optimizers=optimizers))


def _overfitting(order: Any) -> Scenario:
    """Build a fit that is to overfit on a loader with that order."""
    return _run(fit(Loader(4, order=order), overfit_batches=2))


def _averaging(interval: Any) -> Scenario:
    """Build a fit with stochastic averaging, beside a scheduler with that interval."""
    callback = built_in("StochasticWeightAveraging", swa_lrs=0.01, swa_epoch_start=2)
    return _run(fit(VAL, max_epochs=3), built_ins=(callback,), scheduler=interval)


def _writing(loader: Loader) -> Scenario:
    """Build a prediction whose writer needs the loader's indices."""
    return _run(evaluate("predict", loader), prediction_writer=True)


def _thawing(*, trainable_only: bool) -> Scenario:
    """Build a fit that thaws a backbone, which the optimizer already has unless `trainable_only`."""
    callback = built_in("BackboneFinetuning", unfreeze_backbone_at_epoch=1)
    return _run(
        fit(VAL), built_ins=(callback,), backbone=Backbone(keeps_statistics=False, trainable_only=trainable_only)
    )


_MISTAKES = {
    "eval_mode": _Mistake("eval mode", replace(MATRIX["sized"], frozen_part=True), MATRIX["sized"]),
    "skipped_step": _Mistake("returned .?None", MATRIX["skipped_step"], MATRIX["sized"]),
    "overfitting_shuffled": _Mistake("shuffl", _overfitting("shuffled"), _overfitting(None)),
    "no_last_checkpoint": _Mistake(
        r"last.*\bno\b.*checkpoint",
        _run(_FIT, replace(_LONGER, resume_from="found"), checkpointing=Checkpointing(save_top_k=0)),
        _run(_FIT, replace(_LONGER, resume_from="found"), checkpointing=_LAST),
    ),
    "other_folder": _Mistake(
        "dirpath", _run(_FIT, replace(_LONGER, resume_from="last", subfolder="second"), checkpointing=_LAST), _RESUMES
    ),
    "implied_best": _Mistake(
        "ckpt_path=.best",
        _run(_FIT, replace(again(_TEST), named_by="nothing"), checkpointing=Checkpointing()),
        _TESTS_BEST,
    ),
    "several_best": _Mistake(
        "(several|multiple) .?ModelCheckpoint",
        replace(_TESTS_BEST, built_ins=(built_in("ModelCheckpoint", monitor="score", mode="max"),)),
        _TESTS_BEST,
    ),
    "missing_weights": _Mistake("later", _rebuilding("lenient"), _rebuilding("plain")),
    "unused_weights": _Mistake("earlier", _rebuilding("lenient"), _rebuilding("plain")),
    "absent_file": _Mistake(r"edited\.yaml", _rebuilding("absent file"), _rebuilding("plain")),
    "stopping_monitor": _Mistake("unheard_of|not available", _stopping("unheard_of"), _stopping("val_mean")),
    "schedule_monitor": _Mistake("unheard_of|not available", _plateau("unheard_of"), _plateau("score")),
    "ambiguous_size": _Mistake(
        "batch_size",
        replace(MATRIX["combined_cycled"], logs="no batch size"),
        replace(MATRIX["combined_shortest"], logs="no batch size"),
    ),
    "no_momentum": _Mistake("momentum", _momentum("no momentum"), _momentum(None)),
    "averaging_schedule": _Mistake("SWA.*epoch", _averaging("step"), _averaging(None)),
    "no_indices": _Mistake("batch.indices", _writing(Loader(2, sized=False)), _writing(VAL)),
    "thawed_twice": _Mistake("already", _thawing(trainable_only=False), _thawing(trainable_only=True)),
}
_EPOCH = fit(Loader(4), max_epochs=1)
_INTERRUPTED = _run(replace(_EPOCH, save_at=Moment("callback.on_train_batch_end", 2)), replace(_EPOCH, resume=True))
# Each with the batches that its last call would rightly take.
_SHORTCOMINGS = {
    "data_position": ("epoch|exact|resumable", _INTERRUPTED, [2, 3]),
    "padded_shards": ("replicates|repeat|padd", RANKS_TEST, [0, 1, 2, 3, 4]),
}


def checks() -> Iterator[Check]:
    reason = (
        "A mistake that changes what a run does draws a warning or an error, and its absence none, or it is missed."
    )
    for name, mistake in _MISTAKES.items():
        yield Check(f"warnings/due.{name}", Level.SHOULD, reason, partial(_warned, mistake))
    reason = "A trainer that repeats or leaves out batches says so, or a wrong result is taken for a right one."
    for name, (words, case, batches) in _SHORTCOMINGS.items():
        yield Check(f"warnings/due.{name}", Level.SHOULD, reason, partial(_right_or_warned, words, case, batches))


def _naming(words: str, ledger: Ledger) -> list[str]:
    """Return what the pattern matches in the run's warnings and errors."""
    said = [notice.name for notice in ledger.select(Kind.NOTICE)]
    said += [outcome.error or "" for outcome in ledger.outcomes.values()]
    return [found[0] for text in said if (found := re.search(words, text))]


def _warned(mistake: _Mistake, judge: Judge) -> None:
    """Expect the mistake to be named, with no other error, and its twin not to be blamed."""
    judge.require_feature(Feature.CHECKED_SETTINGS)
    ledger = judge.attempt(mistake.made)
    if mistake.made.frozen_part and steps_of(ledger)[0]["modes"]["frozen part training"]:
        raise Unsupported("The trainer puts every part in training mode, which `isolation/frozen_part` judges.")
    errors = [outcome.error for outcome in ledger.outcomes.values() if outcome.error]
    expected = f"a warning or an error that matches `{mistake.words}`"
    expect(_naming(mistake.words, ledger), expected, errors[0] if errors else "neither", ledger)
    for error in errors:
        expect(re.search(mistake.words, error), "the run to go on after the warning", error, ledger)
    twin = judge.run(mistake.avoided)
    steps_of(twin)
    blame = _naming(mistake.words, twin)
    expect(not blame, "no warning of a mistake that was not made", blame[:1], twin)


def _right_or_warned(words: str, case: Scenario, batches: list[int], judge: Judge) -> None:
    """Expect the last call to take just these batches, or else a warning that matches `words`."""
    judge.require_feature(Feature.CHECKED_SETTINGS)
    ledger = judge.run(case)
    steps = [step for rank in ledger.ranks() for step in steps_of(rank) if step.call == len(case.calls) - 1]
    seen = sorted(step["batches"][0].number for step in steps)
    expect(seen == batches or _naming(words, ledger), f"the batches {batches}, or a warning", seen, ledger)

"""A setting that cannot mean anything is refused before any training, by an error that names it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.contract import Feature
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.judging.plan import plan
from conformance.scenario import Call, Loader, Moment, Scenario
from conformance.scenario.builtins import Checkpointing, built_in
from conformance.scenario.idioms import Idioms
from conformance.scenario.matrix import SAVE, again, evaluate, fit, scenario
from conformance.scenario.models import Backbone
from conformance.trace import Kind
from spec import Level

_ONE = Loader(1)
_THREE = Loader(3)
_NO_LOADER = Loader(1, subclass="no loader")
_FIT = fit(_THREE, val=(_ONE,))
_TEST = evaluate("test", _ONE)


def _with_settings(**settings: Any) -> Scenario:
    """Build a fit with these settings of the trainer."""
    return scenario("refused", fit(_THREE, val=(_ONE,), **settings))


def _with_callback(name: str, /, **options: Any) -> Scenario:
    """Build a fit with one of the trainer's own callbacks."""
    return scenario("refused", _FIT, built_ins=(built_in(name, **options),))


def _calls(*calls: Call, **options: Any) -> Scenario:
    return scenario("refused", *calls, **options)


def _written(call: Call = _FIT, **idioms: Any) -> Scenario:
    """Build a call of a program that is written with these idioms."""
    return _calls(call, idioms=Idioms(**idioms))


def _rebuilding(way: Any) -> Scenario:
    """Build a test of a module that is built from its checkpoint in that way."""
    return _calls(_FIT, SAVE, replace(_TEST, rebuilt=way), hyperparameters="arguments")


_saver = partial(_with_callback, "ModelCheckpoint")
_pruner = partial(_with_callback, "ModelPruning", pruning_fn="l1_unstructured")
_averager = partial(_with_callback, "StochasticWeightAveraging", swa_lrs=0.1)
_monitor = _with_callback("LearningRateMonitor")
_windows = partial(_with_callback, "GradientAccumulationScheduler")

# Each with words of which the error has to have one.
_NONSENSE = {
    "settings.reloads": (_with_settings(reload_dataloaders_every_n_epochs=-1), "reload_dataloaders"),
    "settings.validation_epochs": (_with_settings(check_val_every_n_epoch=1.5), "check_val_every_n_epoch"),
    "settings.share_without_epochs": (
        _with_settings(check_val_every_n_epoch=None, val_check_interval=0.5),
        "val_check",
    ),
    "settings.interval_above_length": (_with_settings(val_check_interval=4), "val_check_interval"),
    "settings.share_of_no_batch": (_with_settings(limit_val_batches=0.1), "limit_val_batches"),
    "settings.share_of_a_stream": (_calls(fit(Loader(3, sized=False), limit_train_batches=0.5)), "limit_train_batches"),
    "settings.steps": (_with_settings(max_steps=-2), "max_steps"),
    "settings.combination": (_calls(fit(_THREE, _ONE), combine="longest"), "longest"),
    "data.no_loader": (_calls(fit(_NO_LOADER)), "loader"),
    "data.no_loader_from_hook": (_calls(fit(_NO_LOADER), provider="module"), "loader"),
    "data.no_batch_size": (
        _calls(_TEST, logs="no batch size", transfer="default", container="own_class"),
        "batch_size",
    ),
    "checkpoints.top_k": (_saver(monitor="score", save_top_k=-2), "save_top_k"),
    "checkpoints.top_k_unranked": (_saver(save_top_k=2), "save_top_k"),
    "checkpoints.steps": (_saver(every_n_train_steps=-1), "every_n_train_steps"),
    "checkpoints.epochs": (_saver(every_n_epochs=-1), "every_n_epochs"),
    "checkpoints.two_triggers": (_saver(every_n_epochs=1, every_n_train_steps=1), "every_n_"),
    "checkpoints.mode": (_saver(monitor="score", mode="best"), "mode"),
    "stopping.mode": (_with_callback("EarlyStopping", monitor="score", mode="best"), "mode"),
    "timer.duration": (_with_callback("Timer", duration="10 minutes"), "duration"),
    "timer.interval": (_with_callback("Timer", interval="hour"), "interval"),
    "rates.interval": (_with_callback("LearningRateMonitor", logging_interval="hour"), "logging_interval"),
    "rates.no_logger": (_monitor, "logger"),
    "accumulation.epoch": (_windows(scheduling={-1: 2}), "epoch"),
    "accumulation.window": (_windows(scheduling={1: 0}), "accumulat scheduling"),
    "accumulation.manual": (replace(_windows(scheduling={1: 2}), manual=True), "manual"),
    "average.start": (_averager(swa_epoch_start=1.5), "swa_epoch_start"),
    "average.rate": (_averager(swa_lrs=-0.1), "swa_lrs"),
    "average.function": (_averager(avg_fn="mean"), "avg_fn"),
    "pruning.method": (_pruner(pruning_fn="smallest"), "pruning_fn"),
    "pruning.dimension": (_pruner(pruning_fn="random_structured"), "pruning_dim"),
    "pruning.norm": (_pruner(pruning_fn="ln_structured", pruning_dim=0), "pruning_norm"),
    "pruning.amount": (_pruner(amount="half"), "amount"),
    "pruning.names": (_pruner(parameter_names=["wieght"]), "parameter_names"),
    "search.rate_mode": (_with_callback("LearningRateFinder", mode="random"), "mode"),
    "search.size_mode": (_with_callback("BatchSizeFinder", mode="random"), "mode"),
    "search.fixed_loader": (_with_callback("BatchSizeFinder"), "loader"),
    "settings.epochs": (_written(trainer={"max_epochs": -2}), "max_epochs"),
    "settings.share_of_an_unsized_epoch": (
        _calls(fit(Loader(3, sized=False), val=(_ONE,), val_check_interval=0.5)),
        "val_check_interval",
    ),
    "settings.sequential_training": (_calls(fit(_THREE, _ONE), combine="sequential"), "sequential"),
    "data.no_test_loader": (_calls(evaluate("test", _NO_LOADER)), "loader"),
    "data.no_predict_loader": (_calls(evaluate("predict", _NO_LOADER)), "loader"),
    "devices.no_logger": (_with_callback("DeviceStatsMonitor"), "logger"),
    "rates.same_names": (
        replace(_monitor, logger=True, backbone=Backbone("groups"), idioms=Idioms(optimizers="same names")),
        "head",
    ),
    "accumulation.empty": (_windows(scheduling={}), "empty scheduling"),
    "accumulation.twice": (
        replace(_windows(scheduling={1: 2}), idioms=Idioms(trainer={"accumulate_grad_batches": 3})),
        "accumulate_grad_batches",
    ),
    "average.first_epoch": (_averager(swa_epoch_start=0), "swa_epoch_start"),
    "average.no_rate": (_averager(swa_lrs=0.0), "swa_lrs"),
    "average.rates": (_averager(swa_lrs=[0.0]), "swa_lrs"),
    "average.device": (_averager(device=1.5), "device"),
    "average.share_without_end": (
        replace(_averager(), calls=(fit(_THREE, max_epochs=-1, max_steps=4),)),
        "swa_epoch_start",
    ),
    "average.two_optimizers": (
        replace(_averager(), manual=True, idioms=Idioms(optimizers="two")),
        "optimizer",
    ),
    "pruning.no_method": (_pruner(pruning_fn=3), "pruning_fn"),
    "pruning.global_structure": (_pruner(pruning_fn="random_structured", pruning_dim=0), "use_global_unstructured"),
    "pruning.verbosity": (_pruner(verbose=3), "verbose"),
    "pruning.absent_parameter": (replace(_pruner(parameters_to_prune="wieght"), backbone=Backbone()), "wieght"),
    "pruning.no_parameters": (_pruner(parameters_to_prune=[("a", "b")]), "parameters_to_prune"),
    "search.absent_size": (
        replace(_with_callback("BatchSizeFinder", batch_arg_name="rows"), provider="module"),
        "rows",
    ),
}
# The trainer's own error names the hook. Python's, from the call that does not fit, comes too late.
_SIGNATURES = {
    "step_without_index": _written(evaluate("test", _ONE, _ONE), without_index="test_step"),
    "hook_without_index": _written(evaluate("test", _ONE, _ONE), without_index="on_test_batch_end"),
    "predict_step_without_index": _written(evaluate("predict", _ONE, _ONE), without_index="predict_step"),
    "predict_hook_without_index": _written(evaluate("predict", _ONE, _ONE), without_index="on_predict_batch_end"),
}
# These show only once a step has run.
_MISTAKES = {
    "step.no_loss": (_written(step_returns="no loss"), "loss"),
    "step.text": (_written(step_returns="text"), "training_step"),
    "step.text_in_manual": (replace(_written(step_returns="text"), manual=True), "training_step"),
    "log.reduction": (_written(logs=({"on_epoch": True, "reduce_fx": "median"},)), "reduce_fx"),
    "log.own_reduction": (_written(logs=({"on_epoch": True, "reduce_fx": abs},)), "reduce_fx"),
    "log.other_options": (_written(logs=({"on_epoch": True}, {"on_epoch": False})), "extra"),
    "log.nowhere": (_written(logs=({"on_step": False, "on_epoch": False},)), "on_step"),
    "stopping.monitor": (_with_callback("EarlyStopping", monitor="unheard_of"), "unheard_of"),
    "schedule.monitor": (
        replace(_written(schedule={"monitor": "unheard_of"}), scheduler="epoch", monitor="score"),
        "unheard_of",
    ),
}
# Each is at the edge of what is allowed.
_SOUND = {
    "interval_of_an_epoch": _with_settings(val_check_interval=3),
    "no_steps": _with_settings(max_steps=0),
    "no_epochs": _with_settings(max_epochs=0),
    "average.first_epoch": _averager(swa_epoch_start=1),
    "average.whole_run": _averager(swa_epoch_start=0.0, swa_lrs=0.2),
    "average.last_epoch": _averager(swa_epoch_start=1.0, swa_lrs=[0.1]),
    "finished_run": _calls(_FIT, SAVE, replace(_FIT, resume=True)),
    "no_limit": _written(replace(_FIT, stop_at=Moment("module.training_step", 2)), trainer={"max_epochs": None}),
    "no_logging": replace(_with_settings(log_every_n_steps=0), logs="in steps", logger=True),
    "prepared_once": replace(_written(attributes={"prepare_data_per_node": False}), provider="datamodule"),
}
_WEIGHTS_ONLY = replace(SAVE, weights_only=True)
_BEST = replace(again(_TEST), resume_from="best")
_UNLOADABLE = {
    "weights_only": (_calls(_FIT, _WEIGHTS_ONLY, replace(fit(_THREE, max_epochs=3), resume=True)), "optimizer weights"),
    "other_model": (_rebuilding("mismatched"), "earlier later"),
    "hparams_file": (_rebuilding("other file"), "hparams_file"),
    "best_of_none": (_calls(_FIT, _BEST, checkpointing=Checkpointing(save_top_k=0)), "best"),
    "past_the_limit": (_calls(_FIT, SAVE, replace(fit(_THREE, max_epochs=1), resume=True)), "max_epochs"),
}


def checks() -> Iterator[Check]:
    reason = "A setting that cannot mean anything is refused by name before any training, or it is silently ignored."
    for name, (case, words) in _NONSENSE.items():
        yield Check(f"refusals/{name}", Level.SHOULD, reason, partial(_refused, case, words))
    reason = "A checkpoint that lacks what a call needs is refused, or the call goes on from a state that nobody meant."
    for name, (case, words) in _UNLOADABLE.items():
        yield Check(f"refusals/loading.{name}", Level.SHOULD, reason, partial(_refused, case, words))
    reason = "A loader that cannot be built again is used as it is or refused by name, or its settings are lost."
    for kind in ("forgetful", "closed"):
        yield Check(f"refusals/own_loader.{kind}", Level.SHOULD, reason, partial(_own_loader, kind))
    reason = "A hook that cannot take its loader's index is refused at once, or the call dies midway."
    for name, case in _SIGNATURES.items():
        yield Check(f"refusals/signature.{name}", Level.SHOULD, reason, partial(_unfit_signature, case))
    reason = "A result, an option or a monitor that cannot be used is refused by name, or the run goes on in vain."
    for name, (case, words) in _MISTAKES.items():
        yield Check(f"refusals/{name}", Level.SHOULD, reason, partial(_named, case, words))
    reason = "A setting at the edge of its range is accepted, or a sound program cannot run."
    for name, case in _SOUND.items():
        yield Check(f"refusals/accepted.{name}", Level.SHOULD, reason, partial(_accepted, case))


def _own_loader(kind: Any, judge: Judge) -> None:
    """Expect a loader that cannot be built again to give its batches, or to be refused by its class's name."""
    judge.require_feature(Feature.CHECKED_SETTINGS)
    ledger = judge.attempt(_calls(evaluate("predict", Loader(3, subclass=kind))))
    if error := ledger.outcomes[0].error:
        expect(f"_{kind}" in error.lower(), "any error to name the loader's class", error, ledger)
    else:
        seen = [batch.number for step in steps_of(ledger) for batch in step["batches"]]
        expect_sequence("the batches", range(3), seen, ledger)


def _unfit_signature(case: Scenario, judge: Judge) -> None:
    """Expect an error that names `dataloader_idx`, before any batch starts."""
    _named(case, "dataloader_idx", judge)
    ledger = judge.attempt(case)
    early = [entry.name for entry in ledger.select(Kind.ENTER) if entry.name.endswith("_batch_start")]
    expect(not early, "the error to come before any batch", f"it came after {early[:1]}", ledger)


def _accepted(case: Scenario, judge: Judge) -> None:
    """Expect the run to finish, and to take steps just if its plan has any."""
    judge.require_feature(Feature.CHECKED_SETTINGS)
    ledger = judge.run(case)
    if plan(ledger).steps:
        steps_of(ledger)
    else:
        expect(not ledger.select(Kind.STEP), "no step", len(ledger.select(Kind.STEP)), ledger)


def _named(case: Scenario, words: str, judge: Judge) -> None:
    """Expect the last call, and no earlier one, to raise an error that has one of the words."""
    judge.require_feature(Feature.CHECKED_SETTINGS)
    ledger = judge.attempt(case)
    last = len(case.calls) - 1
    outcome = ledger.outcomes[max(ledger.outcomes)]
    names = words.split()
    expect(last in ledger.outcomes, "the earlier calls to finish", outcome.error, ledger)
    text = (outcome.error or "").lower().replace("model", "")  # Most errors have that word, which is not `mode`.
    is_named = any(name in text for name in names)
    expect(is_named, f"an error with {' or '.join(map(repr, names))}", outcome.error or "none", ledger)


def _refused(case: Scenario, words: str, judge: Judge) -> None:
    """Expect an error that has one of the words, before any training step of the last call."""
    _named(case, words, judge)
    ledger = judge.attempt(case)
    steps = ledger.select(Kind.STEP, "train", len(case.calls) - 1)
    expect(not steps, "the error to come before any training", f"it came after {len(steps)} steps", ledger)

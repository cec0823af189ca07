"""Whatever was saved comes back, by resuming and by every other way of loading."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.contract import Feature
from conformance.judging.judge import Check, Judge, expect, expect_sequence
from conformance.judging.states import course, expect_state, left_by, only, require_suites_optimizer, states_of
from conformance.ledger import Ledger
from conformance.scenario import Call, Loader, Moment, Scenario
from conformance.scenario.builtins import Always, BuiltIn, Checkpointing, EarlyStop, InEpochs, built_in, score
from conformance.scenario.matrix import ENTRY_POINTS, SAVE, again, evaluate, fit, scenario
from conformance.scenario.models import DATA_HYPERPARAMETERS, EDITED, HYPERPARAMETERS, OVERRIDDEN, Backbone, State
from conformance.trace import Kind
from spec import Level

_BATCHES = 2
_ONE = Loader(1)
_TWO = Loader(_BATCHES)
_EPOCH = fit(_TWO, max_epochs=1)
_TEST = evaluate("test", _ONE)
_SAVING = replace(fit(_TWO, max_epochs=3), save_at=Moment("callback.on_train_epoch_end", 1))
_RESUMING = replace(fit(_TWO, max_epochs=3), resume=True)
_VALIDATED = fit(_TWO, val=(_ONE,), max_epochs=5)

# All else has to come back.
_EXCEPTIONS = (
    "schedule/_*",  # A scheduler's private counts, which trainers that wrap it set as they go.
    "callbacks/ModelCheckpoint.current_score",  # It is set anew before each use.
    "callbacks/ModelCheckpoint.best_k_models.*",  # Its keys are paths. `checkpoints/kept` judges the files.
    "callbacks/*Finetuning.internal_optimizer_metadata.*",  # A copy of the optimizer's groups, which are compared.
    "callbacks/Timer.*",  # No two runs take the same time. `monitors/timer` judges it.
)


def _with_state(name: str, *calls: Call, **options: Any) -> Scenario:
    """Build a scenario in which the whole state is read at each step and after each call."""
    return scenario(name, *calls, **{"backbone": Backbone(), **options})


_RESUMED = (
    _with_state("plain", _SAVING, _RESUMING),
    _with_state("adam", _SAVING, _RESUMING, backbone=Backbone("adam")),
    _with_state("groups", _SAVING, _RESUMING, backbone=Backbone("groups")),
    _with_state("schedule", _SAVING, _RESUMING, scheduler="step"),
    _with_state("frozen", _SAVING, _RESUMING, backbone=Backbone(frozen=True)),
    _with_state("by_attribute", _SAVING, replace(_RESUMING, named_by="attribute")),
    _with_state("by_argument", _SAVING, replace(_RESUMING, named_by="both")),
    _with_state("by_number", _SAVING, replace(_RESUMING, named_by="number")),
)
_THAWING = replace(_SAVING, thaw_at=Moment("module.training_step", 2))
_THAWED = _with_state("thawed_by_hook", _THAWING, _RESUMING, backbone=Backbone(frozen=True))

_PRUNING = {"pruning_fn": "l1_unstructured", "parameters_to_prune": "weight", "apply_pruning": InEpochs((0,))}
_STOCHASTIC = {"swa_lrs": 0.01, "annealing_epochs": 3}
# Each job ends in a fault as its fourth epoch begins.
_CALLBACKS = {
    "ranking": built_in("Timer"),
    "accumulation": built_in("GradientAccumulationScheduler", scheduling={1: 2, 4: 1}),
    "fine_tuning.frozen": built_in("BackboneFinetuning", unfreeze_backbone_at_epoch=4),
    "fine_tuning.thawed": built_in("BackboneFinetuning", unfreeze_backbone_at_epoch=1, lambda_func=Always(1.5)),
    "average": built_in("WeightAveraging"),
    "moving_average": built_in("EMAWeightAveraging", decay=0.5),
    "stochastic_average.begun": built_in("StochasticWeightAveraging", swa_epoch_start=2, **_STOCHASTIC),
    "stochastic_average.ahead": built_in("StochasticWeightAveraging", swa_epoch_start=5, **_STOCHASTIC),
    "stochastic_average.scheduled": built_in("StochasticWeightAveraging", swa_epoch_start=2, **_STOCHASTIC),
    "pruning": built_in("ModelPruning", **_PRUNING),
    "pruning.masks": built_in("ModelPruning", **_PRUNING, make_pruning_permanent=False),
}
_SAVED_NAMES = {"named": ("width", "sizes"), "ignoring": ("width", "rate", "sizes", "cap")}
_STYLES: tuple[Any, ...] = ("arguments", "named", "ignoring", "keywords", "dict", "namespace")


def checks() -> Iterator[Check]:
    reason = "A resumed run has the whole state of the uninterrupted one at every step, or it trains another model."
    for case in _RESUMED:
        yield Check(f"state/resumed.{case.name}", Level.MUST, reason, partial(_resumed, case))
    reason = "A part that a hook has thawed is still trainable after resuming, or it silently stops learning."
    yield Check("state/resumed.thawed_by_hook", Level.SHOULD, reason, partial(_resumed, _THAWED))
    reason = "The trainer's own callbacks go on after a crash as they would have without it, or their work is undone."
    for name, callback in _CALLBACKS.items():
        yield Check(f"state/callbacks.{name}", Level.MUST, reason, partial(_restarted, name, callback))
    reason = "A job goes on from the state that its exception saved, or the steps since the last checkpoint are lost."
    for name, way in (("given", None), ("found", "nothing")):
        yield Check(f"state/after_exception.{name}", Level.MUST, reason, partial(_after_exception, way))
    reason = "An evaluation of a checkpoint has all of its weights and buffers, or the scores are another model's."
    for stage, entry_point in ENTRY_POINTS.items():
        case = _with_state(entry_point, _EPOCH, SAVE, replace(evaluate(stage, _ONE), resume=True))
        yield Check(f"state/loaded.{entry_point}", Level.MUST, reason, partial(_loaded, case, stage))
    case = _with_state("weights_only", _EPOCH, replace(SAVE, weights_only=True), replace(_TEST, resume=True))
    yield Check("state/loaded.weights_only", Level.MUST, reason, partial(_loaded, case, "test"))
    for name in ("best", "last", "implied"):
        yield Check(f"state/loaded.{name}", Level.MUST, reason, partial(_loaded_by_name, name))
    reason = "The best file holds all the weights and buffers that were scored, or it is not the model that won."
    for name, settings in (("whole", Checkpointing()), ("weights_only", Checkpointing(save_weights_only=True))):
        case = _with_state(f"file_{name}", _VALIDATED, checkpointing=settings)
        yield Check(f"state/best_file.{name}", Level.MUST, reason, partial(expect_best_file, case))
    yield from _rebuilding_checks()


def _rebuilding_checks() -> Iterator[Check]:
    """Yield the checks of hyperparameters, and of what is built from a checkpoint."""
    reason = "A module that is built from a checkpoint has its hyperparameters, weights and buffers, or it is another."
    rebuilt = replace(_TEST, rebuilt="plain")
    scenarios = [_with_state(style, _EPOCH, SAVE, rebuilt, hyperparameters=style) for style in _STYLES]
    plain = partial(_with_state, hyperparameters="arguments")
    scenarios += [
        plain("weights_only", _EPOCH, replace(SAVE, weights_only=True), rebuilt),
        plain("overridden", _EPOCH, SAVE, replace(_TEST, rebuilt="overridden")),
        plain("lenient", _EPOCH, SAVE, replace(_TEST, rebuilt="lenient")),
        plain("logged_file", _EPOCH, SAVE, replace(_TEST, rebuilt="logged file"), file_logger=True),
        plain("edited_file", _EPOCH, SAVE, replace(_TEST, rebuilt="edited file")),
        plain("edited_table", _EPOCH, SAVE, replace(_TEST, rebuilt="edited table")),
    ]
    for case in scenarios:
        yield Check(f"state/rebuilt.{case.name}", Level.MUST, reason, partial(_rebuilt, case))
    reason = "Hyperparameters come back from the trainer's own CSV file as they were, or the module gets other values."
    case = plain("table", _EPOCH, SAVE, replace(_TEST, rebuilt="table"))
    yield Check("state/rebuilt.table", Level.SHOULD, reason, partial(_rebuilt, case))
    case = plain("datamodule", _EPOCH, SAVE, rebuilt, provider="datamodule", logger=True)
    reason = "A datamodule that is built from a checkpoint has its hyperparameters and its state, or the data differs."
    yield Check("state/rebuilt.datamodule", Level.MUST, reason, partial(_rebuilt_datamodule, case))
    reason = (
        "A logger gets the hyperparameters of the module and the datamodule, or the run cannot be told from others."
    )
    case = plain("logged", _EPOCH, provider="datamodule", logger=True)
    yield Check("state/logged_hyperparameters", Level.MUST, reason, partial(_logged, case))


def _expect_course(expected: list[State], seen: list[State], ledger: Ledger) -> None:
    """Expect the resumed run to go through these states, and no others."""
    steps = len(expected) - 1
    for number, (expected_state, seen_state) in enumerate(zip(expected, seen, strict=False), start=1):
        when = "its end" if number > steps else f"step {number}"
        expect_state(
            f"the resumed run to have the uninterrupted one's state at {when}",
            expected_state,
            seen_state,
            ledger,
            _EXCEPTIONS,
        )
    expect(len(seen) == len(expected), f"{steps} steps after resuming", len(seen) - 1, ledger)


def _resumed(case: Scenario, judge: Judge) -> None:
    """Expect the resumed run to have the uninterrupted one's states from the second epoch on."""
    ledger = judge.run(case)
    if case.calls[0].thaw_at:
        require_suites_optimizer(ledger)
    _expect_course(course(ledger, 0)[_BATCHES:], course(ledger, 1), ledger)


def _restarted(name: str, callback: BuiltIn, judge: Judge) -> None:
    """Expect a job with this callback to go on, after a crash, through the states of one that had none."""
    options = {
        "built_ins": (callback,),
        "backbone": Backbone(trainable_only=True),
        "checkpointing": Checkpointing(monitor=None, save_last=True),
    }
    if name == "ranking":
        options |= {"checkpointing": Checkpointing(save_top_k=-1, save_last=True), "early_stop": EarlyStop(patience=4)}
    if name.endswith("scheduled"):
        options |= {"scheduler": "epoch"}
    whole = judge.run(_with_state(name, _VALIDATED, **options))
    crashing = replace(_VALIDATED, fault_at=Moment("module.training_step", 3 * _BATCHES + 1))
    ledger = judge.run(
        _with_state(name, crashing, replace(_VALIDATED, resume_from="last", despite_error=True), **options)
    )
    expected = course(whole)[3 * _BATCHES :]
    if name.endswith("scheduled"):  # Averaging has retired the module's scheduler. Its own shows in the rates.
        expected = [only(state, [part for part in state if part != "schedule"]) for state in expected]
    _expect_course(expected, course(ledger, 1), ledger)


def _after_exception(way: Any, judge: Judge) -> None:
    """Expect the restarted job's first step to have the state that the exception left.

    Which batch comes next is for `resume` to judge.
    """
    crashing = replace(fit(_TWO, max_epochs=3), fault_at=Moment("module.training_step", 4))
    restart = replace(_RESUMING, despite_error=True, named_by=way)
    ledger = judge.run(
        _with_state("after_exception", crashing, restart, built_ins=(built_in("OnExceptionCheckpoint"),))
    )
    first = states_of(ledger, call=1)[0]
    expect_state("the state that the exception left", left_by(ledger), first, ledger, _EXCEPTIONS)


def _loaded(case: Scenario, stage: str, judge: Judge) -> None:
    """Run the scenario, and expect its evaluation to use the saved model."""
    _expect_loaded(judge.run(case), stage)


def _expect_loaded(ledger: Ledger, stage: str) -> None:
    """Expect the third call's first step to have the weights and buffers that the first call left."""
    expect_state("the model that was saved", only(left_by(ledger)), states_of(ledger, stage, 2)[0], ledger)


def scored_states(ledger: Ledger) -> list[State]:
    """Return the model at each validation of the first call, from the lowest score to the highest."""
    return sorted(map(only, states_of(ledger, "val")), key=lambda state: score(int(state["buffers"]["updates"][0])))


def _loaded_by_name(name: Any, judge: Judge) -> None:
    """Expect a test of the `best` or the `last` checkpoint to use that model. An `implied` one is the best.

    Every validation leaves a file, so that the last is not in doubt.
    """
    if name == "last":
        judge.require_feature(Feature.FOUND_CHECKPOINTS)
    test = replace(again(_TEST), resets_weights=True)
    evaluation = replace(test, named_by="nothing") if name == "implied" else replace(test, resume_from=name)
    ledger = judge.run(
        _with_state(name, _VALIDATED, evaluation, checkpointing=Checkpointing(save_top_k=-1, save_last=True))
    )
    if name == "last":
        what = "the last model"
        expected = only(left_by(ledger))
    else:
        what = "the best model"
        expected = scored_states(ledger)[0]
    expect_state(what, expected, states_of(ledger, "test", 1)[0], ledger)


def saved_model(ledger: Ledger, which: str, like: State) -> State:
    """Return what the `best` or the `last` file holds under the names of `like`."""
    files = ledger.select(Kind.FILES)[-1]
    saved = files["models"].get(files[which])
    expect(saved, f"a {which} checkpoint", "none", ledger)
    # A trainer may put anything before a name. The shortest key that ends with it comes last, and so wins.
    keys = sorted(saved, key=len, reverse=True)
    return {part: {name: saved[key] for name in like[part] for key in keys if key.endswith(name)} for part in like}


def expect_best_file(case: Scenario, judge: Judge) -> None:
    """Expect the best file to hold the weights and buffers of the validation that scored best."""
    ledger = judge.run(case)
    best = scored_states(ledger)[0]
    expect_state("the best file to hold the model that scored best", best, saved_model(ledger, "best", best), ledger)


def _expect_reading(ledger: Ledger, name: str, call: int, expected: dict[str, Any], *, exactly: bool = True) -> None:
    """Expect the call's latest reading of that name to have these entries and, if `exactly`, no others."""
    readings = ledger.select(Kind.READING, name, call)
    seen = readings[-1]["value"] if readings else {}
    shown = [(key, seen[key]) for key in sorted(seen) if exactly or key in expected]
    expect_sequence(f"the {name}", sorted(expected.items()), shown, ledger)


def _rebuilt(case: Scenario, judge: Judge) -> None:
    """Expect a module from a checkpoint to have the saved model, and the saved or overriding hyperparameters."""
    ledger = judge.run(case)
    _expect_loaded(ledger, "test")
    names = _SAVED_NAMES.get(case.name, HYPERPARAMETERS)
    saved = {name: HYPERPARAMETERS[name] for name in names}
    _expect_reading(ledger, "module hyperparameters", 0, saved)
    if case.calls[-1].rebuilt in ("overridden", "table"):
        saved |= OVERRIDDEN
    elif case.calls[-1].rebuilt in ("edited file", "edited table"):
        saved = EDITED
    _expect_reading(ledger, "module arguments", 2, saved, exactly=False)
    _expect_reading(ledger, "module hyperparameters", 2, saved)


def _rebuilt_datamodule(case: Scenario, judge: Judge) -> None:
    """Expect a datamodule from a checkpoint to get its saved arguments and its state."""
    ledger = judge.run(case)
    _expect_loaded(ledger, "test")
    _expect_reading(ledger, "datamodule arguments", 2, DATA_HYPERPARAMETERS)
    states = [entry["arguments"]["state_dict"] for entry in ledger.entries("datamodule.load_state_dict", 2)]
    expect_sequence("the datamodule to load the state of", ["datamodule0"], states, ledger)


def _logged(case: Scenario, judge: Judge) -> None:
    """Expect the logger to get the hyperparameters of the module and the datamodule together."""
    _expect_reading(judge.run(case), "logged hyperparameters", 0, HYPERPARAMETERS | DATA_HYPERPARAMETERS)

"""What is frozen does not change, what is thawed learns, and a run leaves the model that its settings promise."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise
from statistics import fmean
from typing import Any

from conformance.checks.state import saved_model, scored_states
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.judging.states import (
    course,
    differences,
    expect_state,
    is_close,
    left_by,
    only,
    require_suites_optimizer,
    states_of,
)
from conformance.ledger import Ledger
from conformance.scenario import Call, Loader, Moment, Scenario
from conformance.scenario.arithmetic import LEARNING_RATE
from conformance.scenario.builtins import Always, BuiltIn, Checkpointing, built_in
from conformance.scenario.matrix import ENTRY_POINTS, again, evaluate, fit, scenario
from conformance.scenario.models import LINEAR, NORM, Backbone, State, norm_input_mean
from spec import Level

_BATCHES = 2
_ONE = Loader(1)
_TWO = Loader(_BATCHES)
_FIT = fit(_TWO, max_epochs=3)
_VALIDATED = fit(_TWO, val=(_ONE,), max_epochs=3)
_THIRD_STEP = Moment("module.training_step", 3)
_LATEST = Checkpointing(monitor=None, save_last=True)
_COUNTS = ("buffers/*num_batches_tracked", "buffers/updates")
"""Whole numbers have no mean."""


def _with_state(name: str, *calls: Call, using: BuiltIn | None = None, **options: Any) -> Scenario:
    """Build a scenario in which the whole state is read, perhaps `using` one of the trainer's own callbacks."""
    return scenario(name, *calls, **{"backbone": Backbone(), "built_ins": (using,) if using else (), **options})


def _fine_tuning(name: str, epoch: int, call: Call = _FIT, **options: Any) -> Scenario:
    """Build a fit whose backbone is thawed in that epoch."""
    callback = built_in("BackboneFinetuning", unfreeze_backbone_at_epoch=epoch, **options)
    return _with_state(name, call, using=callback, backbone=Backbone(trainable_only=True))


def _pruning(name: str, method: str = "l1_unstructured", **options: Any) -> Scenario:
    """Build a fit that prunes the linear layer after each of three epochs."""
    defaults = {"parameters_to_prune": "weight", "use_lottery_ticket_hypothesis": False}
    callback = built_in("ModelPruning", pruning_fn=method, **defaults | options)
    return _with_state(name, _VALIDATED, using=callback, checkpointing=_LATEST)


# Each with the training steps, from 0, in which the linear layer learns.
_BY_HAND = (
    (_with_state("throughout", _FIT, backbone=Backbone("groups", frozen=True)), range(0)),
    (_with_state("midway", replace(_FIT, freeze_at=_THIRD_STEP)), range(2)),
    (_with_state("thawed", replace(_FIT, thaw_at=_THIRD_STEP), backbone=Backbone(frozen=True)), range(2, 6)),
)
_FINE_TUNED = (
    _fine_tuning("frozen", 5),
    _fine_tuning("thawed", 1, verbose=True),
    _fine_tuning("at_once", 0),
    _fine_tuning("norm_frozen", 5, train_bn=False),
)
# The callback's options, and the backbone's rate in each epoch after thawing, as a share of the model's.
_RATES = {
    "ratio": ({"backbone_initial_ratio_lr": 0.25}, (0.25, 0.5, 1, 1)),
    "given": ({"backbone_initial_lr": LEARNING_RATE / 2, "should_align": False}, (0.5, 1, 2, 4)),
}
_AVERAGES = {
    "even": built_in("WeightAveraging"),
    "moving": built_in("EMAWeightAveraging", decay=0.5, device="cpu"),
    "sparse": built_in("EMAWeightAveraging", decay=0.5, update_every_n_steps=2),
    "late": built_in("EMAWeightAveraging", decay=0.5, update_starting_at_step=3),
    "by_epoch": built_in("EMAWeightAveraging", decay=0.5, update_every_n_steps=0, update_starting_at_epoch=0),
}
# The callback's options, and the interval of the module's own scheduler.
_STOCHASTIC: dict[str, tuple[dict[str, Any], str | None]] = {
    "from_epoch": ({"swa_epoch_start": 2}, None),
    "from_share": ({"swa_epoch_start": 0.5, "annealing_strategy": "linear"}, None),
    "scheduled": ({"swa_epoch_start": 2}, "epoch"),
    "statistics": ({"swa_epoch_start": 2}, None),
}
_AVERAGED_EPOCHS = 4
_ANNEALED_RATE = 0.01
# Each with the zeros among the layer's eight weights after each epoch.
_PRUNED = (
    (_pruning("share", amount=0.5, verbose=2), (4, 6, 7)),
    (_pruning("count", amount=Always(2), use_global_unstructured=False), (2, 4, 6)),
    (_pruning("after_validation", amount=2, prune_on_train_epoch_end=False), (2, 4, 6)),
    (
        _pruning("columns", "ln_structured", amount=1, pruning_dim=1, pruning_norm=1, use_global_unstructured=False),
        (2, 4, 6),
    ),
    (_pruning("never", apply_pruning=False, parameters_to_prune=()), (0, 0, 0)),
)
_SEARCHES = {
    "rate": built_in("LearningRateFinder", num_training_steps=3, update_attr=False),
    "batch_size": built_in("BatchSizeFinder", max_trials=1, steps_per_trial=1),
}


def checks() -> Iterator[Check]:
    reason = "What is frozen does not change, and what is thawed learns, or fine-tuning ruins or skips a layer."
    for case, steps in _BY_HAND:
        yield Check(f"weights/frozen.{case.name}", Level.MUST, reason, partial(_frozen_by_hand, case, steps))
    for case in _FINE_TUNED:
        yield Check(f"weights/fine_tuning.{case.name}", Level.MUST, reason, partial(_fine_tuned, case))
    reason = "A thawed backbone has the rates that were asked for, or its pretrained weights are washed out."
    for name in _RATES:
        yield Check(f"weights/fine_tuning.rates.{name}", Level.MUST, reason, partial(_backbone_rates, name))
    reason = "A fit that is told to end with its best weights does, or a worse model is tested and shipped."
    by_steps = fit(Loader(10), val=(_ONE,), max_epochs=1, val_check_interval=2)
    for name, call in (("epochs", fit(_TWO, val=(_ONE,), max_epochs=5)), ("within_epochs", by_steps)):
        case = _with_state(f"best_{name}", call, ends_with_best=True)
        yield Check(f"weights/best_at_end.{name}", Level.MUST, reason, partial(_ends_with_best, case))
    yield from _averaging_checks()
    reason = "Pruning leaves as many zeros as were asked for, and they stay, or the model is not as sparse as thought."
    for case, zeros in _PRUNED:
        yield Check(f"weights/pruned.{case.name}", Level.MUST, reason, partial(_pruned, case, zeros))
    reason = "Each pruning for a lottery ticket puts the first weights back, or the experiment is another one."
    yield Check("weights/pruned.lottery_ticket", Level.MUST, reason, partial(_lottery_ticket, 3))
    yield Check("weights/pruned.lottery_ticket.first", Level.MUST, reason, partial(_lottery_ticket, 1))
    reason = "A lottery ticket that is resampled starts from new weights, or the control experiment is no control."
    yield Check("weights/pruned.resampled", Level.MUST, reason, _resampled)
    reason = "A search for a rate or a batch size leaves no trace in the run, or that starts from the search's state."
    for name, callback in _SEARCHES.items():
        yield Check(f"weights/after_search.{name}", Level.MUST, reason, partial(_after_search, callback))
    reason = "A search for a batch size runs before an evaluation, which is then whole, or its scores are of a part."
    for stage, name in ENTRY_POINTS.items():
        yield Check(f"weights/after_search.{name}", Level.MUST, reason, partial(_search_in_evaluation, stage))


def _averaging_checks() -> Iterator[Check]:
    """Yield the checks of weight averaging, plain and stochastic."""
    reason = "Weight averaging validates, saves and ends with the average, and trains on without it, or it is wasted."
    for name, callback in _AVERAGES.items():
        yield Check(f"weights/average.{name}", Level.MUST, reason, partial(_averaged, callback, _LATEST))
    weights_only = replace(_LATEST, save_weights_only=True)
    yield Check("weights/average.weights_only", Level.MUST, reason, partial(_averaged, _AVERAGES["even"], weights_only))
    reason = "An evaluation of an averaged checkpoint uses the average, or the scores are another model's."
    for name, call in (("new_trainer", evaluate("test", _ONE)), ("same_trainer", again(evaluate("test", _ONE)))):
        case = _with_state(
            name, _FIT, replace(call, resume_from="last"), using=_AVERAGES["even"], checkpointing=_LATEST
        )
        yield Check(f"weights/average.loaded.{name}", Level.MUST, reason, partial(_average_loaded, case))
    reason = "Stochastic averaging ends with the mean of the epochs' weights, and statistics to fit, or it is wasted."
    for name in _STOCHASTIC:
        yield Check(f"weights/stochastic_average.{name}", Level.MUST, reason, partial(_stochastic, name))
    reason = "The last checkpoint of a fit with stochastic averaging holds the average, or it is lost with the process."
    yield Check("weights/stochastic_average.saved", Level.MUST, reason, _stochastic_saved)
    reason = "The statistics that stochastic averaging takes are those of the average alone, or they do not fit it."
    yield Check("weights/stochastic_average.running_mean", Level.MUST, reason, _statistics_of_average)


def _expect_learning(ledger: Ledger, prefix: str, steps: range, parts: Sequence[str] = ("weights",)) -> None:
    """Expect all that has a name with this prefix to change in these training steps, and in no others."""
    states = course(ledger)
    watched = [(part, name) for part in parts for name in states[0][part] if name.startswith(prefix)]
    for part in parts:
        expect(part in dict(watched), f"the model to have {part} whose names start with `{prefix}`", "none", ledger)
    for part, name in watched:
        changes = [before[part][name] != after[part][name] for before, after in pairwise(states)]
        seen = [step for step, changed in enumerate(changes) if changed]
        expect(seen == list(steps), f"{name} to change in the steps {list(steps)}", f"in {seen}", ledger)


def _frozen_by_hand(case: Scenario, steps: range, judge: Judge) -> None:
    """Expect the backbone to learn in just these steps, and the model's own weight in all."""
    ledger = judge.run(case)
    require_suites_optimizer(ledger)
    _expect_learning(ledger, "backbone.", steps)
    _expect_learning(ledger, "weight", range(6))


def _fine_tuned(case: Scenario, judge: Judge) -> None:
    """Expect the linear layer to learn once it is thawed, and the normalisation as `train_bn` says."""
    ledger = judge.run(case)
    options = case.built_ins[0].options
    thawed = range(options["unfreeze_backbone_at_epoch"] * _BATCHES, 6)
    _expect_learning(ledger, "weight", range(6))
    _expect_learning(ledger, LINEAR, thawed)
    _expect_learning(ledger, NORM, range(6 if options.get("train_bn", True) else 0), ("weights", "buffers"))


def _backbone_rates(name: str, judge: Judge) -> None:
    """Expect the thawed backbone to have its share of the model's rate in each epoch.

    The rate doubles with each epoch. Unless told otherwise, it stops at the rest of the model's.
    """
    options, shares = _RATES[name]
    ledger = judge.run(_fine_tuning(name, 1, fit(_ONE, max_epochs=5), lambda_func=Always(2.0), **options))
    rates = [state["optimizer"].get(f"{LINEAR}weight.lr", [0])[0] for state in states_of(ledger)[1:]]
    expected = [round(share * LEARNING_RATE, 6) for share in shares]
    expect_sequence("the backbone's rates", expected, [round(rate, 6) for rate in rates], ledger)


def _ends_with_best(case: Scenario, judge: Judge) -> None:
    """Expect the fit to leave the model of the validation that scored best."""
    ledger = judge.run(case)
    expect_state("the model that scored best", scored_states(ledger)[0], left_by(ledger), ledger)


def _combined(states: Sequence[State], combine: Callable[[Sequence[float]], float]) -> State:
    """Return the model in which each number is `combine` of that number in all the states."""

    def numbers(part: str, name: str) -> list[float]:
        return [combine(history) for history in zip(*(state[part][name] for state in states), strict=True)]

    return {part: {name: numbers(part, name) for name in values} for part, values in only(states[0]).items()}


def _average_after(steps: int, plain: list[State], callback: BuiltIn) -> State:
    """Return the average of a run's weights so far. Until there is one, that is the model being trained."""
    options = callback.options
    if every := options.get("update_every_n_steps", 1):
        taken = [step for step in range(options.get("update_starting_at_step", 0), steps) if step % every == 0]
    else:
        taken = list(range(_BATCHES - 1, steps, _BATCHES))

    def moving(values: Sequence[float]) -> float:
        return reduce(lambda mean, value: float(options["decay"] * mean + (1 - options["decay"]) * value), values)

    return _combined([plain[step + 1] for step in taken] or [plain[steps]], moving if "decay" in options else fmean)


def _averaged(callback: BuiltIn, saving: Checkpointing, judge: Judge) -> None:
    """Expect training to be as without averaging, and validation, the end and the file to have the average."""
    ledger = judge.run(_with_state("averaged", _VALIDATED, using=callback, checkpointing=saving))
    plain = course(judge.run(_with_state("unaveraged", _VALIDATED, checkpointing=_LATEST)))
    for step, (expected, seen) in enumerate(zip(plain, states_of(ledger), strict=False)):
        expect_state(f"step {step} to be as without averaging", only(expected), seen, ledger, _COUNTS)
    if "update_starting_at_epoch" not in callback.options:  # Either may come first at an epoch's end.
        for epoch, seen in enumerate(states_of(ledger, "val"), start=1):
            expected = _average_after(epoch * _BATCHES, plain, callback)
            expect_state(f"validation {epoch} to use the average so far", expected, seen, ledger, _COUNTS)
    average = _average_after(len(plain) - 1, plain, callback)
    expect_state("the fit to end with the average", average, left_by(ledger), ledger, _COUNTS)
    expect_state("the last file to hold the average", average, saved_model(ledger, "last", average), ledger, _COUNTS)


def _average_loaded(case: Scenario, judge: Judge) -> None:
    """Expect a test of the last checkpoint to use the average that the fit ended with."""
    ledger = judge.run(case)
    expect_state("the average", only(left_by(ledger)), states_of(ledger, "test", 1)[0], ledger, _COUNTS)


def _averaging_stochastically(name: str) -> Scenario:
    """Build the fit with that entry of `_STOCHASTIC`."""
    options, scheduler = _STOCHASTIC[name]
    callback = built_in("StochasticWeightAveraging", swa_lrs=_ANNEALED_RATE, annealing_epochs=1, **options)
    backbone = Backbone(keeps_statistics=name == "statistics")
    return _with_state(
        name, fit(_TWO, max_epochs=_AVERAGED_EPOCHS), using=callback, scheduler=scheduler, backbone=backbone
    )


def _epoch_means(ledger: Ledger) -> list[State]:
    """Return each mean of the epochs' weights that a sound trainer may end with.

    The second epoch is the first to count. A trainer may take each epoch's weights at its start or at its end.
    """
    ends = [entry["state"] for entry in ledger.entries("callback.on_train_epoch_end")][:_AVERAGED_EPOCHS]
    expect(len(ends) == _AVERAGED_EPOCHS, f"{_AVERAGED_EPOCHS} epochs", len(ends), ledger)
    return [only(_combined(taken, fmean), ["weights"]) for taken in (ends[:-1], ends, ends[1:])]


def _stochastic(name: str, judge: Judge) -> None:
    """Expect the rate to be annealed, and the fit to end with one of the sound means."""
    ledger = judge.run(_averaging_stochastically(name))
    epochs = _AVERAGED_EPOCHS
    rate = _ANNEALED_RATE
    states = states_of(ledger)
    final = left_by(ledger)
    expect(len(states) >= epochs * _BATCHES, f"{epochs} epochs of training", f"{len(states)} steps", ledger)
    last_rate = states[epochs * _BATCHES - 1]["optimizer"]["weight.lr"]
    expect(is_close(last_rate, [rate]), f"the rate to be annealed to {rate}", last_rate[0], ledger)
    means = _epoch_means(ledger)
    if all(differences(mean, final) for mean in means):
        expect_state("the fit to end with the mean of the epochs' weights", means[0], final, ledger)
    if name == "statistics":
        _expect_fitting_statistics([final], ledger)


def _statistics_of_average(judge: Judge) -> None:
    """Expect the running mean to be that of an averaged model, whichever weights the fit ends with."""
    ledger = judge.run(_averaging_stochastically("statistics"))
    _expect_fitting_statistics(_epoch_means(ledger), ledger)


def _stochastic_saved(judge: Judge) -> None:
    """Expect the last file to hold the weights that the fit ends with."""
    callback = built_in("StochasticWeightAveraging", swa_lrs=0.01, swa_epoch_start=2)
    ledger = judge.run(
        _with_state("saved", _FIT, using=callback, checkpointing=_LATEST, backbone=Backbone(keeps_statistics=False))
    )
    steps_of(ledger, "train")
    final = only(left_by(ledger), ["weights"])
    expect_state(
        "the last file to hold the model that the fit ends with", final, saved_model(ledger, "last", final), ledger
    )


def _expect_fitting_statistics(models: list[State], ledger: Ledger) -> None:
    """Expect the fit to end with the running mean of one of these models."""
    means = []
    for model in models:
        by_batch = [norm_input_mean(model["weights"], number) for number in range(_BATCHES)]
        means.append(list(map(fmean, zip(*by_batch, strict=True))))
    seen = left_by(ledger)["buffers"][f"{NORM}running_mean"]
    fits = any(is_close(mean, seen) for mean in means)
    expect(fits, f"the running mean of the averaged model, {means[0]}", seen, ledger)


def _zeros(state: State) -> set[int]:
    """Return the places of the linear layer's weights that are 0."""
    return {place for place, value in enumerate(state["weights"][f"{LINEAR}weight"]) if value == 0}


def _pruned(case: Scenario, zeros: tuple[int, ...], judge: Judge) -> None:
    """Expect that many zeros after each epoch, which stay, and a final model and file without masks."""
    ledger = judge.run(case)
    states = course(ledger)
    expected = [count for count in (0, *zeros) for _ in range(_BATCHES)][: 3 * _BATCHES + 1]
    expect_sequence("the zeros at each step", expected, [len(_zeros(state)) for state in states], ledger)
    for before, after in pairwise(map(_zeros, states)):
        expect(before <= after, f"the weights {sorted(before)} to stay at 0", sorted(after), ledger)
    final = only(states[-1])
    expect_sequence("in the end, just the buffers", list(states[0]["buffers"]), list(final["buffers"]), ledger)
    expect_state("the last file to hold the pruned model", final, saved_model(ledger, "last", final), ledger)


def _lottery_ticket(epochs: int, judge: Judge) -> None:
    """Expect the weights that are not pruned to have their first values after each of these epochs."""
    ledger = judge.run(_pruning("lottery_ticket", amount=1, use_lottery_ticket_hypothesis=True))
    name = f"{LINEAR}weight"
    (first, *later) = course(ledger)[::_BATCHES]
    expect(len(later) == 3, "3 epochs", len(later), ledger)
    for epoch, state in enumerate(later[:epochs], start=1):
        kept = [0 if place in _zeros(state) else value for place, value in enumerate(first["weights"][name])]
        expected = {"weights": state["weights"] | {name: kept}}
        expect_state(f"the first weights to be back after epoch {epoch}", expected, state, ledger)


def _resampled(judge: Judge) -> None:
    """Expect the weights after the first pruning to be near neither the first ones nor the trained ones."""
    ledger = judge.run(_pruning("resampled", amount=1, use_lottery_ticket_hypothesis=True, resample_parameters=True))
    name = f"{LINEAR}weight"
    states = course(ledger)
    first, trained, drawn = (states[step]["weights"][name] for step in (0, _BATCHES - 1, _BATCHES))
    for what, earlier in (("first", first), ("trained", trained)):
        is_near = all(abs(old - new) < 0.1 for old, new in zip(earlier, drawn, strict=True) if new)
        expect(not is_near, "new weights after the first epoch", f"the {what} ones", ledger)


def _search_in_evaluation(stage: str, judge: Judge) -> None:
    """Expect the search to take steps of its own, and the evaluation after it to be whole."""
    ledger = judge.run(_with_state("search", evaluate(stage, _TWO), using=_SEARCHES["batch_size"], provider="module"))
    seen = [step["batches"][0].number for step in steps_of(ledger, stage)]
    expect(len(seen) > _BATCHES, "the search to take steps before the call's own", f"{len(seen)} in all", ledger)
    expect_sequence("the call to end with the batches", range(_BATCHES), seen[-_BATCHES:], ledger)


def _after_search(callback: BuiltIn, judge: Judge) -> None:
    """Expect the run after a search to go through the states of a run without one."""
    plain = _with_state("search", fit(_TWO, val=(_ONE,)), provider="module", scheduler="step")
    ledger = judge.run(replace(plain, built_ins=(callback,)))
    expected = course(judge.run(plain))
    seen = course(ledger)
    expect(
        len(seen) > len(expected), "the search to take steps before the run's own", f"{len(seen) - 1} in all", ledger
    )
    for step, (expected_state, seen_state) in enumerate(zip(expected, seen[-len(expected) :], strict=True)):
        parts = only(expected_state, ("weights", "buffers", "trainability", "optimizer"))
        expect_state(f"the state after {step} steps to be as without a search", parts, seen_state, ledger)

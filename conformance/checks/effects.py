"""Training does to the weights what a calculation by hand does."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

from conformance.contract import Feature, Unsupported
from conformance.judging.coverage import called_owners, custom_scenario
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.judging.occasions import require_validation
from conformance.judging.plan import PlannedStep, plan
from conformance.ledger import Ledger
from conformance.scenario import Call, Loader, Scenario, arithmetic
from conformance.scenario.builtins import built_in
from conformance.scenario.matrix import MATRIX, RANKS_FIT, SIZED, VAL, evaluate, fit, from_matrix, scenario
from conformance.trace import Kind
from spec import Calling, Hook, Level, Owner, Site

WEIGHTS = "The weights at every step equal a hand calculation, or gradients are lost, stale or misscaled."
ESTIMATE = "The estimated number of optimizer steps is the number taken, or a schedule built on it ends wrongly."
COUNTERS = "The epoch and the global step count epochs and optimizer steps, which limits and loggers go by."
MODES = "Training steps run in train mode with gradients, and the others in eval mode without."
PREDICTIONS = "`predict` returns every step's result, in order, or predictions do not line up with inputs."
_Vector = list[float]
_FROM_MATRIX = from_matrix(
    "sized unsized accumulation unsized_accumulation accumulation_step_limit validation sanity_check manual",
    "skipped_step dataloader_iter combined_cycled limit_below accumulation_validation accumulation_above_length",
    "manual_step_limit step_limit stop_before_min_steps",
)
_WEIGHTS = (
    *_FROM_MATRIX.values(),
    scenario("accumulation_at_limit", fit(Loader(5), accumulate_grad_batches=2, limit_train_batches=3)),
    scenario("validation_in_window", fit(Loader(6), val=(VAL,), accumulate_grad_batches=3, val_check_interval=2)),
    scenario("clip_norm", fit(SIZED, gradient_clip_val=0.5, gradient_clip_algorithm="norm")),
    scenario("clip_value", fit(SIZED, gradient_clip_val=0.5, gradient_clip_algorithm="value")),
    scenario("clip_accumulated", fit(Loader(5), gradient_clip_val=0.5, accumulate_grad_batches=2)),
    scenario("skipped_in_window", fit(Loader(6), accumulate_grad_batches=3), skipped_batch=1),
    scenario("skipped_opening_window", fit(Loader(6), accumulate_grad_batches=3), skipped_batch=3),
    scenario("dataloader_iter_accumulation", fit(Loader(4), accumulate_grad_batches=2), steps="dataloader_iter"),
    scenario("manual_clip", fit(SIZED), manual=True, manual_clip_norm=0.5),
    scenario("later_window", fit(Loader(5), max_epochs=3), later_window=2),
)
_SCHEDULES = (
    scenario("each_step", fit(SIZED), scheduler="step"),
    scenario("each_epoch", fit(SIZED, max_epochs=3), scheduler="epoch"),
    scenario("each_epoch_unsized", fit(Loader(3, sized=False), max_epochs=3), scheduler="epoch"),
    scenario("each_epoch_limit", fit(Loader(4), max_epochs=3, limit_train_batches=2), scheduler="epoch"),
    scenario("each_epoch_validated", fit(Loader(4), val=(VAL,), val_check_interval=2), scheduler="epoch"),
    scenario("each_window", fit(Loader(5), accumulate_grad_batches=2), scheduler="step"),
    scenario("every_other_step", fit(SIZED, max_epochs=3), scheduler="step", scheduler_frequency=2),
    scenario("every_other_epoch", fit(VAL, max_epochs=5), scheduler="epoch", scheduler_frequency=2),
    scenario("each_step_validated", fit(Loader(4), val=(VAL,), val_check_interval=2), scheduler="step"),
    scenario("each_epoch_accumulated", fit(SIZED, max_epochs=3, accumulate_grad_batches=2), scheduler="epoch"),
    scenario("later_window", fit(Loader(4)), scheduler="step", later_window=2),
    scenario("left_to_manual_step", fit(SIZED), scheduler="step", manual=True),
    scenario("left_to_manual_epoch", fit(SIZED), scheduler="epoch", manual=True),
)
_RISING: dict[str, Any] = {"logs": "values", "scheduler": "epoch"}
_VALIDATED_TWICE = fit(VAL, val=(VAL,), max_epochs=4, val_check_interval=1)
_PLATEAUS = (
    scenario("plateau", fit(VAL, val=(VAL,), max_epochs=4, num_sanity_val_steps=1), monitor="val_mean", **_RISING),
    scenario("plateau_in_training", fit(VAL, max_epochs=4), monitor="train_mean", **_RISING),
    scenario("plateau_validated_twice", _VALIDATED_TWICE, monitor="val_mean", **_RISING),
    scenario("plateau_unsized", fit(Loader(2, sized=False), val=(VAL,), max_epochs=4), monitor="val_mean", **_RISING),
    scenario("plateau_limit", fit(Loader(4), max_epochs=4, limit_train_batches=2), monitor="train_mean", **_RISING),
    scenario("plateau_each_step", fit(SIZED), monitor="train_now", logs="values", scheduler="step"),
    scenario(
        "plateau_every_other_epoch",
        fit(VAL, val=(VAL,), max_epochs=7, check_val_every_n_epoch=2),
        monitor="val_mean",
        scheduler_frequency=2,
        **_RISING,
    ),
)
_CLOSURES = (
    scenario("plain", fit(SIZED), closure="twice"),
    scenario("clipped", fit(SIZED, gradient_clip_val=0.5), closure="twice"),
    scenario("autocast", fit(SIZED), closure="twice", precision="bf16-mixed"),
    scenario("without_gradients", fit(SIZED), closure="without gradients"),
)
_ESTIMATES = ("sized", "limit_fraction", "accumulation", "step_limit", "accumulation_step_limit")
_ESTIMATES_BY_STEPS = (
    scenario("steps_alone", fit(SIZED, max_epochs=-1, max_steps=7)),
    scenario("steps_alone_unsized", fit(Loader(3, sized=False), max_epochs=-1, max_steps=7)),
)
_COUNTED = ("unsized_accumulation", "accumulation_validation", "sanity_check", "stop_before_min_epochs")
_IN_MODES = from_matrix(
    "sized validation validation_interval sanity_check validate_sized test_sized predict_sized",
    "several_validation_loaders manual accumulation_validation predict_several test_several",
)
NO_INFERENCE = "With inference mode turned off no step runs in it, or one that needs gradients cannot have them."


def checks() -> Iterator[Check]:
    for case in _WEIGHTS:
        yield Check(f"effects/weights.{case.name}", Level.MUST, WEIGHTS, partial(expect_weights_by_hand, case))
    reason = "A schedule of windows is followed from its first epoch to its last, or updates have another size."
    yield Check("effects/weights.scheduled_windows", Level.MUST, reason, _scheduled_windows)
    for case in _SCHEDULES:
        reason = "The learning rate at every step is the one that the scheduler's interval and frequency give."
        yield Check(f"effects/schedule.{case.name}", Level.MUST, reason, partial(_schedule, case))
    for case in _PLATEAUS:
        reason = (
            "A plateau scheduler steps once an epoch, on that epoch's own metric, or the rate falls at wrong times."
        )
        yield Check(f"effects/schedule.{case.name}", Level.MUST, reason, partial(_plateau, case))
    reason = "Each call of an optimizer's closure runs the step afresh, or L-BFGS and its kind get wrong gradients."
    for case in _CLOSURES:
        yield Check(f"effects/closure.{case.name}", Level.MUST, reason, partial(_closure, case))
    for name in _ESTIMATES:
        yield Check(f"effects/estimate.{name}", Level.MUST, ESTIMATE, partial(expect_estimate, MATRIX[name]))
    for case in _ESTIMATES_BY_STEPS:
        yield Check(f"effects/estimate.{case.name}", Level.MUST, ESTIMATE, partial(expect_estimate, case))
    for name in ("sized", "accumulation", "manual", "validation_interval", "skipped_step", *_COUNTED):
        yield Check(f"effects/counters.{name}", Level.MUST, COUNTERS, partial(expect_counters, MATRIX[name]))
    reason = "Epoch hooks and validation see the epoch that they belong to, or checkpoints and logs are misnumbered."
    yield Check("effects/counters.in_hooks", Level.MUST, reason, _epoch_in_hooks)
    for name, case in _IN_MODES.items():
        yield Check(f"effects/modes.{name}", Level.MUST, MODES, partial(expect_modes, case))
    reason = "Evaluation builds no graph for gradients, which costs memory and time."
    yield Check("effects/modes.no_gradients", Level.SHOULD, reason, _no_gradients)
    for name in ("validation", "validate_sized", "test_sized", "predict_sized"):
        (call,) = MATRIX[name].calls
        case = scenario(name, replace(call, settings=replace(call.settings, inference_mode=False)))
        yield Check(f"effects/modes.no_inference.{name}", Level.MUST, NO_INFERENCE, partial(expect_no_inference, case))
    for name in ("sized", "unsized", "several_limit", "several_unsized"):
        yield Check(f"effects/predictions.{name}", Level.MUST, PREDICTIONS, partial(_predictions, f"predict_{name}"))
    reason = "Each optimizer step uses the mean gradient of all ranks, or the replicas drift apart."
    yield Check("effects/ranks", Level.MUST, reason, _ranks_weights)
    reason = "Ranks that were built with different weights go on from the first one's, or they are different models."
    for call, level in ((fit(Loader(4)), Level.MUST), (evaluate("test", Loader(4)), Level.SHOULD)):
        yield Check(f"effects/ranks.apart.{call.entry_point}", level, reason, partial(_start_together, call))


def custom_checks(hook: Hook) -> Iterator[Check]:
    reason = "A custom hook's caller gets the result of the module or provider, or that work is dropped."
    if hook.calling is Calling.PROVIDER or Owner.MODULE in hook.owners:
        yield Check(f"effects/custom.{hook.name}", hook.level, reason, partial(_custom, hook))


class _Calculation(NamedTuple):
    """What SGD with momentum makes of a run's training steps."""

    weights: list[_Vector]
    """Before each training step, and at the end."""
    gradients: list[_Vector]
    """That of each update, before clipping."""


def _clipped(gradient: _Vector, case: Scenario) -> _Vector:
    """Return the gradient after the scenario's clipping, by value or by norm."""
    settings = case.calls[0].settings
    limit = settings.gradient_clip_val or case.manual_clip_norm
    if not limit:
        return gradient
    if settings.gradient_clip_algorithm == "value":
        return [max(-limit, min(limit, part)) for part in gradient]
    return [part * min(1.0, limit / (math.hypot(*gradient) or limit)) for part in gradient]


def _by_hand(ledger: Ledger, steps: list[PlannedStep] | None = None) -> _Calculation:
    """Work out the run's training without torch, from the planned steps.

    Under a scheduler, the rate is the one that the step saw, which the checks of schedules judge.
    """
    case = ledger.scenario
    weights = list(arithmetic.INITIAL_WEIGHTS)
    velocity = [0.0, 0.0]
    rates = [step["learning_rate"] for step in ledger.select(Kind.STEP, "train")] if case.scheduler else []
    if None in rates or (rates and any(update.data.get("from_weights") for update in ledger.select(Kind.UPDATE))):
        raise Unsupported("The rates of the trainer's own optimizer are read from the weights, and judged instead.")
    history = []
    gradients = []
    window = []
    steps = steps or plan(ledger).of("train")
    for step, rate in zip(steps, chain(rates, repeat(arithmetic.LEARNING_RATE)), strict=False):
        history.append(weights)
        if step.batches[0].number != case.skipped_batch:
            window += [(batch.number, step.window) for batch in step.batches]
        if step.updates:
            # A window without a gradient, or with an infinite one, moves nothing.
            if window and all(number != case.overflowing_batch for number, _ in window):
                parts = [[part / size for part in arithmetic.gradient(weights, number)] for number, size in window]
                gradients.append([sum(axis) for axis in zip(*parts, strict=True)])
                weights, velocity = arithmetic.updated(weights, velocity, _clipped(gradients[-1], case), rate)
            window = []
    return _Calculation([*history, weights], gradients)


def expect_gradients(case: Scenario, judge: Judge) -> None:
    """Expect the hook before each update to see the gradient of the hand calculation."""
    ledger = judge.run(case)
    sites = [f"{owner}.on_before_optimizer_step" for owner in ("module", "callback")]
    # One witness is enough: the module if its hook ran, or else the first callback.
    entries = [entry for entry in next(filter(None, map(ledger.entries, sites)), []) if not entry["host"]]
    if not entries:
        raise judge.unsupported(sites)
    for expected, entry in zip(_by_hand(ledger).gradients, entries, strict=False):
        seen = entry.data.get("gradient")
        # A trainer may clip before the hook or after it.
        is_right = seen and any(math.dist(one, seen) < 1e-3 for one in (expected, _clipped(expected, case)))
        expect(is_right, f"{entry.name} to see the gradient {[round(part, 4) for part in expected]}", seen, ledger)


def expect_weights_by_hand(case: Scenario, judge: Judge) -> None:
    """Run the scenario, and expect the weights of the hand calculation throughout."""
    expect_weights(judge.run(case))


def expect_weights(ledger: Ledger, steps: list[PlannedStep] | None = None) -> None:
    """Expect the weights of the hand calculation before each training step, and at the end.

    `steps` are the training steps, where they are not those of the ledger's plan.
    """
    expected = _by_hand(ledger, steps).weights
    seen = [*(step["weights"] for step in ledger.select(Kind.STEP, "train")), ledger.outcomes[0].weights]
    # The trainer works in float32, so weights that agree to 1e-4, or large ones to five digits, count as the same.
    for index, (ours, theirs) in enumerate(zip(expected, seen, strict=False)):
        if math.dist(ours, theirs) < 1e-4 * max(1.0, math.hypot(*ours) / 10):
            seen[index] = ours
    expect_sequence("the weights before each step, and at the end,", _rounded(expected), _rounded(seen), ledger)


def _rounded(vectors: list[_Vector]) -> list[tuple[float, ...]]:
    return [tuple(round(part, 5) for part in vector) for vector in vectors]


def _scheduled_windows(judge: Judge) -> None:
    """Expect the weights that follow from a window whose size changes twice."""
    windows = built_in("GradientAccumulationScheduler", scheduling={0: 2, 1: 1, 3: 4})
    ledger = judge.run(scenario("scheduled_windows", fit(Loader(4), max_epochs=5), built_ins=(windows,)))
    sizes = [2, 1, 1, 4, 4]
    steps = [
        replace(step, window=sizes[step.epoch], updates=(step.batch_idx + 1) % sizes[step.epoch] == 0)
        for step in plan(ledger).of("train")
    ]
    expect_weights(ledger, steps)


def _closure(case: Scenario, judge: Judge) -> None:
    """Expect one step for each call of the closure, and the final weights of a plain run."""
    ledger = judge.run(case)
    planned = [step.batches for step in plan(ledger).steps for _ in range(1 + (case.closure == "twice"))]
    expect_sequence("steps on", planned, [step["batches"] for step in steps_of(ledger)], ledger)
    expected = _by_hand(ledger).weights[-1]
    seen = ledger.outcomes[0].weights
    expect(math.dist(expected, seen) < 1e-4, f"the weights {[round(part, 4) for part in expected]}", seen, ledger)


def _schedule(case: Scenario, judge: Judge) -> None:
    """Expect the scheduler's rates. A frequency in steps is also tried where updates and batches differ."""
    expect_rates(judge.run(case))
    if case.scheduler == "step" and case.scheduler_frequency > 1:
        accumulating = replace(case, calls=(fit(Loader(6), accumulate_grad_batches=2),))
        if not judge.lacks(accumulating):
            expect_rates(judge.run(accumulating))


def expect_rates(ledger: Ledger) -> None:
    """Expect each training step to have the rate that the scheduler's interval and frequency give.

    A frequency counts optimizer updates, or epochs, from the start of the run. A manual step has its own.
    """
    case = ledger.scenario
    rate = arithmetic.LEARNING_RATE
    expected = []
    for step in plan(ledger).of("train"):
        expected.append(rate)
        updates = step.updates and step.batches[0].number != case.overflowing_batch
        if case.scheduler == "step":
            due = updates
            elapsed = step.global_step
        else:
            due = step.ends_epoch
            elapsed = step.epoch
        if due and not case.manual and (elapsed + 1) % case.scheduler_frequency == 0:
            rate *= arithmetic.DECAY
    seen = [step["learning_rate"] for step in ledger.select(Kind.STEP, "train")]
    if seen and not any(seen):
        raise Unsupported("The weights do not show the rate of the trainer's own optimizer.")
    # Such an optimizer shows its rate only in the steps that update.
    seen[: len(expected)] = [ours if one is None else one for ours, one in zip(expected, seen, strict=False)]
    expect_sequence("the learning rates", expected, seen, ledger)


def _plateau(case: Scenario, judge: Judge) -> None:
    """Expect the rates of a plateau scheduler that looks at its metric just when it is due.

    The metric always rises, so the first look at it sets the best value and each later one halves the rate.
    """
    ledger = judge.run(case)
    elapsed = [step.global_step if case.scheduler == "step" else step.epoch for step in plan(ledger).of("train")]
    halvings = [max(0, count // case.scheduler_frequency - 1) for count in elapsed]
    expected = [arithmetic.LEARNING_RATE * arithmetic.DECAY**count for count in halvings]
    seen = [step["learning_rate"] for step in ledger.select(Kind.STEP, "train")]
    expect_sequence("the learning rates", expected, seen, ledger)


def expect_estimate(case: Scenario, judge: Judge) -> None:
    """Expect the estimate to be the number of updates, and asking for it to cost no batch."""
    ledger = judge.run(replace(case, reads_estimated_steps=True))
    seen = [event["steps"] for event in ledger.select(Kind.ESTIMATE)]
    expect_sequence("the estimate", [sum(step.updates for step in plan(ledger).steps)], seen, ledger)
    expected = [step.batches for step in plan(ledger).steps]
    seen = [step["batches"] for step in ledger.select(Kind.STEP)]
    expect_sequence("steps, after the estimate, on", expected, seen, ledger)


def expect_counters(case: Scenario, judge: Judge) -> None:
    """Run the scenario with its counters read, and expect them to be those of the plan."""
    expect_counted(judge.run(replace(case, uses_counters=True)))


def expect_counted(ledger: Ledger) -> None:
    """Expect the planned epoch and global step in each training step."""
    by_batch = ledger.capabilities.counts_batches
    steps = plan(ledger).of("train")
    expected = [(step.epoch, place if by_batch else step.global_step) for place, step in enumerate(steps)]
    seen = [tuple(step["counters"]) for step in ledger.select(Kind.STEP, "train")]
    expect_sequence("(epoch, global step) at each step", expected, seen, ledger)


def _epoch_in_hooks(judge: Judge) -> None:
    """Expect the hooks around epochs and validations to see their own epoch's number."""
    ledger = judge.run(replace(MATRIX["validation"], uses_counters=True))
    hooks = ("on_train_epoch_start", "on_validation_start", "on_validation_end", "on_train_epoch_end")
    sites = [f"{owner}.{hook}" for owner in ("module", "callback") for hook in hooks]
    # With none declared, the first of them makes the check unsupported.
    for site in list(filter(judge.has, sites)) or sites:
        judge.require(site)
        seen = [entry["counters"][0] for entry in ledger.entries(site)]
        first = int(judge.capabilities.advances_epoch_early and "epoch_start" not in site and seen[:1] == [1])
        expect_sequence(f"{site} to see the epochs", range(first, first + plan(ledger).runs["train"]), seen, ledger)


def expect_modes(case: Scenario, judge: Judge) -> None:
    """Expect train mode and gradients in training steps, and neither in the others."""
    ledger = judge.run(case)
    for step in steps_of(ledger):
        is_training = step.name == "train"
        training = step["modes"]["training"]
        grad = step["modes"]["grad"]
        wanted_grad = is_training or (judge.capabilities.evaluates_with_gradients and grad)
        expected = f"training={is_training}, grad={wanted_grad} in a {step.name} step"
        expect(training == is_training and grad == wanted_grad, expected, f"training={training}, grad={grad}", ledger)


def expect_no_inference(case: Scenario, judge: Judge) -> None:
    """Expect no step to run in inference mode, and the other modes to be as usual."""
    ledger = judge.run(case)
    for step in steps_of(ledger):
        expect(not step["in_inference_mode"], f"inference mode off in a {step.name} step", "on", ledger)
    expect_modes(case, judge)
    if case.calls[0].train:  # Training steps are never in inference mode, so they show nothing.
        require_validation(ledger)


def _no_gradients(judge: Judge) -> None:
    """Expect grad mode to be off in validation, whatever the adapter declares."""
    ledger = judge.run(MATRIX["validation"])
    expect(not any(step["modes"]["grad"] for step in steps_of(ledger, "val")), "grad mode off", "on", ledger)


def _predictions(name: str, judge: Judge) -> None:
    """Expect `predict` to return one result for each planned step, in order."""
    judge.require_feature(Feature.RETURNED_PREDICTIONS)
    ledger = judge.run(MATRIX[name])
    expected = [step.batches[0] for step in plan(ledger).steps]
    expect_sequence("predictions for", expected, ledger.outcomes[0].returned, ledger)


def _ranks_weights(judge: Judge) -> None:
    """Expect every rank to end with the weights that the mean of the ranks' gradients gives.

    The shards may be shuffled, so the calculation follows the batches that were seen.
    """
    ledger = judge.run(RANKS_FIT)
    weights = list(arithmetic.INITIAL_WEIGHTS)
    velocity = [0.0, 0.0]
    together = list(zip(*(rank.select(Kind.STEP, "train") for rank in ledger.ranks()), strict=False))
    expect(together, "training steps", "none", ledger)
    for steps in together:
        gradients = [arithmetic.gradient(weights, step["batches"][0].number) for step in steps]
        mean = [sum(parts) / len(steps) for parts in zip(*gradients, strict=True)]
        weights, velocity = arithmetic.updated(weights, velocity, mean)
    for number, rank in enumerate(ledger.ranks()):
        expected, seen = ([round(part, 4) for part in vector] for vector in (weights, rank.outcomes[0].weights))
        expect(math.dist(expected, seen) < 1e-3, f"rank {number} to end with the weights {expected}", seen, ledger)


def _start_together(call: Call, judge: Judge) -> None:
    """Expect both ranks to take their first step with the first rank's weights."""
    ledger = judge.run(scenario("ranks_apart", call, ranks=2, ranks_start_apart=True))
    seen = [tuple(steps_of(rank)[0]["weights"]) for rank in ledger.ranks()]
    expect_sequence("the ranks' first steps to have the weights", [arithmetic.INITIAL_WEIGHTS] * 2, seen, ledger)


def _custom(hook: Hook, judge: Judge) -> None:
    """Expect the caller of a custom hook to get the result of its provider, or of the module."""
    judge.require_feature(Feature.CUSTOM_HOOKS)
    giver = called_owners(hook)[0] if hook.calling is Calling.PROVIDER else Site(Owner.MODULE, hook)
    ledger = judge.run(custom_scenario(hook, with_datamodule=Site(Owner.DATAMODULE, hook) in called_owners(hook)))
    seen = [call["returned"] for call in ledger.select(Kind.CUSTOM_CALL)]
    expect(seen, "steps", "none", ledger)
    expect_sequence("the caller to get", [f"the result of {giver}"] * len(seen), seen, ledger)

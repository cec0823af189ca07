"""Turns a case into scenarios: its own call alone, and that call resumed, broken or made after another."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from conformance.explore.features import CHOICES, Case, in_order, label, without
from conformance.scenario import SPEC_STAGE, Call, Loader, Moment, Scenario, Settings
from conformance.scenario.builtins import Checkpointing, EarlyStop
from conformance.scenario.matrix import ENTRY_POINTS, SAVE

_AROUND_THE_CALL = ("resume", "fault", "earlier_call", "early_end", "stop_in_validation", "early_stopping", "ranks")
_BATCH_END = "callback.on_train_batch_end"
NEUTRAL = frozenset(
    {
        *("workers", "loader_hooks", "datamodule", "short_signature", "decorated", "open_signature", "profiler"),
        *("default_transfer", "module_hooks_only", "callback_hooks_only", "few_hooks", "several_callbacks"),
        *("checkpoints", "rate_monitor", "estimate", "loader_subclass", "time_to_spare"),
        *("console", "progress", "writer", "evaluated_in_turn", "no_inference_mode", "module_callbacks"),
    }
)
"""What should not matter to a call's steps and logged values."""


def _stage(case: Case) -> str:
    """Return the stage of the case's entry point."""
    return next((stage for stage, entry_point in ENTRY_POINTS.items() if entry_point in case), "train")


def alone(case: Case) -> Scenario:
    """Return the scenario of the case's own call, on new objects."""
    stage = _stage(case)
    case = without(case, _AROUND_THE_CALL) | (case & {"exception_checkpoint"})
    parts: dict[str, dict[str, Any]] = defaultdict(dict)
    for name in in_order(case):
        for key, value in CHOICES[name].changes.items():
            part, _, field = key.partition(".")
            parts[part][field] = value
    settings = {"max_epochs": 2, **parts["settings"]}
    options = parts["scenario"]
    call: dict[str, Any] = {name: Moment(*moment) for name, moment in parts["call"].items()}
    if stage == "train":
        train: dict[str, Any] = {"batches": 5, **parts["train"]}
        if "limit_beyond" in train:
            settings["limit_train_batches"] = train["batches"] + train.pop("limit_beyond")
        call["train"] = _training_loaders(case, train)
    if stage != "train" or "validation" in case:
        evaluated = "val" if stage == "train" else stage
        settings[f"limit_{evaluated}_batches"] = parts["evaluation"].pop("limit", 1.0)
        lengths: tuple[int, ...] = (2,) if stage == "train" else (3,)
        if "several_loaders" in case:
            lengths = (2, 3)
        call[evaluated] = tuple(Loader(length, **parts["evaluation"]) for length in lengths)
    if parts["saving"]:
        options["checkpointing"] = Checkpointing(**parts["saving"])
    if "plateau" in case:
        options.setdefault("logs", "score")
    options["uses_counters"] = "reloads" in case
    return Scenario(label(case), (Call(ENTRY_POINTS.get(stage, "fit"), Settings(**settings), **call),), **options)


def _training_loaders(case: Case, fields: dict[str, Any]) -> tuple[Loader, ...]:
    """Return the training loader with these fields and, if the case combines two, a second one without workers."""
    if fields.pop("overstated", False):
        fields["claims"] = fields["batches"] + 1
    first = Loader(**fields)
    if "combined" not in case:
        return (first,)
    # The first loader sets the epoch's length, whichever way they are combined.
    if case & {"cycled", "longest"}:
        batches = first.batches - 2
    elif "stateful" in case:
        batches = first.batches
    else:
        batches = first.batches + 1
    return first, replace(first, batches=batches, workers=0, persistent_workers=False)


def whole(case: Case) -> Scenario:
    """Return the scenario of `alone` with early stopping, if the case has it. Its steps then follow from no plan."""
    scenario = alone(case)
    if "early_stopping" not in case:
        return scenario
    return replace(scenario, name=f"{scenario.name}, stopping early", early_stop=EarlyStop())


def _with_calls(scenario: Scenario, how: str, *calls: Call) -> Scenario:
    """Return the scenario with these calls in place of its own, and `how` added to its name."""
    calls = tuple(replace(call, save_at=_in_last_callback(call.save_at, scenario.callbacks)) for call in calls)
    return replace(scenario, name=f"{scenario.name}, {how}", calls=calls)


def _in_last_callback(moment: Moment | None, callbacks: int) -> Moment | None:
    """Return the same moment on the last of several callbacks, since a moment counts the calls on all of them."""
    return moment and replace(moment, nth=moment.nth * callbacks)


def _sanity_steps(case: Case) -> int:
    """Return how many validation steps come before training."""
    return ("sanity_check" in case) * (1 + ("several_loaders" in case))


def on_ranks(scenario: Scenario) -> Scenario:
    """Return the scenario on two ranks, each of which takes as many batches as one process does."""

    def doubled(loader: Loader) -> Loader:
        return replace(loader, batches=2 * loader.batches) if is_sharded(loader) else loader

    def on_both(call: Call) -> Call:
        loaders: dict[str, Any] = {stage: tuple(map(doubled, call.loaders(stage))) for stage in SPEC_STAGE}
        return replace(call, **loaders)

    return replace(scenario, name=f"{scenario.name}, on two ranks", calls=tuple(map(on_both, scenario.calls)), ranks=2)


def is_sharded(loader: Loader) -> bool:
    """Return whether the ranks get different parts of the loader.

    A trainer cannot share out a stream, and leaves a `DistributedSampler` alone.
    """
    return loader.is_indexed and not loader.distributed


def resumed(case: Case, epoch_length: int) -> Scenario:
    """Return a scenario in which the case's call is interrupted, and the last of the calls finishes it."""
    scenario = whole(case)
    (call,) = scenario.calls
    again = replace(call, resume=True)
    # The first of these that the case has says where to save. Every such case has `resume`.
    positions = {
        "second_epoch": Moment(_BATCH_END, epoch_length + 1),
        "mid_epoch": Moment(_BATCH_END, min(2, epoch_length - 1)),
        "last_batch": Moment(_BATCH_END, epoch_length),
        "epoch_start": Moment("callback.on_train_epoch_start", 2),
        "validation_end": Moment("callback.on_validation_end", 1 + ("sanity_check" in case)),
        "validation_start": Moment("callback.on_validation_start", 1 + ("sanity_check" in case)),
        "in_validation": Moment("callback.on_validation_batch_end", 1 + _sanity_steps(case)),
        "batch_start": Moment("callback.on_train_batch_start", 2),
        "train_start": Moment("callback.on_train_start"),
        "resume": Moment("callback.on_train_epoch_end"),
    }
    one_epoch = replace(call, settings=replace(call.settings, max_epochs=1))
    if "from_last" in case:
        return _with_calls(scenario, "resumed", one_epoch, replace(call, resume_from="last"))
    if "after_crash" in case:
        crashing = replace(call, fault_at=Moment("module.training_step", epoch_length + 2))
        return _with_calls(scenario, "resumed", crashing, replace(call, resume_from="last", despite_error=True))
    if "train_end" in case:
        first: tuple[Call, ...] = (replace(one_epoch, save_at=Moment("callback.on_train_end")),)
    elif "after_fit" in case or (case.isdisjoint(list(positions)[:-1]) and "early_stopping" in case):
        first = (one_epoch, SAVE)
    elif "after_step_limit" in case:
        first = (replace(call, settings=replace(call.settings, max_steps=1)), SAVE)
    else:
        first = (replace(call, save_at=next(moment for name, moment in positions.items() if name in case)),)
    second = [replace(again, save_at=Moment(_BATCH_END), subfolder="second")] * ("twice" in case)
    return _with_calls(scenario, "resumed", *first, *second, replace(again, subfolder="third"))


def faulty(case: Case) -> Scenario:
    """Return the scenario in which the case's call meets its fault, in a dataset or in a hook."""
    scenario = alone(case)
    stage = _stage(case)
    (call,) = scenario.calls
    if "fault_in_dataset" in case:
        broken: dict[str, Any] = {stage: tuple(replace(loader, fails_at=1) for loader in call.loaders(stage))}
        return _with_calls(scenario, "with a broken dataset", replace(call, **broken))
    owner = "datamodule" if "datamodule" in case else "module"
    moments = {
        "fault_in_transfer": Moment(f"{owner}.transfer_batch_to_device", 2),
        "fault_at_epoch_end": Moment(f"callback.on_{SPEC_STAGE[stage]}_epoch_end"),
        "fault_in_evaluation": Moment("module.validation_step"),
        "fault_in_update": Moment("callback.on_before_optimizer_step"),
        "fault": Moment(f"module.{SPEC_STAGE[stage].step_name}", 2),
    }
    moment = next(moment for name, moment in moments.items() if name in case)
    kind: Any = "StopIteration" if "stop_iteration" in case else "error"
    return _with_calls(scenario, "with a fault", replace(call, fault_at=moment, fault=kind))


def ended_early(case: Case) -> Scenario:
    """Return the scenario in which a hook ends the first epoch, or asks to stop during a validation."""
    scenario = alone(case)
    if "early_end" in case:
        return _with_calls(
            scenario, "ended early", replace(scenario.calls[0], end_epoch_at=Moment("module.on_train_batch_start", 2))
        )
    moment = Moment("module.validation_step", 1 + _sanity_steps(case))
    return _with_calls(scenario, "stopped in validation", replace(scenario.calls[0], stop_at=moment))


def later(case: Case) -> Scenario | None:
    """Return the scenario in which the case's call follows one with other loaders.

    That is `None` for two fits of one trainer, whose counters may go on.
    """
    scenario = alone(case)
    (call,) = scenario.calls
    named = (name for name in ("fit", *ENTRY_POINTS.values()) if f"earlier_{name}" in case)
    entry_point: Any = next(named, call.entry_point)
    if "same_trainer" in case and entry_point == "fit" and (call.train or "reloads" in case):
        return None
    if entry_point == "validate" and call.train and not call.val and scenario.provider != "argument":
        return None  # The fit would find the hook that gave the validation its loader.
    stage = next((stage for stage, name in ENTRY_POINTS.items() if name == entry_point), "train")
    loaders: dict[str, Any] = {stage: (Loader(4),)}
    if stage == "train":
        loaders = {"train": (Loader(6),) * max(1, len(call.train)), "val": (Loader(4),) * bool(call.val)}
    fault = Moment(f"module.{SPEC_STAGE[stage].step_name}", 2) if "earlier_fault" in case else None
    shares_trainer = "same_trainer" in case
    first = Call(
        entry_point, call.settings, **loaders, fault_at=fault, subfolder="first" if shares_trainer else "other"
    )
    second = replace(
        call, new_trainer=not shares_trainer, new_module="new_module" in case, resets_weights=True, despite_error=True
    )
    return _with_calls(scenario, "after another call", first, second)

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
    return next((stage for stage, entry_point in ENTRY_POINTS.items() if entry_point in case), "train")


def alone(case: Case) -> Scenario:
    """The case's call, on new objects."""
    case, stage = without(case, _AROUND_THE_CALL) | (case & {"exception_checkpoint"}), _stage(case)
    parts: dict[str, dict[str, Any]] = defaultdict(dict)
    for name in in_order(case):
        for key, value in CHOICES[name].changes.items():
            parts[key.partition(".")[0]][key.partition(".")[2]] = value
    settings, options = {"max_epochs": 2, **parts["settings"]}, parts["scenario"]
    call: dict[str, Any] = {name: Moment(*moment) for name, moment in parts["call"].items()}
    if stage == "train":
        train: dict[str, Any] = {"batches": 5, **parts["train"]}
        if "limit_beyond" in train:
            settings["limit_train_batches"] = train["batches"] + train.pop("limit_beyond")
        if train.pop("overstated", False):
            train["claims"] = train["batches"] + 1
        more = -2 if case & {"cycled", "longest"} else "stateful" not in case
        other = replace(Loader(**train), batches=train["batches"] + more, workers=0)
        call["train"] = (Loader(**train), *[replace(other, persistent_workers=False)] * ("combined" in case))
    if stage != "train" or "validation" in case:
        evaluated = "val" if stage == "train" else stage
        settings[f"limit_{evaluated}_batches"] = parts["evaluation"].pop("limit", 1.0)
        lengths = (2, 3) if "several_loaders" in case else (2,) if stage == "train" else (3,)
        call[evaluated] = tuple(Loader(length, **parts["evaluation"]) for length in lengths)
    if parts["saving"]:
        options["checkpointing"] = Checkpointing(**parts["saving"])
    if "plateau" in case:
        options.setdefault("logs", "score")
    options["uses_counters"] = "reloads" in case
    return Scenario(label(case), (Call(ENTRY_POINTS.get(stage, "fit"), Settings(**settings), **call),), **options)


def whole(case: Case) -> Scenario:
    """As `alone`, and with early stopping, after which the steps no longer follow from the flags."""
    each = alone(case)
    return (
        replace(each, name=f"{each.name}, stopping early", early_stop=EarlyStop()) if "early_stopping" in case else each
    )


def _with(each: Scenario, how: str, *calls: Call) -> Scenario:
    calls = tuple(replace(call, save_at=_in_last_callback(call.save_at, each.callbacks)) for call in calls)
    return replace(each, name=f"{each.name}, {how}", calls=calls)


def _in_last_callback(moment: Moment | None, callbacks: int) -> Moment | None:
    """A moment counts the calls on all callbacks."""
    return moment and replace(moment, nth=moment.nth * callbacks)


def _sanity_steps(case: Case) -> int:
    return ("sanity_check" in case) * (1 + ("several_loaders" in case))


def on_ranks(each: Scenario) -> Scenario:
    """On two ranks, each of which takes as many batches as one process does."""

    def doubled(loader: Loader) -> Loader:
        return replace(loader, batches=2 * loader.batches) if is_sharded(loader) else loader

    def on_both(call: Call) -> Call:
        loaders: dict[str, Any] = {stage: tuple(map(doubled, call.loaders(stage))) for stage in SPEC_STAGE}
        return replace(call, **loaders)

    return replace(each, name=f"{each.name}, on two ranks", calls=tuple(map(on_both, each.calls)), ranks=2)


def is_sharded(loader: Loader) -> bool:
    """A trainer cannot share out a stream, and leaves a `DistributedSampler` alone."""
    return loader.is_indexed and not loader.distributed


def resumed(case: Case, epoch_length: int) -> Scenario:
    """The call is interrupted, and the last of the scenario's calls finishes it."""
    each = whole(case)
    (call,) = each.calls
    again = replace(call, resume=True)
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
        return _with(each, "resumed", one_epoch, replace(call, resume_from="last"))
    if "after_crash" in case:
        crashing = replace(call, fault_at=Moment("module.training_step", epoch_length + 2))
        return _with(each, "resumed", crashing, replace(call, resume_from="last", despite_error=True))
    if "train_end" in case:
        first: tuple[Call, ...] = (replace(one_epoch, save_at=Moment("callback.on_train_end")),)
    elif "after_fit" in case or (case.isdisjoint(list(positions)[:-1]) and "early_stopping" in case):
        first = (one_epoch, SAVE)
    elif "after_step_limit" in case:
        first = (replace(call, settings=replace(call.settings, max_steps=1)), SAVE)
    else:
        first = (replace(call, save_at=next(moment for name, moment in positions.items() if name in case)),)
    second = [replace(again, save_at=Moment(_BATCH_END), subfolder="second")] * ("twice" in case)
    return _with(each, "resumed", *first, *second, replace(again, subfolder="third"))


def faulty(case: Case) -> Scenario:
    each, stage = alone(case), _stage(case)
    (call,) = each.calls
    if "fault_in_dataset" in case:
        broken: dict[str, Any] = {stage: tuple(replace(loader, fails_at=1) for loader in call.loaders(stage))}
        return _with(each, "with a broken dataset", replace(call, **broken))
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
    return _with(each, "with a fault", replace(call, fault_at=moment, fault=kind))


def ended_early(case: Case) -> Scenario:
    each = alone(case)
    if "early_end" in case:
        return _with(each, "ended early", replace(each.calls[0], end_epoch_at=Moment("module.on_train_batch_start", 2)))
    moment = Moment("module.validation_step", 1 + _sanity_steps(case))
    return _with(each, "stopped in validation", replace(each.calls[0], stop_at=moment))


def later(case: Case) -> Scenario | None:
    """The call follows one with other loaders. `None` for two fits of one trainer, whose counters may go on."""
    each = alone(case)
    (call,) = each.calls
    named = (name for name in ("fit", *ENTRY_POINTS.values()) if f"earlier_{name}" in case)
    entry_point: Any = next(named, call.entry_point)
    if "same_trainer" in case and entry_point == "fit" and (call.train or "reloads" in case):
        return None
    if entry_point == "validate" and call.train and not call.val and each.provider != "argument":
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
    return _with(each, "after another call", first, second)

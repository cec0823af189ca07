"""A scenario: what to ask of a trainer, as plain data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from conformance.contract import Feature
from conformance.scenario.builtins import BuiltIn, Checkpointing, EarlyStop
from conformance.scenario.calls import SPEC_STAGE, STAGES, Call, Loader, Moment, Settings, differs, needs_of
from conformance.scenario.idioms import Idioms
from conformance.scenario.models import Backbone
from spec import REGISTRY, Calling, Default, Hook, Owner, Site, Stage
from spec.registry import STANDARD_KEYS

__all__ = ["SPEC_STAGE", "STAGES", "Call", "Loader", "Moment", "Scenario", "Settings"]

TRANSFER_HOOKS = [hook.name for hook in REGISTRY.hooks if hook.calling is Calling.PROVIDER and hook.parameters]
LOGGING_HOOKS = [
    f"on_{stage}_{moment}"
    for stage in ("train", "validation", "test")
    for moment in ("epoch_start", "batch_start", "batch_end", "epoch_end")
]


def stage_of(hook: Hook) -> str:
    """Return the short name of the hook's stage. One that has none runs in training too."""
    return (hook.stage or Stage.TRAIN).short_name


def custom_arguments(hook: Hook) -> dict[str, str]:
    """Return what a step passes to a custom hook."""
    return {parameter.name: f"the value of {parameter.name}" for parameter in hook.parameters}


@dataclass(frozen=True)
class Scenario:
    """The calls to make of a trainer, and how the program around them is written."""

    name: str = field(compare=False)
    calls: tuple[Call, ...]
    provider: Literal["argument", "module", "datamodule"] = "argument"
    """Where loaders come from."""
    combine: str | None = None
    callbacks: int = 1
    ranks: int = 1
    """With more than one, `run` is called in that many processes, set up as `torchrun` does."""
    profiled: bool = False
    components: bool = False
    """Graft hook bodies on the strategy and the precision too."""
    logger: bool = False
    device_stats: bool = False
    """Turn on the trainer's own monitor of device stats."""
    logs: (
        Literal[
            "every option",
            "values",
            "values in hooks",
            "no batch size",
            "batch numbers",
            "one name for each loader",
            "score",
            "in steps",
            "in hooks",
            "some batches",
            "tensors",
            "reserved names",
            "metric objects",
            "shared metric object",
            "synced",
            "synced steps",
            "unsent",
            "shapes",
            "own step",
            "on the bar",
        ]
        | None
    ) = None
    manual: bool = False
    manual_clip_norm: float | None = None
    scheduler: Literal["step", "epoch"] | None = None
    scheduler_frequency: int = 1
    monitor: str | None = None
    """Make the scheduler one that decays each time this metric has risen."""
    steps: Literal["full", "shortened", "decorated", "dataloader_iter", "open"] = "full"
    skipped_batch: int | None = None
    """The training step returns `None` for the batch with this index."""
    transfer: Literal["stamp", "reshape", "default", "split"] = "stamp"
    """With `split`, the datamodule has the middle transfer hook only."""
    deprecated_hooks: bool = False
    reads_estimated_steps: bool = False
    keeps_defaults: bool = False
    """Leave the hooks that have a built-in default alone, since overriding one can change what a trainer does."""
    frozen_part: bool = False
    """One submodule starts in eval mode."""
    uses_counters: bool = False
    stray_method: str | None = None
    """The module has a method of this name, which is no hook of the registry."""
    delayed: bool = False
    """Each hook and each pull takes a moment, to be found in the profile."""
    custom_hook: Hook | None = None
    """The one hook from outside the standard registry that has bodies here."""
    bridged: bool = True
    """Otherwise leave out the adapter's `bridges`, to show whether the trainer needs them."""
    reports: bool = False
    """Pass what the trainer itself reports to `kit.reported`."""
    batch_size: int = 1
    """With more than 1, which needs `reports`, a loader's `batches` are its samples."""
    checkpointing: Checkpointing | None = None
    early_stop: EarlyStop | None = None
    rate_monitor: bool = False
    """Turn on the trainer's own logging of the learning rate, at each step."""
    precision: Literal["64-true", "bf16-mixed", "16-mixed"] | None = None
    """With `16-mixed`, give the trainer `kit.network.build_scaler()`."""
    overflowing_batch: int | None = None
    """The gradient of the training batch with this number is infinite."""
    raw_optimizer: bool = False
    """A manual step uses the optimizer that it built, and not the trainer's wrapper of it."""
    hooks_on: Literal["all", "module", "callback", "none"] = "all"
    """Which owners have the hooks that only notify."""
    unwatched_profiler: bool = False
    """Use the trainer's profiler as it is, without telling the kit of its spans."""

    combine_evaluation: Literal["min_size", "max_size_cycle", "max_size", "sequential"] | None = None
    later_window: int | None = None
    """The trainer's own schedule makes this the accumulation window, from the second epoch on."""
    prediction_writer: bool = False
    """Pass what the trainer's own prediction writer is handed to `kit.predictions_written`."""
    reads_progress: bool = False
    console: bool = False
    """Leave the trainer's progress bar and model summary on."""
    container: Literal["named_tuple", "dataclass", "frozen_dataclass", "default_dict", "own_class"] | None = None
    """What a batch comes in, where the trainer moves it by itself."""
    closure: Literal["twice", "without gradients"] | None = None
    """The optimizer calls its closure twice in each step, as L-BFGS may, or with grad mode off."""
    decorates_steps: bool = False
    """Steps of any signature are behind a decorator."""
    ranks_start_apart: bool = False
    """Each rank has its own seed and first weights, as where a program sets no seed."""
    callbacks_from_module: bool = False
    """The module gives the trainer all of its callbacks, the built-in ones too."""
    diverges_at: int | None = None
    """The score is NaN after this many updates."""
    backbone: Backbone | None = None
    """The model is larger, and the whole state is read at each step and after each call."""
    built_ins: tuple[BuiltIn, ...] = ()
    ends_with_best: bool = False
    """Turn on the setting by which a fit leaves the model with the weights that had the lowest score."""
    hyperparameters: Literal["arguments", "named", "ignoring", "keywords", "dict", "namespace"] | None = None
    """How the module takes the suite's hyperparameters, and which of them it saves."""
    file_logger: bool = False
    """The trainer has its own CSV logger."""
    idioms: Idioms | None = None

    @property
    def counts_updates(self) -> bool:
        """Whether the model keeps the number of its updates among its weights, as its score needs."""
        return bool(self.checkpointing or self.early_stop or self.ends_with_best or self.monitor == "score")

    @property
    def reads_console(self) -> bool:
        """Whether what the trainer prints is evidence."""
        return bool(self.idioms or (self.console and self.built_ins))

    def __str__(self) -> str:
        options = _changes(self, "name", "calls")
        calls = "; then ".join(f"{call.entry_point}({_changes(call, 'entry_point')})" for call in self.calls)
        return f"{self.name}: {calls}" + (f", with {options}" if options else "")

    def defines(self, site: Site) -> bool:
        """Return whether the suite gives this hook a body here."""
        owner, hook = site
        if hook.key not in STANDARD_KEYS and hook != self.custom_hook:
            return False
        is_custom_provider = hook == self.custom_hook and hook.calling is Calling.PROVIDER
        if is_custom_provider and self.provider == "datamodule" and owner is hook.owners[0] is Owner.MODULE:
            return False  # It would hide the datamodule's.
        if owner.is_component:
            return self.components
        if self.hooks_on not in ("all", owner) and _only_notifies(hook):
            return any(moment.site == str(site) for moment in self.moments())
        if owner is Owner.DATAMODULE and self.provider != "datamodule":
            return False
        if owner is Owner.DATAMODULE and self.transfer == "split" and hook.name in TRANSFER_HOOKS:
            return hook.name == TRANSFER_HOOKS[1]
        if hook.replaced_by or hook.name in _REPLACEMENTS:
            return bool(hook.replaced_by) == self.deprecated_hooks
        if self.keeps_defaults and hook.default is Default.BUILT_IN and not hook.via_strategy:
            return False
        if hook.refuses_dataloader_iter and self.steps == "dataloader_iter":
            return False
        if hook.calling is Calling.PROVIDER and hook.default is Default.REQUIRED:
            return owner == self.provider and any(call.loaders(stage_of(hook)) for call in self.calls)
        return not (hook.calling is Calling.PROVIDER and self.transfer == "default")

    def needs(self) -> set[Feature]:
        """Return the features that an adapter has to declare before it is given this scenario."""
        # Such a step has no `batch_idx`, which a trainer may insist on in evaluation.
        evaluates_from_iterator = self.steps == "dataloader_iter" and not self.calls[0].train
        needs = {
            Feature.LOADER_HOOKS: self.provider != "argument",
            Feature.DATAMODULE: self.provider == "datamodule",
            Feature.COMBINED_LOADERS: self.combine,
            Feature.RANKS: self.ranks > 1,
            Feature.DEVICE_STATS: self.device_stats,
            Feature.PROFILER: self.profiled,
            Feature.COMPONENTS: self.components,
            Feature.LOGGERS: self.logger,
            Feature.LOGGING: self.logs,
            Feature.MANUAL_OPTIMIZATION: self.manual,
            Feature.EPOCH_SCHEDULERS: self.scheduler == "epoch",
            Feature.STEP_SCHEDULERS: self.scheduler == "step",
            Feature.SCHEDULER_FREQUENCY: self.scheduler_frequency > 1,
            Feature.HOOK_METHODS: self.steps == "decorated" or self.decorates_steps or self.stray_method,
            Feature.OPEN_SIGNATURES: self.steps == "open",
            Feature.SEVERAL_CALLBACKS: self.callbacks > 1,
            Feature.SHORT_SIGNATURES: self.steps == "shortened" or evaluates_from_iterator,
            Feature.DATALOADER_ITER: self.steps == "dataloader_iter",
            Feature.PLATEAU_SCHEDULERS: self.monitor,
            Feature.STEP_ESTIMATE: self.reads_estimated_steps,
            Feature.SKIPPED_STEPS: self.skipped_batch is not None,
            Feature.COUNTERS: self.uses_counters,
            Feature.EARLY_STOPPING: self.early_stop,
            Feature.RATE_MONITOR: self.rate_monitor,
            Feature.DOUBLE_PRECISION: self.precision == "64-true",
            Feature.AUTOCAST: self.precision == "bf16-mixed",
            Feature.LOSS_SCALING: self.precision == "16-mixed",
            Feature.METRIC_OBJECTS: "metric object" in str(self.logs),
            Feature.SYNCED_METRICS: self.logs in ("synced", "synced steps"),
            Feature.COMBINED_EVALUATION: self.combine_evaluation or self.combine == "max_size",
            Feature.ACCUMULATION_SCHEDULE: self.later_window,
            Feature.PREDICTION_WRITER: self.prediction_writer,
            Feature.PROGRESS: self.reads_progress,
            Feature.CONTAINERS: self.container,
            Feature.CLOSURES: self.closure,
            Feature.MODULE_CALLBACKS: self.callbacks_from_module,
            Feature.SYNCED_START: self.ranks_start_apart,
            Feature.CONSOLE: self.console,
            Feature.BUILT_IN_CALLBACKS: self.built_ins,
            Feature.ENDS_WITH_BEST: self.ends_with_best,
            Feature.HYPERPARAMETERS: self.hyperparameters or self.file_logger,
            Feature.IDIOMS: self.idioms,
        }
        own = {feature for feature, needed in needs.items() if needed}
        return own.union(*map(needs_of, self.calls), self.checkpointing.needs() if self.checkpointing else ())

    def is_basic(self) -> bool:
        """Return whether it only trains on one ordinary loader, which no adapter may decline."""
        ordinary = all(loader == Loader(loader.batches) for call in self.calls for loader in call.train)
        undisturbed = not any(call.terminate_at for call in self.calls)
        return (
            ordinary
            and undisturbed
            and not (self.needs() or self.reports)
            and self.custom_hook is None
            and self.backbone is None
            and self.hooks_on == "all"
        )

    def moments(self) -> Iterator[Moment]:
        """Yield each moment at which a hook stops, saves, ends an epoch, raises or sends a signal."""
        for call in self.calls:
            yield from filter(None, (call.stop_at, call.save_at, call.end_epoch_at, call.fault_at, call.terminate_at))


_REPLACEMENTS = {hook.replaced_by for hook in REGISTRY.hooks}


def _only_notifies(hook: Hook) -> bool:
    """Return whether the hook tells the module and the callbacks of something, and has no result."""
    return hook.name.startswith("on_") and hook.calling is Calling.BROADCAST and Owner.CALLBACK in hook.owners


def _changes(record: Any, *leave_out: str) -> str:
    """Return the fields that differ from their defaults, as text."""
    parts = []
    for member in fields(record):
        value = getattr(record, member.name)
        if member.name in leave_out or not differs(value, member.default):
            continue
        if isinstance(value, Settings):
            parts.append(_changes(value))
        elif isinstance(value, Checkpointing | EarlyStop | Backbone | Idioms):
            parts.append(f"{member.name}=[{_changes(value)}]")
        elif isinstance(value, Moment):
            parts.append(f"{member.name}={value.site} #{value.nth}")
        elif isinstance(value, Hook):
            parts.append(f"{member.name}={value.name}")
        elif member.name == "built_ins":
            parts += map(str, value)
        elif isinstance(value, tuple) and member.name in STAGES:
            parts.append(f"{member.name}=" + "+".join(f"[{_changes(loader)}]" for loader in value))
        else:
            parts.append(f"{member.name}={value}")
    return ", ".join(parts)

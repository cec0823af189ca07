"""A scenario: what to ask of a trainer, as plain data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from conformance.contract import Feature
from conformance.scenario.builtins import Checkpointing, EarlyStop
from spec import REGISTRY, Calling, Default, Hook, Owner, Site, Stage
from spec.registry import STANDARD_KEYS

SPEC_STAGE = {stage.short_name: stage for stage in Stage}
STAGES = tuple(SPEC_STAGE)
TRANSFER_HOOKS = [hook.name for hook in REGISTRY.hooks if hook.calling is Calling.PROVIDER and hook.parameters]
LOGGING_HOOKS = [
    f"on_{stage}_{moment}"
    for stage in ("train", "validation", "test")
    for moment in ("epoch_start", "batch_start", "batch_end", "epoch_end")
]


def stage_of(hook: Hook) -> str:
    """The short name of the hook's stage. One that has none runs in training too."""
    return (hook.stage or Stage.TRAIN).short_name


def custom_arguments(hook: Hook) -> dict[str, str]:
    """What a step passes to a custom hook."""
    return {each.name: f"the value of {each.name}" for each in hook.parameters}


@dataclass(frozen=True)
class Loader:
    batches: int
    sized: bool = True
    claims: int | None = None
    """The length that it reports, where that is not the truth."""
    stream: bool = False
    """Each pass goes on from where the last one stopped."""
    stateful: bool = False
    """It has `state_dict` and `load_state_dict`."""
    epoch_sampler: bool = False
    """Its sampler has `set_epoch`."""
    distributed: bool = False
    """That sampler is torch's `DistributedSampler`."""
    batch_sampler: Literal["own", "torch"] | None = None
    """It has a batch sampler: its own, which has `set_epoch`, or torch's, around a sampler that has."""
    subclass: bool = False
    """Its class takes other arguments than `DataLoader` does."""
    workers: int = 0
    persistent_workers: bool = False
    fails_at: int | None = None
    """The number of a batch whose dataset raises."""


@dataclass(frozen=True)
class Settings:
    """A trainer's settings, with the names and meanings of Lightning's arguments."""

    max_epochs: int = 1
    max_steps: int = -1
    min_epochs: int | None = None
    min_steps: int | None = None
    limit_train_batches: int | float = 1.0
    limit_val_batches: int | float = 1.0
    limit_test_batches: int | float = 1.0
    limit_predict_batches: int | float = 1.0
    val_check_interval: int | float = 1.0
    check_val_every_n_epoch: int | None = 1
    num_sanity_val_steps: int = 0
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str | None = None
    reload_dataloaders_every_n_epochs: int = 0
    log_every_n_steps: int = 1

    def as_arguments(self) -> dict[str, Any]:
        defaults = asdict(Settings())
        return {name: value for name, value in asdict(self).items() if (value, defaults[name]) != (None, None)}

    def limit(self, stage: str) -> int | float:
        limit: int | float = getattr(self, f"limit_{stage}_batches")
        return limit

    def batch_limit(self, stage: str) -> int | None:
        """The stage's limit as a number of batches, or `None`. Without `Feature.FRACTIONS`, it is one or the other."""
        limit = self.limit(stage)
        return limit if isinstance(limit, int) else None


@dataclass(frozen=True)
class Moment:
    """The `nth` time, from 1, that a hook runs in a call."""

    site: str
    nth: int = 1


@dataclass(frozen=True)
class Call:
    """One call of an entry point. `save_checkpoint` saves to the kit's path, and `resume` loads from it."""

    entry_point: Literal["fit", "validate", "test", "predict", "save_checkpoint"]
    settings: Settings = Settings()
    train: tuple[Loader, ...] = ()
    val: tuple[Loader, ...] = ()
    test: tuple[Loader, ...] = ()
    predict: tuple[Loader, ...] = ()
    new_trainer: bool = True
    """Build a trainer from `settings`, with new callbacks. Otherwise the previous call's is used."""
    new_module: bool = True
    resume: bool = False
    stop_at: Moment | None = None
    save_at: Moment | None = None
    end_epoch_at: Moment | None = None
    """The hook returns -1."""
    fault_at: Moment | None = None
    fault: Literal["error", "StopIteration", "no_message", "subclass", "structured", "KeyboardInterrupt"] = "error"
    terminate_at: Moment | None = None
    """The process gets SIGTERM."""
    damage: str | None = None
    """What happens to the checkpoint before this call: it is `truncated`, or has a bit `flipped`."""
    despite_error: bool = False
    """Make this call even if an earlier one raised."""
    resume_from: Literal["best", "last", "found"] | None = None
    """Load that one of the checkpoints which the trainer has saved by itself. `found` is the last, without its path."""
    subfolder: str = "first"
    """Where, in `kit.folder / "kept"`, a new trainer saves those."""
    resets_weights: bool = False
    """The suite puts the first weights back into the module, so that the call can be compared with a first one."""

    def loaders(self, stage: str) -> tuple[Loader, ...]:
        loaders: tuple[Loader, ...] = getattr(self, stage)
        return loaders


@dataclass(frozen=True)
class Scenario:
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

    @property
    def counts_updates(self) -> bool:
        """Whether the model keeps the number of its updates among its weights, as its score needs."""
        return bool(self.checkpointing or self.early_stop or self.monitor == "score")

    @property
    def hears_warnings(self) -> bool:
        return bool(self.stray_method or self.raw_optimizer or self.checkpointing or "metric object" in str(self.logs))

    def __str__(self) -> str:
        options = _changes(self, "name", "calls")
        calls = "; then ".join(f"{call.entry_point}({_changes(call, 'entry_point')})" for call in self.calls)
        return f"{self.name}: {calls}" + (f", with {options}" if options else "")

    def defines(self, site: Site) -> bool:
        """Whether the suite gives this hook a body here."""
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
            Feature.HOOK_METHODS: self.steps == "decorated" or self.stray_method,
            Feature.OPEN_SIGNATURES: self.steps == "open",
            Feature.SEVERAL_CALLBACKS: self.callbacks > 1,
            Feature.SHORT_SIGNATURES: self.steps == "shortened" or evaluates_from_iterator,
            Feature.DATALOADER_ITER: self.steps == "dataloader_iter",
            Feature.PLATEAU_SCHEDULERS: self.monitor,
            Feature.STEP_ESTIMATE: self.reads_estimated_steps,
            Feature.SKIPPED_STEPS: self.skipped_batch is not None,
            Feature.COUNTERS: self.uses_counters,
            Feature.RANKED_CHECKPOINTS: self.checkpointing,
            Feature.LINKED_CHECKPOINTS: self.checkpointing and self.checkpointing.save_last == "link",
            Feature.EARLY_STOPPING: self.early_stop,
            Feature.RATE_MONITOR: self.rate_monitor,
            Feature.DOUBLE_PRECISION: self.precision == "64-true",
            Feature.AUTOCAST: self.precision == "bf16-mixed",
            Feature.LOSS_SCALING: self.precision == "16-mixed",
            Feature.METRIC_OBJECTS: "metric object" in str(self.logs),
            Feature.SYNCED_METRICS: self.logs == "synced",
        }
        return {feature for feature, needed in needs.items() if needed}.union(*map(_needs_of, self.calls))

    def is_basic(self) -> bool:
        """Whether it only trains on one ordinary loader, which no adapter may decline."""
        ordinary = all(loader == Loader(loader.batches) for call in self.calls for loader in call.train)
        undisturbed = not any(call.terminate_at for call in self.calls)
        return (
            ordinary
            and undisturbed
            and not (self.needs() or self.reports)
            and self.custom_hook is None
            and self.hooks_on == "all"
        )

    def moments(self) -> Iterator[Moment]:
        for call in self.calls:
            yield from filter(None, (call.stop_at, call.save_at, call.end_epoch_at, call.fault_at, call.terminate_at))


_REPLACEMENTS = {hook.replaced_by for hook in REGISTRY.hooks}


def _only_notifies(hook: Hook) -> bool:
    return hook.name.startswith("on_") and hook.calling is Calling.BROADCAST and Owner.CALLBACK in hook.owners


def _needs_of(call: Call) -> set[Feature]:
    settings = call.settings
    amounts = (settings.val_check_interval, *map(settings.limit, STAGES))
    needs = {
        Feature.VALIDATION: call.entry_point == "fit" and call.val,
        Feature.VALIDATE: call.entry_point == "validate",
        Feature.TEST: call.entry_point == "test",
        Feature.PREDICT: call.entry_point == "predict",
        Feature.CHECKPOINTS: call.entry_point == "save_checkpoint" or call.resume or call.save_at,
        Feature.SEVERAL_LOADERS: max(len(call.val), len(call.test), len(call.predict)) > 1,
        Feature.LOADER_STATE: any(loader.stateful for loader in call.train),
        Feature.BATCH_SAMPLERS: any(loader.batch_sampler for stage in STAGES for loader in call.loaders(stage)),
        Feature.FOUND_CHECKPOINTS: call.resume_from == "found",
        Feature.STOP_REQUESTS: call.stop_at,
        Feature.MINIMUM_EPOCHS: settings.min_epochs,
        Feature.MINIMUM_STEPS: settings.min_steps,
        Feature.EARLY_EPOCH_END: call.end_epoch_at,
        Feature.SANITY_CHECK: settings.num_sanity_val_steps,
        Feature.RELOADS: settings.reload_dataloaders_every_n_epochs,
        Feature.BATCH_LIMITS: _differs(settings.limit_train_batches, 1.0),
        Feature.EVALUATION_LIMITS: any(_differs(settings.limit(stage), 1.0) for stage in STAGES[1:]),
        Feature.FRACTIONS: any(isinstance(each, float) and each != 1.0 for each in amounts),
        Feature.STEP_LIMIT: settings.max_steps >= 0,
        Feature.VALIDATION_WITHIN_EPOCHS: _differs(settings.val_check_interval, 1.0),
        Feature.VALIDATION_EVERY_N_EPOCHS: (settings.check_val_every_n_epoch or 1) > 1,
        Feature.VALIDATION_ACROSS_EPOCHS: settings.check_val_every_n_epoch is None,
        Feature.ACCUMULATION: settings.accumulate_grad_batches > 1,
        Feature.CLIPPING: settings.gradient_clip_val and settings.gradient_clip_algorithm != "value",
        Feature.CLIPPING_BY_VALUE: settings.gradient_clip_algorithm == "value",
        Feature.REPEATED_CALLS: not call.new_trainer and call.entry_point != "save_checkpoint",
    }
    return {feature for feature, needed in needs.items() if needed}


def _differs(value: Any, default: Any) -> bool:
    """As a limit or an interval, 1 is one batch and 1.0 is all of them."""
    return value != default or type(value) is not type(default)


def _changes(record: Any, *leave_out: str) -> str:
    """The fields that differ from their defaults, as text."""
    parts = []
    for each in fields(record):
        value = getattr(record, each.name)
        if each.name in leave_out or not _differs(value, each.default):
            continue
        if isinstance(value, Settings):
            parts.append(_changes(value))
        elif isinstance(value, Checkpointing | EarlyStop):
            parts.append(f"{each.name}=[{_changes(value)}]")
        elif isinstance(value, Moment):
            parts.append(f"{each.name}={value.site} #{value.nth}")
        elif isinstance(value, Hook):
            parts.append(f"{each.name}={value.name}")
        elif isinstance(value, tuple):
            parts.append(f"{each.name}=" + "+".join(f"[{_changes(loader)}]" for loader in value))
        else:
            parts.append(f"{each.name}={value}")
    return ", ".join(parts)

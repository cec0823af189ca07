"""One call of an entry point, with its settings and its loaders."""

from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import Any, Literal

from conformance.contract import Feature
from spec import Stage

SPEC_STAGE = {stage.short_name: stage for stage in Stage}
STAGES = tuple(SPEC_STAGE)
_FromFile = Literal["logged file", "table", "other file", "edited file", "edited table", "absent file"]
_Rebuilding = Literal["plain", "overridden", "lenient", "mismatched", _FromFile]


@dataclass(frozen=True)
class Loader:
    """What a loader is like. `probes/loaders.py` builds it."""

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
    batch_sampler: Literal["own", "torch", "with arguments"] | None = None
    """Its own, which has `set_epoch`; torch's, around a sampler that has; or one with arguments that torch's lacks."""
    subclass: bool | Literal["mixin", "array", "fixed", "nested", "attribute", "forgetful", "closed", "no loader"] = (
        False
    )
    """Its class takes other arguments than `DataLoader` does, in one of the ways of `probes/own_loaders.py`."""
    workers: int = 0
    persistent_workers: bool = False
    fails_at: int | None = None
    """The number of a batch whose dataset raises."""
    order: Literal["shuffled", "weighted", "descending"] | None = None
    """`weighted` is shuffled too, by a sampler other than the one of `shuffle=True`."""

    @property
    def is_indexed(self) -> bool:
        """Whether its dataset is read by index, and so through a sampler."""
        return self.sized and not (self.claims or self.stream or self.stateful)

    @property
    def shuffles(self) -> bool:
        return self.order in ("shuffled", "weighted")


@dataclass(frozen=True)
class Settings:
    """A trainer's settings, with the names and meanings of Lightning's arguments."""

    max_epochs: int = 1
    """-1 for no limit."""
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
    max_time: timedelta | None = None
    fast_dev_run: int | None = None
    overfit_batches: int | None = None
    inference_mode: bool | None = None

    def as_arguments(self) -> dict[str, Any]:
        """Return the settings by name, without those that are `None` and have no other default."""
        defaults = asdict(Settings())
        return {name: value for name, value in asdict(self).items() if (value, defaults[name]) != (None, None)}

    def in_effect(self) -> "Settings":
        """Return the settings with those that stand for others spelt out."""
        if count := self.fast_dev_run:
            limits: dict[str, Any] = {f"limit_{stage}_batches": count for stage in STAGES}
            return Settings(max_steps=count, accumulate_grad_batches=self.accumulate_grad_batches, **limits)
        return replace(self, limit_train_batches=self.overfit_batches) if self.overfit_batches else self

    def limit(self, stage: str) -> int | float:
        limit: int | float = getattr(self, f"limit_{stage}_batches")
        return limit

    def batch_limit(self, stage: str) -> int | None:
        """Return the stage's limit as a number of batches, or `None`. Without `Feature.FRACTIONS` it is no share."""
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
    fault: str = "error"
    """`error`, `no_message`, `subclass`, `structured`, `two_values`, or the name of a built-in exception."""
    terminate_at: Moment | None = None
    """The process gets SIGTERM."""
    damage: str | None = None
    """What happens to the checkpoint before this call: its weights are `truncated`, `flipped` or `missing`."""
    despite_error: bool = False
    """Make this call even if an earlier one raised."""
    resume_from: Literal["best", "last", "found"] | None = None
    """Load that one of the checkpoints which the trainer has saved by itself. `found` is the last, without its path."""
    subfolder: str = "first"
    """Where, in `kit.folder / "kept"`, a new trainer saves those."""
    resets_weights: bool = False
    """The suite puts the first weights back into the module, so that the call can be compared with a first one."""
    save_fails: bool = False
    """From `save_at` on, the model's `state_dict` raises."""
    keeps_predictions: bool = True
    """Otherwise `predict` is told not to return them, which leaves them to a prediction writer."""
    freeze_at: Moment | None = None
    thaw_at: Moment | None = None
    """The hook turns `requires_grad` on for the backbone, as `freeze_at` turns it off."""
    weights_only: bool = False
    """`save_checkpoint` is told to save only the weights."""
    named_by: Literal["attribute", "both", "number", "nothing"] | None = None
    """How the checkpoint to load is named, if not by an argument: as `trainer.ckpt_path`; by an argument, while that
    attribute names another; as `"hpc"`, beside one with a lower number; or not at all, and then an evaluation is given
    no module either."""
    rebuilt: _Rebuilding | None = None
    """The module and the datamodule come from `load_from_checkpoint`: by itself; with another argument; into a
    class with other buffers, with `strict=False` or without; or with an `hparams_file`: the logger's YAML file, a CSV
    file, one of neither kind, either kind with other values, or one that does not exist."""

    def loaders(self, stage: str) -> tuple[Loader, ...]:
        loaders: tuple[Loader, ...] = getattr(self, stage)
        return loaders


def needs_of(call: Call) -> set[Feature]:
    """Return the features that an adapter has to declare before it is given this call."""
    settings = call.settings
    amounts = (settings.val_check_interval, *map(settings.limit, STAGES))
    loaders = [loader for stage in STAGES for loader in call.loaders(stage)]
    needs = {
        Feature.VALIDATION: call.entry_point == "fit" and call.val,
        Feature.VALIDATE: call.entry_point == "validate",
        Feature.TEST: call.entry_point == "test",
        Feature.PREDICT: call.entry_point == "predict",
        Feature.CHECKPOINTS: call.entry_point == "save_checkpoint" or call.resume or call.save_at,
        Feature.SEVERAL_LOADERS: max(len(call.val), len(call.test), len(call.predict)) > 1,
        Feature.LOADER_STATE: any(loader.stateful for loader in call.train),
        Feature.BATCH_SAMPLERS: any(loader.batch_sampler for loader in loaders),
        Feature.OWN_LOADERS: any(loader.order or isinstance(loader.subclass, str) for loader in loaders),
        Feature.UNLIMITED_EPOCHS: settings.max_epochs < 0,
        Feature.TIME_LIMIT: settings.max_time,
        Feature.DEBUG_RUN: settings.fast_dev_run,
        Feature.PREDICTION_WRITER: not call.keeps_predictions,
        Feature.OVERFITTING: settings.overfit_batches,
        Feature.INFERENCE_SWITCH: settings.inference_mode is not None,
        Feature.FOUND_CHECKPOINTS: call.resume_from == "found",
        Feature.LOADING_OPTIONS: call.weights_only or call.named_by,
        Feature.NUMBERED_CHECKPOINTS: call.named_by == "number",
        Feature.HYPERPARAMETERS: call.rebuilt,
        Feature.STOP_REQUESTS: call.stop_at,
        Feature.MINIMUM_EPOCHS: settings.min_epochs,
        Feature.MINIMUM_STEPS: settings.min_steps,
        Feature.EARLY_EPOCH_END: call.end_epoch_at,
        Feature.SANITY_CHECK: settings.num_sanity_val_steps,
        Feature.RELOADS: settings.reload_dataloaders_every_n_epochs,
        Feature.BATCH_LIMITS: differs(settings.limit_train_batches, 1.0),
        Feature.EVALUATION_LIMITS: any(differs(settings.limit(stage), 1.0) for stage in STAGES[1:]),
        Feature.FRACTIONS: any(isinstance(amount, float) and amount != 1.0 for amount in amounts),
        Feature.STEP_LIMIT: settings.max_steps >= 0,
        Feature.VALIDATION_WITHIN_EPOCHS: differs(settings.val_check_interval, 1.0),
        Feature.VALIDATION_EVERY_N_EPOCHS: (settings.check_val_every_n_epoch or 1) > 1,
        Feature.VALIDATION_ACROSS_EPOCHS: settings.check_val_every_n_epoch is None,
        Feature.ACCUMULATION: settings.accumulate_grad_batches > 1,
        Feature.CLIPPING: settings.gradient_clip_val and settings.gradient_clip_algorithm != "value",
        Feature.CLIPPING_BY_VALUE: settings.gradient_clip_algorithm == "value",
        Feature.REPEATED_CALLS: not call.new_trainer and call.entry_point != "save_checkpoint",
    }
    return {feature for feature, needed in needs.items() if needed}


def differs(value: Any, default: Any) -> bool:
    """Return whether the value is another than the default, or of another type.

    As a limit or an interval, 1 is one batch and 1.0 is all of them.
    """
    return value != default or type(value) is not type(default)

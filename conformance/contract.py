"""What an adapter declares, returns and raises."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from pydantic import Field, field_validator

from spec.model import Record


class AdapterError(Exception):
    """The adapter cannot be loaded or misbehaves. The message says what to do."""


class Unsupported(Exception):
    """The trainer lacks what a check is about. An adapter raises it, with the reason, to decline a scenario."""


class TrainerDied(Exception):
    """A process of the trainer's hung or ended. The message says which."""


class Feature(StrEnum):
    """Something that a scenario needs, beyond training on one loader for some epochs."""

    VALIDATION = "validation in fit"
    SANITY_CHECK = "a sanity check"
    VALIDATE = "a validate entry point"
    TEST = "a test entry point"
    PREDICT = "a predict entry point"
    SEVERAL_LOADERS = "several evaluation loaders"
    COMBINED_LOADERS = "combined training loaders"
    LOADER_HOOKS = "loaders from hooks"
    DATAMODULE = "a datamodule"
    RELOADS = "loader reloads"
    LOADER_STATE = "loader state in checkpoints"
    DATALOADER_ITER = "steps that take dataloader_iter"
    BATCH_LIMITS = "a limit on an epoch's batches"
    EVALUATION_LIMITS = "a limit on an evaluation's batches"
    FRACTIONS = "limits and intervals given as fractions"
    STEP_LIMIT = "a step limit"
    STOP_REQUESTS = "stop requests"
    MINIMUM_EPOCHS = "a minimum number of epochs"
    MINIMUM_STEPS = "a minimum number of steps"
    EARLY_EPOCH_END = "a batch start hook that ends the epoch"
    STEP_ESTIMATE = "an estimate of the number of steps"
    VALIDATION_EVERY_N_EPOCHS = "validation every few epochs"
    VALIDATION_WITHIN_EPOCHS = "validation intervals within an epoch"
    VALIDATION_ACROSS_EPOCHS = "validation intervals that span epochs"
    ACCUMULATION = "gradient accumulation"
    CLIPPING = "gradient clipping by norm"
    CLIPPING_BY_VALUE = "gradient clipping by value"
    EPOCH_SCHEDULERS = "schedulers that step each epoch"
    STEP_SCHEDULERS = "schedulers that step with the optimizer"
    SCHEDULER_FREQUENCY = "a frequency for schedulers"
    PLATEAU_SCHEDULERS = "schedulers that monitor a metric"
    MANUAL_OPTIMIZATION = "manual optimization"
    SKIPPED_STEPS = "steps that return None"
    SHORT_SIGNATURES = "steps that leave out batch_idx"
    OPEN_SIGNATURES = "steps that take **kwargs"
    HOOK_METHODS = "hooks that are found as methods, by name"
    RETURNED_PREDICTIONS = "a predict that returns its results"
    SEVERAL_CALLBACKS = "several callbacks"
    REPEATED_CALLS = "several calls on one trainer"
    CUSTOM_HOOKS = "custom hooks called by name"
    COUNTERS = "epoch and step counters"
    LOGGING = "logging from hooks"
    LOGGERS = "loggers"
    CHECKPOINTS = "checkpoints"
    COMPONENTS = "replaceable strategy and precision"
    DEVICE_STATS = "a monitor of device stats"
    RANKS = "training on several ranks"
    PROFILER = "a profiler"
    RANKED_CHECKPOINTS = "checkpoints that are saved and ranked by the trainer"
    LINKED_CHECKPOINTS = "a last checkpoint that is a link"
    FOUND_CHECKPOINTS = "a new trainer that finds the last checkpoint"
    EARLY_STOPPING = "early stopping"
    RATE_MONITOR = "a monitor of learning rates"
    DOUBLE_PRECISION = "training in float64"
    AUTOCAST = "training under bfloat16 autocast"
    LOSS_SCALING = "training under float16 autocast with a gradient scaler"
    METRIC_OBJECTS = "logging torchmetrics objects"
    SYNCED_METRICS = "metrics that are reduced over ranks"
    BATCH_SAMPLERS = "loaders with a batch sampler"
    OWN_LOADERS = "loaders that shuffle, or have classes of the user's own"
    COMBINED_EVALUATION = "combined evaluation loaders"
    UNLIMITED_EPOCHS = "a run without a limit on its epochs"
    TIME_LIMIT = "a time limit"
    DEBUG_RUN = "a short run for debugging"
    OVERFITTING = "training on the same few batches"
    INFERENCE_SWITCH = "evaluation outside inference mode"
    ACCUMULATION_SCHEDULE = "an accumulation window that changes with the epoch"
    PREDICTION_WRITER = "a callback that is handed predictions with their indices"
    PROGRESS = "properties that say what the trainer is doing"
    CONSOLE = "a progress bar and a model summary"
    CONTAINERS = "batches in containers of any type"
    CLOSURES = "optimizers that call a closure"
    MODULE_CALLBACKS = "callbacks that the module supplies"
    SYNCED_START = "ranks that take over the first one's weights and seed"
    CLOSED_LOGGERS = "loggers that are told when a call ends"
    CHECKPOINT_OPTIONS = "checkpoints by time, of weights alone, or from several callbacks"
    EXCEPTION_CHECKPOINTS = "a checkpoint when an exception ends the run"
    BACKGROUND_CHECKPOINTS = "checkpoints that are written in the background"
    ENDS_WITH_BEST = "a fit that ends with its best weights"
    HYPERPARAMETERS = "saved hyperparameters, and modules that are built from a checkpoint"
    LOADING_OPTIONS = "Lightning's other ways to save a checkpoint and to name the one to load"
    NUMBERED_CHECKPOINTS = "resuming from the checkpoint of a requeued job"
    BUILT_IN_CALLBACKS = "Lightning's other built-in callbacks"
    CHECKED_SETTINGS = "checks of Lightning's arguments"
    IDIOMS = "Lightning's rarer ways to write a program, and its attributes"


Reported = Literal["train_loss", "epoch_loss", "val_loss", "val_metric"]


class Capabilities(Record):
    """What a trainer has, and which way it goes where sound trainers differ. Checks hold it to this.

    The conventions are the fields from `sized_lookahead` to `evaluates_with_gradients`. The suite works out those that
    are not given.
    """

    name: str = Field(min_length=1)
    version: str
    hooks: frozenset[str]
    """Each hook that the trainer has, as `<owner>.<hook>`."""
    features: frozenset[Feature] = frozenset()
    reasons: dict[Feature, str] = Field(default_factory=dict)
    """For a feature that is left out, why: the report shows it for each check that is `unsupported`."""
    profile_detail: Literal["spans", "totals"] = "totals"
    """`spans` if the adapter tells the kit when each of the profiler's spans starts and stops."""
    batches: Literal["dict", "tuple"] = "dict"
    """What the suite's datasets give: `{"id": tensor}`, or `(tensor, target)`."""
    reports: frozenset[Reported] = frozenset()
    """The values that the adapter passes to `kit.reported`."""
    works_out_conventions: bool = True
    """Otherwise a convention that is not given has its default, as suits a trainer that follows Lightning."""
    sized_lookahead: int = Field(default=0, ge=0)
    unsized_lookahead: int = Field(default=0, ge=0)
    transfers_before_batch_start: bool = True
    transfers_lookahead: bool = False
    """A batch is transferred as soon as it is fetched, ahead of the step before it."""
    ends_epoch_at_step_limit: bool = True
    ends_epoch_at_stop: bool = True
    validates_before_epoch_end: bool = True
    validates_cut_short_epoch: bool = False
    """An epoch that a step limit or a stop cuts short still gets the validation that was due at its end."""
    restarts_limited_loader: bool = True
    """Otherwise an epoch is a number of batches, and goes on from where the last one stopped."""
    fills_limited_epoch: bool = True
    """Where epochs go on from the last, one that meets the loader's end starts it again, and does not end there."""
    closes_window_at_epoch_end: bool = True
    """Otherwise an accumulation window runs on into the next epoch."""
    averages_short_window: bool = False
    """An epoch's last accumulation window is divided by its own size, and not by the full one."""
    closes_window_at_fit_end: bool = False
    """Where windows run on across epochs, the last one of a fit is applied although it is short."""
    validates_at_fit_end: bool = False
    """A fit ends with a validation, whether or not one is due."""
    validates_at_stop: bool = False
    """The batch at which a stop request is granted is followed by a validation, whether or not one is due."""
    stops_at_epoch_end: bool = False
    """A stop request lets the epoch finish."""
    step_limit_counts_batches: bool = False
    counts_batches: bool = False
    """The step counter counts batches, and not updates."""
    restarts_counters: bool = False
    """The step counter starts from 0 in each fit, a resumed one too."""
    advances_epoch_early: bool = False
    """The epoch counter has moved on by the time of the epoch's end hook, or of its validation."""
    sets_sampler_epoch: Literal["always", "distributed", "never"] = "always"
    """Which samplers get `set_epoch`: all that have it, only a `DistributedSampler`, or none."""
    first_sampler_epoch: Literal[0, 1] = 0
    fit_hooks_around_evaluation: bool = False
    """The start and end hooks of a fit and of an epoch also run around the other entry points."""
    resumes_within_epoch: bool = True
    """Otherwise the trainer resumes from the ends of epochs only."""
    evaluates_with_gradients: bool = False
    overrides: tuple[str, ...] = ()
    """Each part of the trainer that the adapter replaces or adds to, beyond what any of its users writes."""
    bridges: tuple[str, ...] = ()
    """What the adapter does to run this release on today's Python and torch."""

    @field_validator("hooks")
    @classmethod
    def _has_a_step(cls, hooks: frozenset[str]) -> frozenset[str]:
        if "module.training_step" not in hooks:
            raise ValueError("every trainer has `module.training_step`; add it")
        return hooks


class ProfileRow(Record):
    """One row of the trainer's profile, and what it claims to measure."""

    name: str
    subjects: tuple[str, ...] = ()
    """Each is `<owner>.<hook>`, or `fetch.` and then `train`, `val`, `test` or `predict`."""
    calls: int | None = None
    """`None` if the profiler keeps no counts."""
    total_time: float = Field(ge=0)
    """In seconds."""


class Profile(Record):
    rows: tuple[ProfileRow, ...]


class Ranking(NamedTuple):
    """What a trainer says of the checkpoints that it has saved by itself."""

    best: str | Path | None
    best_score: float | None
    last: str | Path | None = None


class Progress(NamedTuple):
    """What a trainer says that it is doing."""

    stage: str | None
    """`train`, `sanity`, `val`, `test` or `predict`."""
    is_last_batch: bool
    """Whether the training batch is its epoch's last."""
    batches: tuple[float, ...]
    """How many batches the stage takes from each of its loaders."""


class Controls(Protocol):
    """What hook bodies ask of the running trainer. Each is needed only with its feature."""

    def counters(self) -> tuple[int, int]:
        """Return the trainer's own current epoch and global step."""

    def progress(self) -> Progress:
        """Return what the trainer says that it is doing."""

    def log(self, name: str, value: Any, **options: Any) -> None:
        """Log a value from the hook that is running, with the options of `self.log`."""

    def metrics(self) -> Mapping[str, Any]:
        """Return the logged values that callbacks can read."""

    def optimize(self, loss: Any, clip_norm: float | None) -> None:
        """Under manual optimization: clear gradients, run the backward pass, clip if asked, and step."""

    def combine(self, loaders: Iterable[Any], mode: str) -> Any:
        """Return the loaders as one, combined in that mode."""

    def request_stop(self) -> None:
        """Ask the trainer to stop, as early stopping does."""

    def save_checkpoint(self) -> None:
        """Save a file or a folder at `kit.checkpoint_path`: now, or before the next training step."""

    def checkpoints(self) -> Iterable[Path]:
        """With `scenario.checkpointing`: each checkpoint that is now under `kit.folder / "kept"`, at any depth."""

    def saved_weights(self, checkpoint: Path) -> Mapping[str, Any]:
        """Return the model's `state_dict` in one of those."""

    def ranking(self) -> Ranking:
        """Return which of those the trainer calls best and last."""

    def callback_states(self) -> Mapping[str, Any]:
        """With `scenario.built_ins`: the `state_dict` of each of the trainer's own callbacks, by its name."""

    def estimated_steps(self) -> float:
        """Return how many optimizer steps the trainer expects to take."""

    def call_hook(self, name: str, *args: Any) -> Any:
        """Have the trainer call a custom hook of `kit.registry`."""

"""How a scenario sets up a trainer's own callbacks, and the score that ranking and early stopping go by."""

from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Any, Literal

from conformance.contract import Feature

# No two are the same, and both the lowest and the highest so far change several times.
_SCORES = (50, 47, 58, 41, 63, 36, 52, 66, 31, 55, 44, 71, 39, 27, 60, 49, 74, 34, 57, 45, 22, 68, 42, 53, 77, 30, 61)


def score(updates: int) -> float:
    """Return what the model scores after this many updates, so a checkpoint's true score follows from the file."""
    return _SCORES[updates % len(_SCORES)] + updates // len(_SCORES) / 4


@dataclass(frozen=True)
class Checkpointing:
    """The trainer's own saving of checkpoints, with the names and meanings of Lightning's `ModelCheckpoint`."""

    monitor: str | None = "score"
    """Validation steps log the score under this name. Without one, the latest files are kept."""
    mode: Literal["min", "max"] = "min"
    save_top_k: int = 1
    save_last: bool | Literal["link"] = False
    every_n_train_steps: int | None = None
    every_n_epochs: int | None = None
    save_on_train_epoch_end: bool | None = None
    filename: str | None = None
    save_weights_only: bool | None = None
    train_time_interval: timedelta | None = None
    save_on_exception: bool | None = None
    auto_insert_metric_name: bool | None = None
    enable_version_counter: bool | None = None
    verbose: bool | None = None
    default_folder: bool = False
    """No folder is given. The trainer's root is `kit.folder / "kept"`."""
    by_counter: bool = False
    """The `monitor` is the trainer's own step or epoch, and nothing is logged under that name."""
    last_apart: bool = False
    """Another callback, given before this one, saves the last checkpoint at the end of each epoch."""
    in_home: bool = False
    """The folder is given as `~/...`."""
    background: bool = False
    """Files are written in the background, to a slow disk."""
    full_disk: bool = False
    """Each write in the background fails."""
    exported: bool = False
    """After each call, the ranking is written to YAML, and read from there."""

    def as_arguments(self) -> dict[str, Any]:
        """Return the fields that are set, and are arguments of the callback."""
        others = ("default_folder", "by_counter", "last_apart", "in_home", "background", "full_disk", "exported")
        return {name: value for name, value in asdict(self).items() if value is not None and name not in others}

    def needs(self) -> set[Feature]:
        """Return the features that an adapter has to declare for these settings."""
        switches = (self.save_weights_only, self.by_counter, self.last_apart, self.in_home, self.default_folder)
        options = (self.train_time_interval, self.auto_insert_metric_name, self.enable_version_counter, self.verbose)
        has_options = any(switches) or self.exported or any(option is not None for option in options)
        needs = {
            Feature.RANKED_CHECKPOINTS: True,
            Feature.LINKED_CHECKPOINTS: self.save_last == "link",
            Feature.CHECKPOINT_OPTIONS: has_options,
            Feature.EXCEPTION_CHECKPOINTS: self.save_on_exception,
            Feature.BACKGROUND_CHECKPOINTS: self.background,
        }
        return {feature for feature, needed in needs.items() if needed}


@dataclass(frozen=True)
class EarlyStop:
    """The trainer's own early stopping, with the names and meanings of Lightning's `EarlyStopping`."""

    monitor: str = "score"
    mode: Literal["min", "max"] = "min"
    patience: int = 1
    min_delta: float = 0.0
    stopping_threshold: float | None = None
    divergence_threshold: float | None = None


@dataclass(frozen=True)
class BuiltIn:
    """Another of the trainer's own callbacks, with the name and the arguments of Lightning's."""

    name: str
    options: dict[str, Any] = field(hash=False)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in self.options.items())})"


def built_in(name: str, /, **options: Any) -> BuiltIn:
    return BuiltIn(name, options)


@dataclass(frozen=True)
class Always:
    """Stands for a user's function among those arguments. Unlike a lambda, it can be pickled and printed."""

    value: Any

    def __call__(self, *arguments: Any) -> Any:
        return self.value


@dataclass(frozen=True)
class InEpochs:
    """The same, for a function that says whether something is due in an epoch."""

    epochs: tuple[int, ...]

    def __call__(self, epoch: int) -> bool:
        return epoch in self.epochs

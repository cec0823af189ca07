"""How far training has come."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any


@dataclass(slots=True)
class Progress:
    """The counters of `fit`. They carry over to a trainer's next `fit`, and into checkpoints."""

    epoch: int = 0
    global_step: int = 0
    total_batches: int = 0
    logger_step: int = 0
    """Accumulation windows so far: the step at which loggers get training metrics."""
    batches: int = 0
    """Steps run in this epoch."""
    pulled: int = 0
    """Batches that those steps used. It differs from `batches` when the step takes `dataloader_iter`."""
    epoch_started: bool = False
    batch_open: bool = False
    """A batch has been handed to the hooks, and is not counted yet."""
    last_batch: bool = False
    last_batch_pending: bool = False
    """The last batch has been fetched, but not trained on yet."""
    validation_pending: bool = False
    """The latest batch may still be due a validation."""
    window_pending: bool = False
    """The latest batch closed a window, whose plateau schedulers and logger step have not moved yet."""
    plateau_pending: bool = False
    """An epoch is complete, but its plateau schedulers have not been stepped yet."""
    next_epoch: int | None = None
    """Set once an epoch's end is announced: the one after it, or the same one if a limit cut it short."""
    loaded_at: dict[str, int] = field(default_factory=dict)
    """The epoch from which the next reload of the `train` and of the `val` loaders is counted."""
    sampler_seed: int | None = None
    """What all ranks shuffle with, once a loader has been shared out."""
    updates: int = 0
    """Steps of this `fit` that moved the weights. A loss scaler, for one, skips some."""
    update_pending: bool = False
    """The latest batch made an update, after which plateau schedulers have not been stepped yet."""
    validation_rows: dict[int, int] = field(default_factory=dict)
    """For each validation loader, the step at which loggers get its next batch's values."""

    def close_epoch(self) -> None:
        self.epoch_started, self.plateau_pending = False, self.last_batch
        self.next_epoch = self.epoch + 1 if self.last_batch else self.epoch

    def rewind(self) -> None:
        """Go to the beginning of an epoch."""
        self.batches = self.pulled = 0
        self.epoch_started = self.batch_open = self.last_batch = self.last_batch_pending = False
        self.validation_pending = self.window_pending = self.update_pending = False
        self.next_epoch = None

    def resume_point(self) -> dict[str, Any]:
        """The counters from which a resumed run does what an uninterrupted one would do next."""
        point = replace(self, next_epoch=None)
        if self.last_batch_pending:
            point.last_batch = point.last_batch_pending = False
        if self.next_epoch is not None:
            point.epoch = self.next_epoch
            if self.last_batch:
                point.rewind()
        return asdict(point)

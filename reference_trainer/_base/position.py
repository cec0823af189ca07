"""How far training has come."""

from __future__ import annotations

import copy
from enum import Enum, auto
from typing import Any


class Phase(Enum):
    """Where in an epoch the fit loop is. `Position` has the diagram."""

    BEFORE_EPOCH = auto()
    READY = auto()
    IN_BATCH = auto()
    EPOCH_ENDING = auto()
    EPOCH_ENDED = auto()


# Looking a member up is slow, for something done twice a step.
_READY = Phase.READY
_IN_BATCH = Phase.IN_BATCH
# The names are the keys of checkpoint format 1.
_COUNTERS = ("epoch", "global_step", "total_batches", "logger_step", "batches", "pulled")
_FLAGS = ("last_batch", "validation_pending", "window_pending", "plateau_pending")


class Position:
    """Where the fit loop is. Anyone may read it, and only its methods write it.

    ```text
    BEFORE_EPOCH --open_epoch--> READY --open_batch--> IN_BATCH
         ^                       |   ^                    |
         |                       |   +----close_batch-----+
     next_epoch             close_epoch
         |                       v
    EPOCH_ENDED <--count_epoch-- EPOCH_ENDING
    ```

    | Saved in | A resumed run |
    |---|---|
    | `BEFORE_EPOCH` | Starts that epoch |
    | `READY` | Does the work that is pending, and goes on with the next batch |
    | `IN_BATCH` | Trains on that batch again |
    | `EPOCH_ENDING`, `EPOCH_ENDED` | Starts the next epoch or, if a limit cut this one short, takes it up again |

    The counters carry over to a trainer's next `fit`.
    """

    def __init__(self) -> None:
        self.epoch = 0
        self.global_step = 0
        """Optimizer steps so far."""
        self.total_batches = 0
        """Training steps so far, in all epochs."""
        self.logger_step = 0
        """Accumulation windows so far: the step at which loggers get training metrics."""
        self.begin_fit()

    def begin_fit(self) -> None:
        """Reset all that does not carry over from the trainer's previous `fit`."""
        self.updates = 0
        """Steps of this `fit` that moved the weights. A loss scaler, for one, skips some."""
        self.plateau_pending = False
        """An epoch is complete, but its plateau schedulers have not been stepped yet."""
        self.next_epoch()

    def next_epoch(self) -> None:
        """Reset all that belongs to one epoch. `count_epoch` is what raises `epoch`."""
        self.phase = Phase.BEFORE_EPOCH
        self.batches = 0
        """Steps run in this epoch."""
        self.pulled = 0
        """Batches that those steps used. It differs from `batches` when the step takes `dataloader_iter`."""
        self.last_batch = False
        self.closes_window = False
        """Whether the current or latest batch ends an accumulation window."""
        self.validation_pending = False
        """The latest batch may still be due a validation."""
        self.window_pending = False
        """The latest batch closed a window, which `logger_step` does not count yet."""
        self.update_pending = False
        """The latest batch made an update, after which plateau schedulers have not been stepped yet."""

    def open_epoch(self) -> bool:
        """Enter the epoch. Return whether its start is still to be announced, which it is until it has had a batch."""
        self.phase = _READY
        return not self.batches

    def open_batch(self, is_last: bool, window: int) -> None:
        """Begin a batch. `window` is the number of batches whose gradients are accumulated."""
        self.phase = _IN_BATCH
        self.last_batch = is_last
        self.closes_window = is_last or (self.batches + 1) % window == 0

    def close_batch(self, pulled: int, updated: bool | None, may_validate: bool) -> None:
        """Count the batch. From here on, a checkpoint resumes after it.

        `updated` says whether the trainer's optimizer step has moved the weights, and is `None` if it made none.
        """
        self.phase = _READY
        self.pulled = pulled
        self.batches += 1
        self.total_batches += 1
        self.validation_pending = may_validate
        self.window_pending = self.closes_window
        if updated is not None:
            self.global_step += 1
            self.updates += updated
            self.update_pending = updated

    def abandon_epoch(self) -> None:
        """End the epoch at the open batch, as a hook has asked. That batch counts, but is not trained on."""
        self.close_batch(self.batches + 1, None, may_validate=False)
        self.last_batch = True
        self.window_pending = False

    def end_data(self, *, may_validate: bool) -> None:
        """Note that the loader has ended, although its latest batch was not known to be the last."""
        self.phase = _READY
        self.last_batch = True
        self.validation_pending = may_validate
        self.closes_window = True

    def count_late_step(self, updated: bool) -> None:
        """Count the optimizer step of the window that `end_data` has cut short."""
        self.global_step += 1
        self.updates += updated
        self.window_pending = True
        self.update_pending = updated

    def count_manual_step(self) -> None:
        self.global_step += 1

    def finish_validation(self) -> None:
        self.validation_pending = False

    def finish_window(self) -> None:
        self.logger_step += 1
        self.window_pending = False
        self.update_pending = False

    def close_epoch(self) -> None:
        """Begin the epoch's end. Plateau schedulers are due only if it has reached its last batch."""
        self.phase = Phase.EPOCH_ENDING
        self.plateau_pending = self.last_batch

    def finish_plateau(self) -> None:
        self.plateau_pending = False

    def count_epoch(self) -> None:
        self.phase = Phase.EPOCH_ENDED
        self.epoch += 1

    @property
    def is_inside_epoch(self) -> bool:
        return self.phase in (_READY, _IN_BATCH) and self.batches > 0

    @property
    def is_past_last_batch(self) -> bool:
        return self.last_batch and self.phase is not _IN_BATCH

    def is_inside_window(self, window: int) -> bool:
        """Whether gradients have been accumulated that wait for further batches."""
        return not self.last_batch and self.batches % window != 0

    def resume_point(self) -> Position:
        """Return the position from which a resumed run does what an uninterrupted one would do next."""
        point = copy.copy(self)
        point.last_batch = self.is_past_last_batch
        if self.phase in (Phase.EPOCH_ENDING, Phase.EPOCH_ENDED):
            if self.phase is Phase.EPOCH_ENDED:  # `count_epoch` has counted it, even if a limit cut it short.
                point.epoch -= 1
            point.phase = Phase.BEFORE_EPOCH
            if self.last_batch:
                point.epoch += 1
                point.next_epoch()
        return point

    def rescale(self, earlier_ranks: int, ranks: int, window: int) -> None:
        """Go on after as many samples as another number of ranks had seen, from the start of a window."""
        if not self.last_batch:
            batches = self.batches
            in_whole_windows = batches - batches % window
            for_each_rank = in_whole_windows * earlier_ranks // ranks
            self.batches = for_each_rank // window * window
            self.pulled = self.pulled * self.batches // max(batches, 1)

    def state_dict(self) -> dict[str, Any]:
        point = self.resume_point()
        progress = {name: getattr(point, name) for name in (*_COUNTERS, *_FLAGS)}
        progress |= {"epoch_started": point.phase is not Phase.BEFORE_EPOCH, "batch_open": point.phase is _IN_BATCH}
        return {"progress": progress, "updates": point.updates, "update_pending": point.update_pending}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        progress = saved["progress"]
        vars(self).update({name: progress[name] for name in (*_COUNTERS, *_FLAGS)})
        self.phase = _READY if progress["epoch_started"] else Phase.BEFORE_EPOCH
        self.updates = saved.get("updates", self.global_step)
        self.update_pending = saved.get("update_pending", self.window_pending)

"""Translates between `Position` and the counters that Lightning keeps under a checkpoint's `loops` key."""

from typing import Any

from reference_trainer._base.position import Phase, Position

LIGHTNING_VERSION = "2.6.6"
"""The release whose layout this is. Lightning opens no checkpoint that does not name one."""

_TWO_PHASES = ("ready", "completed")
_FOUR_PHASES = (*_TWO_PHASES, "started", "processed")


def _counter(total: int = 0, current: int = 0, phases: tuple[str, ...] = _FOUR_PHASES) -> dict[str, Any]:
    return {"total": dict.fromkeys(phases, total), "current": dict.fromkeys(phases, current)}


def to_lightning(progress: Position, *, automatic: bool) -> dict[str, Any]:
    """Return the counters from which Lightning goes on where `progress`, a resume point, does."""
    automatic_steps = progress.global_step if automatic else 0
    epochs = _counter(progress.epoch, progress.epoch)
    if progress.phase is not Phase.BEFORE_EPOCH:
        for counts in epochs.values():
            counts["ready"] = progress.epoch + 1
            counts["started"] = progress.epoch + 1
    optimizer = {
        "step": _counter(automatic_steps, phases=_TWO_PHASES),
        "zero_grad": _counter(automatic_steps, phases=(*_TWO_PHASES, "started")),
    }
    epoch_loop = {
        "state_dict": {"_batches_that_stepped": progress.logger_step + progress.window_pending},
        "batch_progress": {**_counter(progress.total_batches, progress.batches), "is_last_batch": progress.last_batch},
        "scheduler_progress": _counter(phases=_TWO_PHASES),
        "automatic_optimization.state_dict": {},
        "automatic_optimization.optim_progress": {"optimizer": optimizer},
        "manual_optimization.state_dict": {},
        "manual_optimization.optim_step_progress": _counter(progress.global_step - automatic_steps, phases=_TWO_PHASES),
        "val_loop.state_dict": {},
        "val_loop.batch_progress": {**_counter(), "is_last_batch": False},
    }
    nested = {f"epoch_loop.{name}": state for name, state in epoch_loop.items()}
    return {
        "fit_loop": {"state_dict": {}, "epoch_progress": epochs, **nested},
        "validate_loop": {"state_dict": {}, "batch_progress": {**_counter(), "is_last_batch": False}},
        "test_loop": {"state_dict": {}, "batch_progress": {**_counter(), "is_last_batch": False}},
        "predict_loop": {"state_dict": {}, "batch_progress": _counter()},
    }


def from_lightning(checkpoint: dict[str, Any], *, accumulation: int, batch_limit: float) -> dict[str, Any]:
    """Return where to resume from a checkpoint of Lightning's, as the `progress` that this trainer would have saved."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs = loop["epoch_progress"]["current"]
    batches = loop["epoch_loop.batch_progress"]
    done = batches["current"]["processed"]
    last_batch = batches["is_last_batch"] or (isinstance(batch_limit, int) and done >= batch_limit)
    progress: dict[str, Any] = Position().state_dict()["progress"] | {
        "epoch": epochs["processed"],
        "global_step": checkpoint["global_step"],
        "total_batches": batches["total"]["processed"],
        "logger_step": loop["epoch_loop.state_dict"]["_batches_that_stepped"],
    }
    epoch_closed = epochs["processed"] == epochs["ready"]
    if not done or (epoch_closed and last_batch):
        return progress
    progress |= {"batches": done, "pulled": done}
    if epoch_closed:  # A limit cut it short, and Lightning counted it all the same.
        return progress | {"epoch": progress["epoch"] - 1}
    return progress | {
        "epoch_started": True,
        "last_batch": last_batch,
        "validation_pending": batches["current"]["completed"] < done,
        "window_pending": last_batch or done % accumulation == 0,
    }

"""What the callbacks that watch a metric share."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.states import TrainerFn
from reference_trainer._metrics.monitors import explain_missing, first_ranks_score
from reference_trainer.module import session_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


def worst_score(mode: str) -> Tensor:
    if mode not in ("min", "max"):
        raise MisconfigurationException(f'`mode` must be "min" or "max", not {mode!r}.')
    return torch.tensor(math.inf if mode == "min" else -math.inf)


def beats(mode: str, score: Tensor | float, other: Tensor | float) -> bool:
    return bool(score < other if mode == "min" else score > other)


def read_score(trainer: Trainer, monitor: str) -> Tensor | None:
    session = session_of(trainer)
    return first_ranks_score(session.metrics, session.ranks, monitor)


def is_stale(trainer: Trainer, monitor: str) -> bool:
    return session_of(trainer).metrics.is_stale(monitor)


def warn_if_from_earlier_step(watcher: object, monitor: str, trainer: Trainer) -> None:
    """Warn if the monitor is a step value that the latest batch has not logged.

    Waiting would not help: such a value may never be current when it is needed.
    """
    if session_of(trainer).metrics.is_from_earlier_step(monitor):
        warnings.warn(
            f"{type(watcher).__name__} goes by a stale {monitor!r}, which the latest batch has not logged yet. "
            "Log it in every `training_step`, or with `on_epoch=True`.",
            stacklevel=1,
        )


def is_real_fit(trainer: Trainer) -> bool:
    """Whether this is `fit`, and neither its sanity check nor a `fast_dev_run`."""
    return trainer.state.fn is TrainerFn.FITTING and not trainer.sanity_checking and not trainer.fast_dev_run


def validates_once_an_epoch(trainer: Trainer) -> bool:
    interval = trainer.val_check_interval  # As an int, 1 means after every batch.
    return trainer.check_val_every_n_epoch == 1 and isinstance(interval, float) and interval == 1


def not_logged(watcher: object, monitor: str | None, trainer: Trainer) -> str:
    """Return the message for a monitor that has no value."""
    return explain_missing(watcher, monitor, session_of(trainer).metrics)

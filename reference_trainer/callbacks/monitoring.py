"""What the callbacks that watch a metric share."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.states import TrainerFn

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


def worst_score(mode: str) -> Tensor:
    if mode not in ("min", "max"):
        raise MisconfigurationException(f'`mode` must be "min" or "max", not {mode!r}.')
    return torch.tensor(math.inf if mode == "min" else -math.inf)


def beats(mode: str, score: Tensor | float, other: Tensor | float) -> bool:
    return bool(score < other if mode == "min" else score > other)


def read_score(trainer: Trainer, monitor: str) -> Tensor | None:
    """The first rank's value, so that all ranks act alike on one that was logged without `sync_dist`."""
    value = trainer.callback_metrics.get(monitor)
    score = None if value is None else torch.as_tensor(value).detach().squeeze().to("cpu", copy=True)
    return trainer.strategy._from_first_rank(f"a check of {monitor!r}", score)


def is_stale(trainer: Trainer, monitor: str) -> bool:
    """Whether there has been training since the epoch or the validation that gave this value."""
    return trainer._metrics.publish().measured_after.get(monitor, math.inf) < trainer._progress.total_batches


def is_real_fit(trainer: Trainer) -> bool:
    return trainer.state.fn is TrainerFn.FITTING and not trainer.sanity_checking and not trainer.fast_dev_run


def validates_once_an_epoch(trainer: Trainer) -> bool:
    return trainer.check_val_every_n_epoch == 1 and trainer.val_check_interval == 1


def not_logged(watcher: object, monitor: str | None, trainer: Trainer) -> str:
    return (
        f"{type(watcher).__name__} monitors {monitor!r}, which has not been logged. "
        f"Log it, or set `monitor` to one of {list(trainer.callback_metrics)}."
    )

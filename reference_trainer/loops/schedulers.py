"""Steps the learning-rate schedulers that are due."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from reference_trainer.callbacks.monitoring import read_score
from reference_trainer.errors import MisconfigurationException

if TYPE_CHECKING:
    from reference_trainer.run import Run


def step_schedulers(run: Run, interval: str, elapsed: int, *, plateau: bool) -> None:
    """Step those whose frequency divides `elapsed`, a number of batches or epochs.

    Plateau schedulers are stepped separately, and later, so that they see the validation that was due.
    """
    trainer = run.trainer
    if not (trainer.lr_scheduler_configs and run.module.automatic_optimization):
        return
    for config in trainer.lr_scheduler_configs:
        if config.interval != interval or config.reduce_on_plateau != plateau or elapsed % config.frequency:
            continue
        metric = trainer.callback_metrics.get(str(config.monitor)) if plateau else None
        if plateau and trainer.world_size > 1:  # Different rates would let the ranks' weights drift apart.
            metric = read_score(trainer, str(config.monitor))
        if metric is not None or not plateau:
            run.hooks.lr_scheduler_step(config.scheduler, metric)
            continue
        problem = (
            f"{type(config.scheduler).__name__} monitors {config.monitor!r}, which has not been logged. "
            f"Log it, or set `monitor` to one of {list(trainer.callback_metrics)}."
        )
        if config.strict:
            raise MisconfigurationException(problem)
        warnings.warn(problem, RuntimeWarning, stacklevel=1)

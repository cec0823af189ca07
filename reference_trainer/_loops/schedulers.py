"""Steps the learning-rate schedulers that are due."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer.callbacks.monitoring import not_logged, read_score

if TYPE_CHECKING:
    from reference_trainer._optim.configuration import SchedulerConfig
    from reference_trainer.trainer.entry_point import Run


class Schedulers:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._stepped_on: dict[int, int] = {}
        """For each plateau scheduler, when the epoch value that it was last given had been measured."""

    def step(self, interval: str, elapsed: int, *, plateau: bool) -> None:
        """Step those whose frequency divides `elapsed`, a number of updates or epochs.

        Plateau schedulers are stepped separately, and later, so that they see the validation that was due.
        """
        run = self._run
        if not run.module.automatic_optimization:
            return
        for config in run.trainer.lr_scheduler_configs:
            if config.interval != interval or config.reduce_on_plateau != plateau or elapsed % config.frequency:
                continue
            if plateau:
                self._step_on_metric(config)
            else:
                run.hooks.lr_scheduler_step(config.scheduler, None)

    def _step_on_metric(self, config: SchedulerConfig) -> None:
        trainer, monitor, name = self._run.trainer, str(config.monitor), type(config.scheduler).__name__
        metric = trainer.callback_metrics.get(monitor)
        if trainer.world_size > 1:  # Different rates would let the ranks' weights drift apart.
            metric = read_score(trainer, monitor)
        if metric is None:
            problem = not_logged(config.scheduler, monitor, trainer)
            if config.strict:
                raise MisconfigurationException(problem)
            warnings.warn(problem, RuntimeWarning, stacklevel=1)
            return
        if (measured := trainer._metrics.measured_after.get(monitor)) is not None:
            if self._stepped_on.get(id(config)) == measured < trainer._progress.total_batches:
                warnings.warn(
                    f"{name} is stepped more often than {monitor!r} is measured, and takes the same stale value for a "
                    "lack of progress. Match its `interval` and `frequency` to the validations.",
                    stacklevel=1,
                )
            self._stepped_on[id(config)] = measured
        self._run.hooks.lr_scheduler_step(config.scheduler, metric)

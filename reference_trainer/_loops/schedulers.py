"""Steps the learning-rate schedulers that are due."""

import warnings

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.position import Phase
from reference_trainer._metrics.monitors import explain_missing, first_ranks_score
from reference_trainer._optim.configuration import SchedulerConfig
from reference_trainer._session import Session


class Schedulers:
    """Plateau schedulers are stepped later than the others, so that they see the validation that was due."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._position = session.position
        self._stepped_on: dict[int, int] = {}
        """For each plateau scheduler, when the epoch value that it was last given had been measured."""

    def after_batch(self) -> None:
        if self._position.update_pending:
            self._step("step", self._position.updates, plateau=False)
        if self._position.last_batch:
            self._step("epoch", self._position.epoch + 1, plateau=False)

    def after_validation(self) -> None:
        self._step("step", self._position.updates, plateau=True)

    def after_epoch(self) -> None:
        at = self._position
        if at.plateau_pending:
            at.finish_plateau()
            self._step("epoch", at.epoch + (at.phase is Phase.EPOCH_ENDING), plateau=True)

    def _step(self, interval: str, elapsed: int, *, plateau: bool) -> None:
        """Those whose frequency divides `elapsed`, a number of updates or epochs."""
        s = self._session
        for config in s.settings.lr_scheduler_configs if s.module.automatic_optimization else ():
            if config.interval != interval or config.reduce_on_plateau != plateau or elapsed % config.frequency:
                continue
            if plateau:
                self._step_on_metric(config)
            else:
                s.hooks.lr_scheduler_step(config.scheduler, None)

    def _step_on_metric(self, config: SchedulerConfig) -> None:
        s, monitor = self._session, str(config.monitor)
        metric = s.metrics.publish().callback.get(monitor)
        if s.ranks.size > 1:  # Different rates would let the ranks' weights drift apart.
            metric = first_ranks_score(s.metrics, s.ranks, monitor)
        if metric is None:
            problem = explain_missing(config.scheduler, monitor, s.metrics)
            if config.strict:
                raise MisconfigurationException(problem)
            warnings.warn(problem, RuntimeWarning, stacklevel=1)
            return
        if (measured := s.metrics.measured_after.get(monitor)) is not None:
            if self._stepped_on.get(id(config)) == measured < self._position.total_batches:
                warnings.warn(
                    f"{type(config.scheduler).__name__} is stepped more often than {monitor!r} is measured, and takes "
                    "the same stale value for a lack of progress. Match its `interval` and `frequency` to validation.",
                    stacklevel=1,
                )
            self._stepped_on[id(config)] = measured
        s.hooks.lr_scheduler_step(config.scheduler, metric)

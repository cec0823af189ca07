"""Steps the learning-rate schedulers that are due."""

import warnings

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.position import Phase
from reference_trainer._metrics.monitors import explain_missing, first_ranks_score
from reference_trainer._optim.configuration import SchedulerConfig
from reference_trainer._session import Session


class Schedulers:
    """Steps each scheduler at its `interval` and `frequency`.

    Plateau schedulers are stepped later than the others, so that they see the validation that was due.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._position = session.position
        self._stepped_on: dict[int, int] = {}
        """For each plateau scheduler, when the epoch value that it was last given had been measured."""

    def after_batch(self) -> None:
        """Step the ordinary schedulers: those of steps after an update, and those of epochs after the last batch."""
        if self._position.update_pending:
            self._step("step", self._position.updates, plateau=False)
        if self._position.last_batch:
            self._step("epoch", self._position.epoch + 1, plateau=False)

    def after_validation(self) -> None:
        """Step the plateau schedulers that count steps."""
        self._step("step", self._position.updates, plateau=True)

    def after_epoch(self) -> None:
        """Step the plateau schedulers that count epochs, if an epoch is complete and they have not had it yet."""
        position = self._position
        if position.plateau_pending:
            position.finish_plateau()
            complete_epochs = position.epoch
            if position.phase is Phase.EPOCH_ENDING:  # `epoch` does not count this one yet.
                complete_epochs += 1
            self._step("epoch", complete_epochs, plateau=True)

    def _step(self, interval: str, elapsed: int, *, plateau: bool) -> None:
        """Step the schedulers of this kind whose frequency divides `elapsed`, a number of updates or epochs."""
        session = self._session
        if not session.module.automatic_optimization:  # The module steps its schedulers itself.
            return
        for config in session.settings.lr_scheduler_configs:
            if config.interval != interval or config.reduce_on_plateau != plateau or elapsed % config.frequency:
                continue
            if plateau:
                self._step_on_metric(config)
            else:
                session.hooks.lr_scheduler_step(config.scheduler, None)

    def _step_on_metric(self, config: SchedulerConfig) -> None:
        """Step a plateau scheduler with the value that it monitors."""
        session = self._session
        monitor = str(config.monitor)
        metric = session.metrics.publish().callback.get(monitor)
        if session.ranks.size > 1:  # Different rates would let the ranks' weights drift apart.
            metric = first_ranks_score(session.metrics, session.ranks, monitor)
        if metric is None:
            problem = explain_missing(config.scheduler, monitor, session.metrics)
            if config.strict:
                raise MisconfigurationException(problem)
            warnings.warn(problem, RuntimeWarning, stacklevel=1)
            return
        measured = session.metrics.measured_after.get(monitor)
        if measured is not None:
            if self._stepped_on.get(id(config)) == measured < self._position.total_batches:
                warnings.warn(
                    f"{type(config.scheduler).__name__} is stepped more often than {monitor!r} is measured, and takes "
                    "the same stale value for a lack of progress. Match its `interval` and `frequency` to validation.",
                    stacklevel=1,
                )
            self._stepped_on[id(config)] = measured
        session.hooks.lr_scheduler_step(config.scheduler, metric)

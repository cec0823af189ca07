"""Sends rows to a trainer's loggers: on the first rank only, and each call with a row in the profile."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from reference_trainer._base.position import Position
from reference_trainer._base.settings import Settings
from reference_trainer._base.stop_requests import StopRequests
from reference_trainer._metrics.store import Collection
from reference_trainer.profilers import Profiler


class LoggerSet:
    """The one way in which the trainer calls its loggers."""

    def __init__(
        self, settings: Settings, position: Position, stop_requests: StopRequests, profiler: Profiler, rank: int
    ) -> None:
        self.is_muted = False
        """Set for a call whose rows the logs have already, from before its SLURM job was requeued."""
        self._settings = settings
        self._position = position
        self._stop_requests = stop_requests
        self._profiler = profiler
        self._rank = rank
        self._evaluation_steps: Counter[int] = Counter()
        self._steps_to_resume_at: dict[int, int] = {}

    def call(self, logger: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a logger's method by name, and time it. On other ranks than the first, do nothing."""
        if self._rank or (self.is_muted and method in ("log_metrics", "log_hyperparams")):
            return None
        timed = self._profiler.timed(f"[Logger]{type(logger).__name__}.{method}", getattr(logger, method))
        return timed(*args, **kwargs)

    def step_row_due(self) -> bool:
        """Whether the current window gets a row: every `log_every_n_steps`, and once a stop has been asked for."""
        every = self._settings.log_every_n_steps
        return every > 0 and ((self._position.logger_step + 1) % every == 0 or self._stop_requests.any)

    def send_step_row(self, training_log: Collection) -> None:
        self.send(training_log.take_step_row(), default_step=self._position.logger_step)

    def send_epoch_row(self, training_log: Collection) -> None:
        self.send(training_log.take_epoch_row(), default_step=self._position.logger_step - 1)

    def send(self, values: Mapping[str, Any], *, step: int | None = None, default_step: int = 0) -> None:
        """Send one row. Without `step`, it goes at a metric named `step`, else at `default_step` with the epoch."""
        if not values:
            return
        row = {name: value.item() if isinstance(value, Tensor) else value for name, value in values.items()}
        if step is None and "step" in row:
            step = int(row.pop("step"))
        elif step is None:
            step = default_step
            row.setdefault("epoch", self._position.epoch)
        for logger in self._settings.loggers:
            self.call(logger, "log_metrics", metrics=dict(row), step=step)
            self.call(logger, "save")

    def send_evaluation_step(self, values: Mapping[str, Any], dataloader_idx: int) -> None:
        """Send an evaluation batch's row. Each loader counts its own batches, through all validations of a `fit`."""
        self.send(values, step=self._evaluation_steps[dataloader_idx])
        self._evaluation_steps[dataloader_idx] += 1

    def finish_validation(self) -> None:
        """Note the steps for a checkpoint. A validation that one interrupts is run again, at the same steps."""
        self._steps_to_resume_at = dict(self._evaluation_steps)

    def state_dict(self) -> dict[str, Any]:
        return {"validation_rows": self._steps_to_resume_at}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._steps_to_resume_at = dict(saved.get("validation_rows", {}))
        self._evaluation_steps = Counter(self._steps_to_resume_at)

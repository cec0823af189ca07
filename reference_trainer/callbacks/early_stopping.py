"""Ends `fit` when a metric stops improving."""

from __future__ import annotations

import warnings
from enum import Enum
from typing import TYPE_CHECKING, Any

from torch import Tensor

from reference_trainer.callbacks import monitoring
from reference_trainer.callbacks.callback import Callback, KeepsResumeState
from reference_trainer.module import Module, session_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


class EarlyStoppingReason(Enum):
    NOT_STOPPED = 0
    STOPPING_THRESHOLD = 1
    DIVERGENCE_THRESHOLD = 2
    PATIENCE_EXHAUSTED = 3
    NON_FINITE_METRIC = 4


class EarlyStopping(Callback, KeepsResumeState):
    """Sets `trainer.should_stop` after `patience` checks in a row at which `monitor` has not improved.

    Args:
        min_delta: A smaller gain is no improvement.
        strict: Whether a `monitor` that has not been logged is an error, or a warning.
        check_finite: Stop at once on NaN or infinity.
        stopping_threshold: Stop at once when the metric is better than this.
        divergence_threshold: Stop at once when it is worse than this.
        check_on_train_epoch_end: Check there, or after each validation. By default, the former if validation runs
            once an epoch.
    """

    _reads_epoch_metrics = True

    def __init__(
        self,
        monitor: str,
        min_delta: float = 0.0,
        patience: int = 3,
        verbose: bool = False,
        mode: str = "min",
        strict: bool = True,
        check_finite: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
        log_rank_zero_only: bool = False,
    ) -> None:
        self.monitor = monitor
        self.min_delta = min_delta if mode == "max" else -min_delta
        self.patience = patience
        self.verbose = verbose
        self.mode = mode
        self.strict = strict
        self.check_finite = check_finite
        self.stopping_threshold = stopping_threshold
        self.divergence_threshold = divergence_threshold
        self.log_rank_zero_only = log_rank_zero_only
        self._check_on_train_epoch_end = check_on_train_epoch_end
        self.best_score = monitoring.worst_score(mode)
        self.wait_count = 0
        self.stopped_epoch = 0
        self.stopping_reason = EarlyStoppingReason.NOT_STOPPED
        self.stopping_reason_message: str | None = None
        self._judged: int | None = None
        """When the epoch value of the latest check had been measured."""
        self._awaits_epoch_end = False

    @property
    def state_key(self) -> str:
        return self._generate_state_key(monitor=self.monitor, mode=self.mode)

    def state_dict(self) -> dict[str, Any]:
        names = ("wait_count", "stopped_epoch", "best_score", "patience", "stopping_reason_message")
        return {name: getattr(self, name) for name in names} | {"stopping_reason": self.stopping_reason.value}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name in ("wait_count", "stopped_epoch", "best_score"):
            setattr(self, name, state_dict[name])
        self.stopping_reason = EarlyStoppingReason(state_dict.get("stopping_reason", 0))
        self.stopping_reason_message = state_dict.get("stopping_reason_message")
        if state_dict["patience"] != self.patience:  # That is how a user says that a stopped job is to go on.
            self._forget_stop()

    def resume_state(self) -> dict[str, Any]:
        return {"judged": self._judged, "awaits_epoch_end": self._awaits_epoch_end, "criteria": self._criteria()}

    def load_resume_state(self, state: dict[str, Any]) -> None:
        self._judged, self._awaits_epoch_end = state["judged"], state["awaits_epoch_end"]
        if state["criteria"] != self._criteria():
            self._forget_stop()

    def _forget_stop(self) -> None:
        self.stopping_reason, self.stopping_reason_message = EarlyStoppingReason.NOT_STOPPED, None

    def _criteria(self) -> list[float | None]:
        criteria = (self.min_delta, self.check_finite, self.stopping_threshold, self.divergence_threshold)
        return [None if each is None else float(each) for each in criteria]

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if stage == "fit":
            self._forget_stop()
            self._judged, self._awaits_epoch_end = None, False

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.ckpt_path is not None and self.stopping_reason is not EarlyStoppingReason.NOT_STOPPED:
            session_of(trainer).stop_requests.set_for(self, True)
            trainer.print(
                f"Early stopping had ended this job: {self.stopping_reason_message} To train on, give "
                f"`{type(self).__name__}` another patience or threshold."
            )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        is_put_off, self._awaits_epoch_end = self._awaits_epoch_end, False
        if is_put_off or self._checks_at_epoch_end(trainer):
            self._run_early_stopping_check(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._checks_at_epoch_end(trainer) or not monitoring.is_real_fit(trainer):
            return
        # A value of the training epoch is about to be replaced, if this validation follows the last batch.
        is_early = trainer.is_last_batch and monitoring.is_stale(trainer, self.monitor)
        self._awaits_epoch_end = session_of(trainer).ranks.from_first(f"a check of {self.monitor!r}", is_early)
        if not self._awaits_epoch_end:
            self._run_early_stopping_check(trainer)

    def _checks_at_epoch_end(self, trainer: Trainer) -> bool:
        chosen = self._check_on_train_epoch_end
        return monitoring.validates_once_an_epoch(trainer) if chosen is None else chosen

    def _run_early_stopping_check(self, trainer: Trainer) -> None:
        if not monitoring.is_real_fit(trainer):
            return
        score = monitoring.read_score(trainer, self.monitor)
        if score is None:
            if self.strict:
                raise RuntimeError(monitoring.not_logged(self, self.monitor, trainer))
            warnings.warn(monitoring.not_logged(self, self.monitor, trainer), RuntimeWarning, stacklevel=1)
            return
        measured = session_of(trainer).metrics.measured_after.get(self.monitor)
        is_repeat = monitoring.is_stale(trainer, self.monitor) and measured == self._judged
        if session_of(trainer).ranks.from_first(f"a check of {self.monitor!r}", is_repeat):
            return  # The same value again says nothing about progress.
        self._judged = measured
        self.stopping_reason, finding = self._judge(score)
        message = f"{self.monitor} is {score:.4g}, {finding}."
        stops = self.stopping_reason is not EarlyStoppingReason.NOT_STOPPED
        session_of(trainer).stop_requests.set_for(self, stops)  # Until `min_epochs`, a later check can take it back.
        self.stopped_epoch, self.stopping_reason_message = (trainer.current_epoch, message) if stops else (0, None)
        if stops:
            message += " Stopping."
            monitoring.warn_if_from_earlier_step(self, self.monitor, trainer)
        if stops and monitoring.is_stale(trainer, self.monitor):
            warnings.warn(
                f"{type(self).__name__} stops on a stale {self.monitor!r}: it was measured before the latest training "
                "steps. Check as often as it is measured (see `check_on_train_epoch_end`).",
                stacklevel=1,
            )
        if self.verbose:
            trainer.print(message)

    def _judge(self, score: Tensor) -> tuple[EarlyStoppingReason, str]:
        if self.check_finite and not score.isfinite():
            return EarlyStoppingReason.NON_FINITE_METRIC, "which is not finite"
        if self.stopping_threshold is not None and monitoring.beats(self.mode, score, self.stopping_threshold):
            return EarlyStoppingReason.STOPPING_THRESHOLD, f"better than the threshold of {self.stopping_threshold}"
        if self.divergence_threshold is not None and monitoring.beats(self.mode, self.divergence_threshold, score):
            return EarlyStoppingReason.DIVERGENCE_THRESHOLD, f"worse than the threshold of {self.divergence_threshold}"
        if monitoring.beats(self.mode, score - self.min_delta, self.best_score):
            self.best_score, self.wait_count = score, 0
            return EarlyStoppingReason.NOT_STOPPED, "the best so far"
        self.wait_count += 1
        finding = f"no improvement on {self.best_score:.4g} ({self.wait_count} of {self.patience} checks)"
        if self.wait_count >= self.patience:
            return EarlyStoppingReason.PATIENCE_EXHAUSTED, finding
        return EarlyStoppingReason.NOT_STOPPED, finding

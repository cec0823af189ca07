"""Ends `fit` when a metric stops improving."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar

import torch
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

    # Private methods have Lightning's names and arguments, since subclasses override them.
    mode_dict: ClassVar[dict[str, Callable[..., Tensor]]] = {"min": torch.lt, "max": torch.gt}
    order_dict: ClassVar[dict[str, str]] = {"min": "<", "max": ">"}
    _reads_epoch_metrics = True
    _follows_validation = False
    """Whether `check_on_train_epoch_end` was left open."""
    _judged: int | None = None
    """When the epoch value of the latest check had been measured."""
    _awaits_epoch_end = False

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
        super().__init__()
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

    @property
    def monitor_op(self) -> Callable[..., Tensor]:
        """Tells whether one score is better than another."""
        return self.mode_dict[self.mode]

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
        self._judged = state["judged"]
        self._awaits_epoch_end = state["awaits_epoch_end"]
        if state["criteria"] != self._criteria():
            self._forget_stop()

    def _forget_stop(self) -> None:
        self.stopping_reason = EarlyStoppingReason.NOT_STOPPED
        self.stopping_reason_message = None

    def _criteria(self) -> list[float | None]:
        """Return the settings by which a stop was decided, to tell whether a resumed run has changed them."""
        criteria = (self.min_delta, self.check_finite, self.stopping_threshold, self.divergence_threshold)
        return [None if criterion is None else float(criterion) for criterion in criteria]

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._follows_validation |= self._check_on_train_epoch_end is None
        self._checks_at_epoch_end(trainer)
        if stage == "fit":
            self._forget_stop()
            self._judged = None
            self._awaits_epoch_end = False

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        has_stopped = self.stopping_reason is not EarlyStoppingReason.NOT_STOPPED or self.stopping_reason_message
        if trainer.ckpt_path is not None and has_stopped:
            session_of(trainer).stop_requests.set_for(self, True)
            trainer.print(
                f"Early stopping had ended this job: {self.stopping_reason_message} To train on, give "
                f"`{type(self).__name__}` another patience or threshold."
            )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        is_put_off = self._awaits_epoch_end
        self._awaits_epoch_end = False
        if (is_put_off or self._checks_at_epoch_end(trainer)) and not self._should_skip_check(trainer):
            # A limit may end `fit` before the first validation, and there is then nothing left to stop.
            is_too_early = not trainer.is_last_batch and monitoring.read_score(trainer, self.monitor) is None
            if not is_too_early:
                self._run_early_stopping_check(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._checks_at_epoch_end(trainer) or self._should_skip_check(trainer):
            return
        # A value of the training epoch is about to be replaced, if this validation follows the last batch.
        is_early = trainer.is_last_batch and monitoring.is_stale(trainer, self.monitor)
        self._awaits_epoch_end = session_of(trainer).ranks.from_first(f"a check of {self.monitor!r}", is_early)
        if not self._awaits_epoch_end:
            self._run_early_stopping_check(trainer)

    def _checks_at_epoch_end(self, trainer: Trainer) -> bool:
        if self._follows_validation or self._check_on_train_epoch_end is None:
            self._check_on_train_epoch_end = monitoring.validates_once_an_epoch(trainer)
        return self._check_on_train_epoch_end

    def _should_skip_check(self, trainer: Trainer) -> bool:
        return not monitoring.is_real_fit(trainer)

    def _validate_condition_metric(self, logs: dict[str, Tensor]) -> bool:
        if self.monitor in logs:
            return True
        message = f"{type(self).__name__} monitors {self.monitor!r}, which has not been logged. "
        message += f"Log it, or set `monitor` to one of {list(logs)}."
        if self.strict:
            raise RuntimeError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return False

    def _run_early_stopping_check(self, trainer: Trainer) -> None:
        """Judge the latest score, and make or take back the request to stop."""
        if not monitoring.is_real_fit(trainer):
            return
        score = monitoring.read_score(trainer, self.monitor)  # The first rank's.
        logs = {name: value for name, value in trainer.callback_metrics.items() if name != self.monitor}
        if score is not None:
            logs[self.monitor] = score
        if not self._validate_condition_metric(logs):
            return
        measured = session_of(trainer).metrics.measured_after.get(self.monitor)
        is_repeat = monitoring.is_stale(trainer, self.monitor) and measured == self._judged
        if session_of(trainer).ranks.from_first(f"a check of {self.monitor!r}", is_repeat):
            return  # The same value again says nothing about progress.
        self._judged = measured
        stops, message = self._evaluate_stopping_criteria(logs[self.monitor])
        session_of(trainer).stop_requests.set_for(self, bool(stops))  # Until `min_epochs`, it can be taken back.
        if stops:
            self.stopped_epoch = trainer.current_epoch
            self.stopping_reason_message = message
            self._warn_if_stale(trainer)
        else:
            self.stopped_epoch = 0
            self._forget_stop()
        if self.verbose and message:
            self._log_info(trainer, f"{message} Stopping." if stops else message, self.log_rank_zero_only)

    def _warn_if_stale(self, trainer: Trainer) -> None:
        monitoring.warn_if_from_earlier_step(self, self.monitor, trainer)
        if monitoring.is_stale(trainer, self.monitor):
            warnings.warn(
                f"{type(self).__name__} stops on a stale {self.monitor!r}: it was measured before the latest training "
                "steps. Check as often as it is measured (see `check_on_train_epoch_end`).",
                stacklevel=1,
            )

    def _evaluate_stopping_criteria(self, current: Tensor) -> tuple[bool, str | None]:
        """Whether to stop, and a sentence about this check."""
        beats = self.monitor_op
        reasons = EarlyStoppingReason
        if self.check_finite and not current.isfinite():
            reason = reasons.NON_FINITE_METRIC
            finding = "which is not finite"
        elif self.stopping_threshold is not None and beats(current, self.stopping_threshold):
            reason = reasons.STOPPING_THRESHOLD
            finding = f"better than the threshold of {self.stopping_threshold}"
        elif self.divergence_threshold is not None and beats(-current, -self.divergence_threshold):
            reason = reasons.DIVERGENCE_THRESHOLD
            finding = f"worse than the threshold of {self.divergence_threshold}"
        elif beats(current - self.min_delta, self.best_score):
            message = self._improvement_message(current)
            self.best_score = current
            self.wait_count = 0
            return False, message
        else:
            self.wait_count += 1
            reason = reasons.PATIENCE_EXHAUSTED if self.wait_count >= self.patience else reasons.NOT_STOPPED
            finding = f"no improvement on {self.best_score:.4g} ({self.wait_count} of {self.patience} checks)"
        self.stopping_reason = reason
        return reason is not reasons.NOT_STOPPED, f"{self.monitor} is {current:.4g}, {finding}."

    def _improvement_message(self, current: Tensor) -> str:
        return f"{self.monitor} is {current:.4g}, the best so far."

    @staticmethod
    def _log_info(trainer: Trainer, message: str, log_rank_zero_only: bool) -> None:
        trainer.print(message)

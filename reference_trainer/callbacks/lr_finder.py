"""Finds a learning rate by training for a few steps at rising rates."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._optim.configuration import SchedulerConfig
from reference_trainer.callbacks.callback import Callback
from reference_trainer.callbacks.finder import Finder, configure_optimizers_again, holders_of
from reference_trainer.callbacks.lr_sweep import LearningRateSweep
from reference_trainer.module import Module, session_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

_USUAL_NAMES = ("lr", "learning_rate")
_SMOOTHING = 0.98
_FEWEST_STEPS = 13
"""Fewer give no suggestion, and their mean is of so few batches that one large loss passes for divergence."""


class LearningRateFinder(Finder):
    """Searches when `fit` starts, and trains with the suggested rate. A subclass may call `lr_find` in other hooks.

    Args:
        mode: Whether the rate rises `"exponential"`ly or `"linear"`ly from `min_lr` to `max_lr`.
        early_stop_threshold: End the search once the loss is that many times its lowest, or is not finite.
        update_attr: Put the suggestion to use. Otherwise it is only kept, in `optimal_lr`.
        attr_name: The module's attribute or hyperparameter for the rate. By default `lr` or `learning_rate`.
    """

    SUPPORTED_MODES = ("linear", "exponential")

    def __init__(
        self,
        min_lr: float = 1e-8,
        max_lr: float = 1,
        num_training_steps: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> None:
        self._mode = mode.lower()
        if self._mode not in self.SUPPORTED_MODES:
            raise ValueError(f"`mode` must be one of {self.SUPPORTED_MODES}, not {mode!r}.")
        if min(min_lr, max_lr) < 0 or (self._mode == "exponential" and 0 in (min_lr, max_lr)):
            raise ValueError(f"`min_lr` and `max_lr` must be positive, not {min_lr!r} and {max_lr!r}.")
        if num_training_steps < 1:
            raise ValueError(f"A search for a rate needs at least one step, not {num_training_steps!r}.")
        self._min_lr = min_lr
        self._max_lr = max_lr
        self._num_training_steps = num_training_steps
        self._early_stop_threshold = early_stop_threshold
        self._update_attr = update_attr
        self._attr_name = attr_name
        self.optimal_lr: LearningRateSweep | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.ckpt_path is None:
            self.lr_find(trainer, pl_module)
        elif self._in_use is None and self._update_attr:
            warnings.warn("A resumed run goes on at its checkpoint's rate, so none is searched for.", stacklevel=1)

    def lr_find(self, trainer: Trainer, pl_module: Module) -> None:
        """Sweep the rates in a trial that leaves no trace, and put the suggestion to use if `update_attr` says so."""
        if trainer.fast_dev_run:
            warnings.warn("Under `fast_dev_run`, no learning rate is searched for.", stacklevel=2)
            return
        if len(trainer.optimizers) != 1:
            raise MisconfigurationException(
                f"A search for a rate needs a single optimizer, and this module has {len(trainer.optimizers)}."
            )
        name = self._attribute(pl_module) if self._update_attr else None
        sweep = LearningRateSweep(self._mode, self._min_lr, self._max_lr, self._num_training_steps)
        with session_of(trainer).trial() as trial:
            scheduler = _SweepScheduler(trainer.optimizers[0], sweep)
            trainer.lr_scheduler_configs = [SchedulerConfig(scheduler, interval="step")]
            trainer.max_steps = trainer.global_step + sweep.num_training
            if trainer.limit_val_batches == 1 and isinstance(trainer.limit_val_batches, float):
                trainer.limit_val_batches = sweep.num_training
            trial.run([_Recorder(sweep, scheduler, self._early_stop_threshold)])
        self.optimal_lr = sweep
        if name is not None and (rate := sweep.suggestion()) is not None:
            self._train_at(trainer, pl_module, name, rate)

    def _attribute(self, pl_module: Module) -> str:
        names = (self._attr_name,) if self._attr_name else _USUAL_NAMES
        for name in names:
            if holders_of(pl_module, name):
                return name
        raise AttributeError(
            f"{type(pl_module).__name__} has no attribute or hyperparameter {' or '.join(map(repr, names))} for the "
            "rate that is found. Name one with `attr_name`, or pass `update_attr=False`."
        )

    def _train_at(self, trainer: Trainer, pl_module: Module, name: str, rate: float) -> None:
        """Assign the rate, and make the optimizer use it.

        It is up to `configure_optimizers` what the rate means for each group and for a schedule, if it reads it.
        """
        earlier = _base_rates(trainer)
        self._use(pl_module, name, rate)
        if not configure_optimizers_again(trainer) or _base_rates(trainer) == earlier:
            _replace_rates(trainer, rate)
        trainer.print(f"`{name}` is set to {rate:.3g}.")


class _SweepScheduler(LRScheduler):
    """Gives each step of a search its rate.

    Goes by the steps that have been recorded, so it does not matter how often a manual step moves it.
    """

    def __init__(self, optimizer: Optimizer, sweep: LearningRateSweep) -> None:
        self._sweep = sweep
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        return [self._sweep.rate_at(len(self._sweep.results["loss"]))] * len(self.optimizer.param_groups)

    def catch_up(self) -> None:
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate


class _Recorder(Callback):
    """Notes each step's rate and smoothed loss, and ends the search when the loss diverges."""

    def __init__(self, sweep: LearningRateSweep, scheduler: _SweepScheduler, threshold: float | None) -> None:
        self._sweep = sweep
        self._scheduler = scheduler
        self._threshold = threshold
        self._running_mean = 0.0
        self._lowest = math.inf

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        self._scheduler.catch_up()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        session = session_of(trainer)
        if not session.position.closes_window:
            return
        loss = (outputs or {}).get("loss")
        loss = session.ranks.from_first("searching for a rate", None if loss is None else float(loss))
        results = self._sweep.results
        steps = len(results["loss"]) + 1
        results["lr"].append(self._sweep.rate_at(steps - 1))
        if loss is None:
            results["loss"].append(math.nan)
        else:
            self._running_mean = _SMOOTHING * self._running_mean + (1 - _SMOOTHING) * loss
            results["loss"].append(self._running_mean / (1 - _SMOOTHING ** (steps + 1)))  # As Lightning smooths it.
            if self._has_diverged(results["loss"][-1], steps):
                trainer.should_stop = True
        if steps == self._sweep.num_training and trainer.global_step < trainer.max_steps:
            trainer.should_stop = True  # The module steps in a way that is not counted.

    def _has_diverged(self, smoothed: float, steps: int) -> bool:
        if self._threshold is None:
            return False
        # A multiple of a negative loss, such as a log density, would be lower than that loss.
        limit = self._lowest * (self._threshold if self._lowest > 0 else 2 - self._threshold)
        if smoothed < self._lowest or (smoothed > limit and steps < _FEWEST_STEPS):
            self._lowest = smoothed
        return not math.isfinite(smoothed) or (smoothed > limit and steps >= _FEWEST_STEPS)


def _base_rates(trainer: Trainer) -> list[Any]:
    return [group.get("initial_lr", group.get("lr")) for group in trainer.optimizers[0].param_groups]


def _replace_rates(trainer: Trainer, rate: float) -> None:
    """Put the rate into the optimizer's groups, and into its schedulers as their base.

    A scheduler that works from its base rates would otherwise bring the old ones back.
    """
    for group in trainer.optimizers[0].param_groups:
        group["lr"] = rate
        if "initial_lr" in group:
            group["initial_lr"] = rate
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    for scheduler in schedulers:
        schedulers += getattr(scheduler, "_schedulers", ())
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs = [rate] * len(scheduler.base_lrs)

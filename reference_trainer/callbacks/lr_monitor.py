"""Logs learning rates."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer.callbacks.callback import Callback
from reference_trainer.module import Module, session_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


class LearningRateMonitor(Callback):
    """Sends each parameter group's learning rate to the loggers and to `callback_metrics`.

    The name is `lr-<optimizer class>`, or the `name` in the scheduler's dict. A second optimizer of a class adds `-1`.
    A group adds `/<its name>` or, as one of several without a name, `/pg1`, `/pg2` and so on.

    Args:
        logging_interval: `"step"` or `"epoch"`. By default, each scheduler's own interval.
    """

    def __init__(
        self, logging_interval: str | None = None, log_momentum: bool = False, log_weight_decay: bool = False
    ) -> None:
        if logging_interval not in (None, "step", "epoch"):
            raise MisconfigurationException(
                f'`logging_interval` must be "step", "epoch" or `None`, not {logging_interval!r}.'
            )
        self.logging_interval = logging_interval
        self.log_momentum = log_momentum
        self.log_weight_decay = log_weight_decay
        self.lrs: dict[str, list[float]] = {}
        """Every rate that was logged in this `fit`, by name."""
        self.last_momentum_values: dict[str, Any] = {}
        self.last_weight_decay_values: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not trainer.loggers:
            raise MisconfigurationException("`LearningRateMonitor` needs a logger, and this trainer has none.")
        self.lrs = {name: [] for name, _, _ in _named_groups(trainer)}
        groups = [group for _, group, _ in _named_groups(trainer)]
        if self.log_momentum and not all("momentum" in group or "betas" in group for group in groups):
            warnings.warn("An optimizer has no momentum, so 0 is logged for it.", RuntimeWarning, stacklevel=1)
        self.last_momentum_values = {f"{name}-momentum": None for name in self.lrs}
        self.last_weight_decay_values = {f"{name}-weight_decay": None for name in self.lrs}

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        if self.logging_interval != "step":
            self._log(trainer, "epoch")

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        if self.logging_interval != "epoch" and session_of(trainer).loggers.step_row_due():
            self._log(trainer, "step")

    def _log(self, trainer: Trainer, moment: str) -> None:
        row = {}
        for name, group, interval in _named_groups(trainer):
            if self.logging_interval or interval in (None, moment):
                row[name] = float(group["lr"])
                if name not in self.lrs:  # A first group keeps its history when a second one gives it a number.
                    self.lrs[name] = self.lrs.pop(name.removesuffix("/pg1"), [])
                self.lrs[name].append(row[name])
                if self.log_momentum:
                    momentum = group["betas"][0] if "betas" in group else group.get("momentum", 0)
                    row[f"{name}-momentum"] = self.last_momentum_values[f"{name}-momentum"] = momentum
                if self.log_weight_decay:
                    decay = group.get("weight_decay", 0)
                    row[f"{name}-weight_decay"] = self.last_weight_decay_values[f"{name}-weight_decay"] = decay
        trainer.callback_metrics.update({name: torch.as_tensor(value) for name, value in row.items()})
        session_of(trainer).loggers.send(row, step=session_of(trainer).position.logger_step)


class _Source(NamedTuple):
    """An optimizer, with the name and the interval of its scheduler if it has one."""

    optimizer: Any
    name: str | None = None
    interval: str | None = None


def _named_groups(trainer: Trainer) -> list[tuple[str, dict[str, Any], str | None]]:
    """Each parameter group, with its name and its scheduler's interval. Groups may be added during a run."""
    configs = [config for config in trainer.lr_scheduler_configs if hasattr(config.scheduler, "optimizer")]
    sources = [_Source(config.scheduler.optimizer, config.name, config.interval) for config in configs]
    scheduled = {id(source.optimizer) for source in sources}
    sources += [_Source(optimizer) for optimizer in trainer.optimizers if id(optimizer) not in scheduled]
    found = []
    earlier: Counter[type] = Counter()
    for optimizer, name, interval in sources:
        if name is None:
            kind = type(optimizer)
            name = f"lr-{kind.__name__}" + (f"-{earlier[kind]}" if earlier[kind] else "")
            earlier[kind] += 1
        groups = optimizer.param_groups
        labels = [group.get("name", f"pg{number}" if len(groups) > 1 else "") for number, group in enumerate(groups, 1)]
        if len(set(labels)) < len(labels):
            raise MisconfigurationException(f"`LearningRateMonitor` cannot tell apart the parameter groups {labels}.")
        for label, group in zip(labels, groups, strict=True):
            found.append((f"{name}/{label}" if label else name, group, interval))
    return found

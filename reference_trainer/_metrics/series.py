"""The values logged under one name from one hook."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import c_double, c_float
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._metrics.objects import (
    Snapshot,
    compute_from,
    is_metric_object,
    latest_batch_value,
    state_holders,
)
from spec import Hook

Options = tuple[bool, bool, bool | None, bool | None, str | Callable[..., Any], bool]
"""`prog_bar`, `logger`, `on_step`, `on_epoch`, `reduce_fx` and `enable_graph`, as a tuple to compare them fast."""

_REDUCTIONS = ("mean", "sum", "max", "min")


class Series:
    """Keeps the latest value and the epoch's total. Its options are checked once, against the hook's record."""

    def __init__(self, hook: Hook, name: str, options: Options, dataloader_idx: int | None) -> None:
        self.hook = hook
        self.options = options
        self.dataloader_idx = dataloader_idx
        self.prog_bar, self.to_logger, on_step, on_epoch, reduce_fx, self._enable_graph = options
        self._call = f"`self.log({name!r})` in `{hook.name}`"
        self.on_step, self.on_epoch = self._resolve(hook, on_step, on_epoch)
        reduction = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
        self._reduction = "mean" if reduction == "avg" else reduction
        if self._reduction not in _REDUCTIONS:
            raise MisconfigurationException(f"{self._call} has `reduce_fx={reduce_fx!r}`. Use one of {_REDUCTIONS}.")
        self.meaning: Options = (*options[:2], self.on_step, self.on_epoch, self._reduction, self._enable_graph)
        """The options in one spelling: `on_step=None`, for one, means the hook's default."""
        self.carried_over = False
        """Whether it comes from a checkpoint, whose program may have logged it in another way."""
        self.is_weighted = self.on_epoch and self._reduction == "mean"

        suffix = "" if dataloader_idx is None else f"/dataloader_idx_{dataloader_idx}"
        forked = self.on_step and self.on_epoch
        self.name = name + suffix
        self.step_name = f"{name}_step{suffix}" if forked else self.name
        self.epoch_name = f"{name}_epoch{suffix}" if forked else self.name

        self.shared = False
        """Whether its values are those of all ranks together."""
        self.settled: Tensor | None = None
        """The epoch value of all ranks, once they have worked it out."""
        self.metric: Any = None
        self.own_state: Snapshot | None = None
        """What this series' batches have added to `metric`, if that holds others too."""
        self._latest: Any = None
        self._total: Any = None
        """A float or a tensor, like `_latest`, and `None` until the epoch's first value."""
        self._weight = 0
        self._dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)

    def _resolve(self, hook: Hook, on_step: bool | None, on_epoch: bool | None) -> tuple[bool, bool]:
        """Return `on_step` and `on_epoch` with the hook's defaults filled in. Refuse what the hook forbids."""
        rule = hook.logging
        if rule is None:
            raise MisconfigurationException(
                f"{self._call} is not allowed. Log from a step or an epoch hook, or call `self.logger.log_metrics`."
            )
        on_step = rule.default_on_step if on_step is None else bool(on_step)
        on_epoch = rule.default_on_epoch if on_epoch is None else bool(on_epoch)
        chosen = (("on_step", on_step, rule.allowed_on_step), ("on_epoch", on_epoch, rule.allowed_on_epoch))
        for option, value, allowed in chosen:
            if value not in allowed:
                raise MisconfigurationException(f"{self._call} cannot have `{option}={value}`. Use `{not value}`.")
        if not (on_step or on_epoch):
            raise MisconfigurationException(f"{self._call} would log nothing. Set `on_step` or `on_epoch` to `True`.")
        return on_step, on_epoch

    def add(self, value: Any, batch_size: int) -> None:
        """Make a number, a one-element tensor or a torchmetrics object the latest value, and add it to the epoch's."""
        if isinstance(value, Tensor):
            value = self._scalar(value)
        elif type(value) is float or isinstance(value, Real | np.bool_):
            value = float(value)
        elif is_metric_object(value):
            if value is not self.metric and self.on_epoch:
                self._require_same_source(value)
            self.metric = value
            self._latest = latest_batch_value(value)
            self.settled = None
            return
        else:
            raise MisconfigurationException(
                f"{self._call} got a {type(value).__name__}. Log a number, a one-element tensor or a torchmetrics "
                "object; for a dict of them, use `self.log_dict`."
            )
        self._latest = value
        if not self.on_epoch:
            return
        if self.metric is not None:
            self._require_same_source(None)
        if self._reduction in ("max", "min"):
            choose = torch.maximum if self._reduction == "max" else torch.minimum
            self._total = value if self._total is None else choose(self._as_tensor(self._total), self._as_tensor(value))
            return
        weight = batch_size if self.is_weighted else 1
        total = 0.0 if self._total is None else self._total
        self._weight += weight
        if type(value) is float and type(total) is float:
            # Rounded as tensors would be, so that the CPU, a GPU and Lightning all reach the same number.
            rounded = c_double if self._dtype is torch.float64 else c_float
            self._total = rounded(total + rounded(rounded(value).value * weight).value).value
        else:
            self._total = total + value * weight

    def _require_same_source(self, metric: Any) -> None:
        """Refuse a value that the epoch's earlier ones cannot be added to. `metric` is `None` for a number."""
        if self.metric is None and self._total is None:
            return
        if self.carried_over:  # The code has changed since the checkpoint was saved.
            self.metric = None
            self._total = None
            self._weight = 0
            self.carried_over = False
        elif metric is None or self.metric is None or state_holders(metric) != state_holders(self.metric):
            raise MisconfigurationException(
                f"{self._call} got another torchmetrics object than before in this epoch, or both an object and a "
                "number, so the epoch's value would leave batches out. Make the object once, in `__init__`, and log "
                "that in every step. Or log the number that it gives for each batch."
            )

    def _scalar(self, value: Tensor) -> Any:
        """Return a one-element tensor's value: as a float where that is free, or else as a tensor of its own."""
        if value.numel() != 1:
            raise MisconfigurationException(
                f"{self._call} got a tensor of shape {tuple(value.shape)}. Reduce it first, as with `.mean()`."
            )
        if value.dtype is torch.float64:
            self._dtype = torch.float64
        if value.is_cpu and not self._enable_graph:
            return float(value.item())  # Python's arithmetic is far cheaper than torch's. On a device this would block.
        return (value if self._enable_graph else value.detach()).reshape(()).to(self._dtype, copy=True)

    def _as_tensor(self, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            return torch.tensor(value, dtype=self._dtype)
        return value.detach() if value.requires_grad and not self._enable_graph else value

    def sums(self) -> tuple[float, int]:
        """Return the epoch's total and weight so far, for `carry_over`."""
        return float(self._total), self._weight

    def carry_over(self, total: float, weight: int) -> None:
        """Go on from the `sums` that a checkpoint has."""
        self._total = total
        self._weight = weight
        self.carried_over = True

    def step_value(self) -> Tensor | None:
        return None if self._latest is None else self._as_tensor(self._latest)

    def replace_latest(self, value: Tensor) -> None:
        self._latest = value

    def settle(self, parts: list[tuple[float, int]]) -> None:
        """Fix the epoch value, from every rank's `sums` or with the collectives of the metric object."""
        self.settled = None
        if self.metric is not None:
            self.settled = self.epoch_value()
            return
        totals = torch.tensor([total for total, _ in parts], dtype=torch.float64, device="cpu")
        if self.is_weighted:
            combined = totals.sum() / sum(weight for _, weight in parts)
        else:
            combined = getattr(totals, self._reduction)()
        self.settled = combined.to(self._dtype)

    def epoch_value(self) -> Tensor:
        if self.settled is not None:
            return self.settled
        if self.metric is None:
            return self._as_tensor(self._total) / (self._weight if self.is_weighted else 1)
        value = self.metric.compute() if self.own_state is None else compute_from(self.metric, self.own_state)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise MisconfigurationException(
                f"{self._call} got a {type(self.metric).__name__} that computes more than one number. "
                "Call its `compute` yourself, and log the parts."
            )
        self.settled = value
        return value

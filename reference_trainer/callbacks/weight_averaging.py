"""Keeps a running average of the weights, and validates, saves and ends with it."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.strictness import loads_strictly
from reference_trainer.callbacks.callback import Callback
from reference_trainer.module import Module

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


class WeightAveraging(Callback):
    """Averages with torch's `AveragedModel` after each optimizer step, or when `should_update` says.

    From the first update on, validation in `fit` uses the average, a checkpoint has it as its `state_dict`, and the
    module has it when `fit` ends.

    Args:
        device: Where the average is kept. By default, with the module.
        use_buffers: Average the buffers too, and not only copy them.
        kwargs: For `AveragedModel`, such as `avg_fn`.
    """

    def __init__(self, device: torch.device | str | int | None = None, use_buffers: bool = True, **kwargs: Any) -> None:
        self._device = torch.device(device) if isinstance(device, str) else device
        self._use_buffers = use_buffers
        self._kwargs = kwargs
        self._average_model: AveragedModel | None = None
        self._latest_update_step = 0
        self._latest_update_epoch = -1
        self._loaded: tuple[dict[str, Any], dict[str, Any]] | None = None
        """A checkpoint's averaged weights and its count, until the module is on its device and in its dtype."""
        self._is_swapped = False
        self._trained_weights: dict[str, Any] | None = None
        """Those that the average replaced when training ended. A run that is extended goes on from them."""

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Asked with `step_idx` after each optimizer step, and with `epoch_idx` after each epoch. Both start at 0."""
        return step_idx is not None

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._trained_weights = None
        if stage == "fit":
            self._latest_update_step = trainer.global_step
            self._latest_update_epoch = trainer.current_epoch - 1

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.strategy.is_sharded:
            raise MisconfigurationException(
                f"`{type(self).__name__}` cannot run with `{type(trainer.strategy).__name__}`: torch cannot copy a "
                "sharded module. Average clones of its parameters in a `Callback` of your own."
            )
        device = pl_module.device if self._device is None else self._device
        average = AveragedModel(pl_module, device, use_buffers=self._use_buffers, **self._kwargs)
        self._average_model = average
        if self._loaded is not None:
            weights, averaging_state = self._loaded
            self._loaded = None
            average.module.load_state_dict(weights, strict=loads_strictly(pl_module))
            average.load_state_dict(averaging_state, strict=False)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        step = trainer.global_step  # Under accumulation, it lasts several batches.
        if self._average_model and step > self._latest_update_step and self.should_update(step_idx=step - 1):
            self._average_model.update_parameters(pl_module)
            self._latest_update_step = step

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        epoch = trainer.current_epoch
        if self._average_model and epoch > self._latest_update_epoch and self.should_update(epoch_idx=epoch):
            self._average_model.update_parameters(pl_module)
            self._latest_update_epoch = epoch

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.state.fn == "fit" and self._has_average():
            self._swap_models(pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._is_swapped:
            self._swap_models(pl_module)

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        if self._is_swapped:
            self._swap_models(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._has_average():
            self._trained_weights = weights_on_host(pl_module)
            self._copy_average_to_current(pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: Module) -> None:
        """A job that is started again when it has finished trains nothing, and must end with the same weights."""
        if self._has_average():
            self._copy_average_to_current(pl_module)

    def state_dict(self) -> dict[str, Any]:
        return {"latest_update_step": self._latest_update_step, "latest_update_epoch": self._latest_update_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._latest_update_step = state_dict["latest_update_step"]
        self._latest_update_epoch = state_dict.get("latest_update_epoch", -1)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        if self._average_model is None or trainer.state.fn != "fit":  # A later call may have loaded other weights.
            return
        current = self._trained_weights or checkpoint["state_dict"]
        averaged = self._average_model.module.state_dict() if self._has_average() else copy.copy(current)
        if self._is_swapped:
            current, averaged = averaged, current
        checkpoint["state_dict"] = averaged
        checkpoint["current_model_state"] = current
        checkpoint["averaging_state"] = {"n_averaged": self._average_model.n_averaged}

    def weights_to_save(self, current: dict[str, Any]) -> dict[str, Any]:
        """Return the `state_dict` for a file of weights alone, for which no callback's `on_save_checkpoint` runs."""
        if self._average_model is None or self._is_swapped or not self._has_average():
            return current
        return self._average_model.module.state_dict()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return  # The module has just been given the average, which is what there is to evaluate.
        if "current_model_state" in checkpoint and "averaging_state" in checkpoint:
            self._loaded = (checkpoint["state_dict"], checkpoint["averaging_state"])
            pl_module.load_state_dict(checkpoint["current_model_state"], strict=loads_strictly(pl_module))
        else:
            warnings.warn("The checkpoint has no average of the weights, so a new one begins.", stacklevel=1)

    def _has_average(self) -> bool:
        return self._average_model is not None and bool(self._average_model.n_averaged)

    def _pairs(self, pl_module: Module) -> Iterator[tuple[Tensor, Tensor]]:
        assert self._average_model is not None
        return zip(_tensors(self._average_model.module), _tensors(pl_module), strict=True)

    def _swap_models(self, pl_module: Module) -> None:
        for averaged, current in self._pairs(pl_module):
            kept = current.clone()
            current.copy_(averaged)
            averaged.copy_(kept)
        self._is_swapped = not self._is_swapped

    def _copy_average_to_current(self, pl_module: Module) -> None:
        for averaged, current in self._pairs(pl_module):
            current.copy_(averaged)


class EMAWeightAveraging(WeightAveraging):
    """An exponential moving average.

    Args:
        decay: The share of the average that an update keeps.
        update_every_n_steps: 0 for no updates after steps.
        update_starting_at_step: The first step after which to update.
        update_starting_at_epoch: Also update at the end of this epoch and of each later one.
    """

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        decay: float = 0.999,
        update_every_n_steps: int = 1,
        update_starting_at_step: int | None = None,
        update_starting_at_epoch: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not 0 <= decay <= 1:
            raise MisconfigurationException(f"`decay` must be from 0 to 1, not {decay!r}.")
        super().__init__(device, use_buffers, avg_fn=get_ema_avg_fn(decay), **kwargs)
        self.update_every_n_steps = update_every_n_steps
        self.update_starting_at_step = update_starting_at_step
        self.update_starting_at_epoch = update_starting_at_epoch

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        every = self.update_every_n_steps
        first_epoch = self.update_starting_at_epoch
        if step_idx is not None and step_idx >= (self.update_starting_at_step or 0) and every > 0:
            return step_idx % every == 0
        return epoch_idx is not None and first_epoch is not None and epoch_idx >= first_epoch


def weights_on_host(module: nn.Module) -> dict[str, Any]:
    """Return a copy of its `state_dict` that later changes of the weights do not reach."""
    weights = copy.copy(module.state_dict())
    for name, value in weights.items():
        if isinstance(value, Tensor):
            weights[name] = value.to("cpu", copy=True)
    return weights


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return (tensor.detach() for tensor in chain(module.parameters(), module.buffers()))

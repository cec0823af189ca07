"""Averages the weights of the last epochs, at a learning rate of its own."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import SWALR, AveragedModel

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.strictness import loads_strictly
from reference_trainer._optim.configuration import SchedulerConfig
from reference_trainer.callbacks.callback import Callback
from reference_trainer.callbacks.model_checkpoint import ModelCheckpoint
from reference_trainer.callbacks.weight_averaging import weights_on_host
from reference_trainer.module import Module, session_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

AverageFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
Weights = dict[str, Any]
_BatchNorm: Any = nn.BatchNorm1d.__base__  # All batch norm layers have this base, which has no public name.


class StochasticWeightAveraging(Callback):
    """Adds the weights to an average at the start of each epoch from `swa_epoch_start` on, and trains with `SWALR`.

    When training ends, the module gets the average, one more pass over the training data gives it batch statistics,
    and the latest checkpoint is written with both.

    Args:
        swa_lrs: The rate to anneal to: one for all parameter groups, or one for each.
        swa_epoch_start: The first epoch, counted from 1, or a fraction of `max_epochs`.
        annealing_strategy: `"cos"` or `"linear"`.
        avg_fn: Gives a parameter's new average from the old one, its value and the count so far.
        device: Where the average is kept. With `None`, it is with the module.
    """

    def __init__(
        self,
        swa_lrs: float | list[float],
        swa_epoch_start: int | float = 0.8,
        annealing_epochs: int = 10,
        annealing_strategy: str = "cos",
        avg_fn: AverageFunction | None = None,
        device: torch.device | str | None = "cpu",
    ) -> None:
        self._swa_lrs = swa_lrs
        self._swa_epoch_start = swa_epoch_start
        self._annealing_epochs = annealing_epochs
        self._annealing_strategy = annealing_strategy
        self._avg_fn = avg_fn or self.avg_fn
        self._device = device
        self._check_settings()
        self._max_epochs = -1
        self.momenta: dict[Any, float | None] = {}
        """The batch norm layers whose statistics are being taken, each with the momentum that it trains with."""
        self._forget()

    def _check_settings(self) -> None:
        start = self._swa_epoch_start
        rates = [self._swa_lrs] if isinstance(self._swa_lrs, Real) else self._swa_lrs
        if not ((isinstance(start, int) and start >= 1) or (isinstance(start, float) and 0 <= start <= 1)):
            problem = f"`swa_epoch_start` must be a whole number from 1 up or a fraction from 0.0 to 1.0, not {start!r}"
        elif not (isinstance(rates, list | tuple) and all(isinstance(rate, Real) and rate > 0 for rate in rates)):
            problem = f"`swa_lrs` must be a positive number or a list of them, not {self._swa_lrs!r}"
        elif not isinstance(self._annealing_epochs, int) or self._annealing_epochs < 0:
            problem = f"`annealing_epochs` must be a whole number from 0 up, not {self._annealing_epochs!r}"
        elif self._annealing_strategy not in ("cos", "linear"):
            problem = f'`annealing_strategy` must be "cos" or "linear", not {self._annealing_strategy!r}'
        elif not callable(self._avg_fn):
            problem = f"`avg_fn` must be a function, not {self._avg_fn!r}"
        elif not isinstance(self._device, torch.device | str | None):
            problem = f"`device` must be a device, its name or `None`, not {self._device!r}"
        else:
            return
        raise _refusal(problem)

    def _forget(self) -> None:
        self._average_model: AveragedModel | None = None
        self._swa_scheduler: SWALR | None = None
        self._latest_update_epoch = -1
        self._module: Module | None = None
        self._has_trained_average = False
        self._loaded: dict[str, Any] = {}
        """A checkpoint's state, until there is an optimizer."""
        self._finished_weights: Weights | None = None
        """What the run of a checkpoint had ended with, for as long as this one trains no further."""
        self._trained_weights: Weights | None = None
        """Those that the average replaced when training ended. A run that is extended goes on from them."""

    @property
    def n_averaged(self) -> Tensor | None:
        return None if self._average_model is None else self._average_model.n_averaged

    @property
    def swa_start(self) -> int:
        """The first epoch whose starting weights are averaged, counted from 0."""
        start = self._swa_epoch_start
        return max((int(self._max_epochs * start) if isinstance(start, float) else start) - 1, 0)

    @property
    def swa_end(self) -> float:
        return math.inf if self._max_epochs == -1 else self._max_epochs - 1

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if stage == "fit":
            self._forget()

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.strategy.is_sharded:
            raise _refusal("torch cannot copy a sharded module to average it")
        if len(trainer.optimizers) != 1 or len(trainer.lr_scheduler_configs) > 1:
            raise _refusal("it needs one optimizer, with at most one scheduler")
        if isinstance(self._swa_epoch_start, float) and trainer.epoch_limit == -1:
            raise _refusal("`swa_epoch_start` is a fraction, but there is no `max_epochs`. Give a number of epochs")
        groups = len(trainer.optimizers[0].param_groups)
        if isinstance(self._swa_lrs, list | tuple) and len(self._swa_lrs) < groups:
            raise _refusal(f"`swa_lrs` has {len(self._swa_lrs)} rates for {groups} parameter groups")
        self._max_epochs = trainer.epoch_limit
        self._module = pl_module
        if self._loaded.get("n_averaged"):
            self._resume(trainer, pl_module)
        self._loaded = {}

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._finished_weights = None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        epoch = trainer.current_epoch
        if self._average_model is None and epoch >= self.swa_start:
            self._begin(trainer, pl_module)
        if self._average_model is not None and epoch > self._latest_update_epoch:
            self.update_parameters(self._average_model, pl_module, self._average_model.n_averaged, self._avg_fn)
            self._latest_update_epoch = epoch
            self._has_trained_average |= session_of(trainer).position.total_batches > 0

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._has_trained_average:
            self._finish(trainer, pl_module)
        elif not trainer.fast_dev_run:
            warnings.warn(
                "`StochasticWeightAveraging` has averaged no trained weights, so the module keeps its own. Lower "
                "`swa_epoch_start`, or train for more epochs.",
                stacklevel=1,
            )

    def on_fit_end(self, trainer: Trainer, pl_module: Module) -> None:
        """A job that is started again after its last epoch trains nothing, and must end with the same weights."""
        if self._finished_weights is not None:
            self._trained_weights = weights_on_host(pl_module)
            pl_module.load_state_dict(self._finished_weights, strict=loads_strictly(pl_module))
        elif self._has_trained_average and self._trained_weights is None:
            pl_module.to(trainer.strategy.root_device)
            self._finish(trainer, pl_module)
            pl_module.cpu()

    def state_dict(self) -> dict[str, Any]:
        if self._average_model is None or self._swa_scheduler is None or self._module is None:
            return {}
        averages = dict(zip(self._module.parameters(), self._average_model.parameters(), strict=False))
        weights = self._module.state_dict()
        for name, parameter in self._module.named_parameters(remove_duplicate=False):
            weights[name] = averages.get(parameter, parameter).detach()
        return {
            "n_averaged": int(self._average_model.n_averaged),
            "latest_update_epoch": self._latest_update_epoch,
            "scheduler_state": self._swa_scheduler.state_dict(),
            "average_model_state": weights,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        if self._trained_weights is not None and trainer.state.fn == "fit":  # A later call may load other weights.
            checkpoint["current_model_state"] = self._trained_weights

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and "current_model_state" in checkpoint and "averaging_state" not in checkpoint:
            self._finished_weights = checkpoint["state_dict"]
            pl_module.load_state_dict(checkpoint["current_model_state"], strict=loads_strictly(pl_module))

    @staticmethod
    def avg_fn(averaged_model_parameter: Tensor, model_parameter: Tensor, num_averaged: Tensor) -> Tensor:
        """Return the mean, in which every epoch counts alike."""
        return averaged_model_parameter + (model_parameter - averaged_model_parameter) / (num_averaged + 1)

    @staticmethod
    def update_parameters(average_model: Any, model: nn.Module, n_averaged: Tensor, avg_fn: AverageFunction) -> None:
        """Add the module's weights to the `AveragedModel`, whose count is `n_averaged`."""
        average_model.avg_fn = avg_fn
        average_model.update_parameters(_only_parameters(model))

    @staticmethod
    def transfer_weights(src_pl_module: nn.Module, dst_pl_module: nn.Module) -> None:
        for source, target in zip(src_pl_module.parameters(), dst_pl_module.parameters(), strict=True):
            target.detach().copy_(source.detach())

    @staticmethod
    def pl_module_contains_batch_norm(pl_module: nn.Module) -> bool:
        return any(isinstance(layer, _BatchNorm) and layer.track_running_stats for layer in pl_module.modules())

    def reset_batch_norm_and_save_state(self, pl_module: nn.Module) -> None:
        """Have the layers take the plain mean over the coming batches. One in eval mode keeps its statistics."""
        layers: list[Any] = [layer for layer in pl_module.modules() if isinstance(layer, _BatchNorm) and layer.training]
        self.momenta = {layer: layer.momentum for layer in layers if layer.track_running_stats}
        for layer in self.momenta:
            layer.reset_running_stats()
            layer.momentum = None

    def reset_momenta(self) -> None:
        for layer, momentum in self.momenta.items():
            layer.momentum = momentum

    def _begin(self, trainer: Trainer, pl_module: Module) -> AveragedModel:
        """Put `SWALR` in the scheduler's place, and start the average."""
        optimizer = trainer.optimizers[0]
        rates: Any = self._swa_lrs
        if isinstance(rates, Real):
            rates = [rates] * len(optimizer.param_groups)
        rates = list(rates)[: len(optimizer.param_groups)] if self._loaded else rates  # Hooks may have added groups.
        if len(rates) != len(optimizer.param_groups):
            raise _refusal(f"`swa_lrs` has {len(rates)} rates for {len(optimizer.param_groups)} parameter groups")
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["initial_lr"] = rate
        strategy: Any = self._annealing_strategy
        self._swa_scheduler = SWALR(optimizer, rates, self._annealing_epochs, strategy)
        if any(config.interval != "epoch" or config.frequency != 1 for config in trainer.lr_scheduler_configs):
            warnings.warn(
                "`SWALR` takes the scheduler's place from here on, and is stepped once an epoch.", stacklevel=1
            )
        trainer.lr_scheduler_configs = [SchedulerConfig(self._swa_scheduler)]
        device = torch.device(self._device or pl_module.device)
        self._average_model = AveragedModel(_only_parameters(pl_module), device)
        return self._average_model

    def _resume(self, trainer: Trainer, pl_module: Module) -> None:
        """Take up the average of a checkpoint.

        The trainer goes on to load the optimizer's and the scheduler's state, so `SWALR` has to be in place.
        """
        saved = self._loaded
        trainer.lr_scheduler_configs = []
        average = self._begin(trainer, pl_module)
        for (name, _), parameter in zip(pl_module.named_parameters(), average.parameters(), strict=True):
            parameter.detach().copy_(saved["average_model_state"].get(name, parameter))
        average.n_averaged.fill_(saved["n_averaged"])
        self._latest_update_epoch = saved["latest_update_epoch"]
        self._has_trained_average = self._latest_update_epoch > 0

    def _finish(self, trainer: Trainer, pl_module: Module) -> None:
        """Give the module the average and its batch statistics, and have a checkpoint written with both."""
        assert self._average_model is not None
        # The module changes only afterwards: a signal in that pass must not save an average without statistics.
        statistics = self._take_statistics(trainer, pl_module) if self.pl_module_contains_batch_norm(pl_module) else {}
        self._trained_weights = weights_on_host(pl_module)
        self.transfer_weights(self._average_model, pl_module)
        for name, value in statistics.items():
            pl_module.get_buffer(name).copy_(value)
        savers = [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, ModelCheckpoint)]
        written = [saver.save_final_weights(trainer) for saver in savers]
        if not any(written):
            for saver in [saver for saver in savers if saver.save_last is not False][:1]:
                saver.save_final_weights(trainer, needs_file=True)

    def _take_statistics(self, trainer: Trainer, pl_module: Module) -> dict[str, Tensor]:
        """Return the buffers that the batch norm layers have after an epoch with the average, by name."""
        assert self._average_model is not None
        session = session_of(trainer)
        with session.trial() as trial:
            self.transfer_weights(self._average_model, pl_module)
            trial.run_forward([_StatisticsPass(self, pl_module)])
            self.reset_momenta()
            statistics = {
                name: value.to("cpu", copy=True)
                for prefix, layer in pl_module.named_modules()
                if layer in self.momenta and layer.num_batches_tracked
                for name, value in layer.named_buffers(prefix, recurse=False)
            }
        self.momenta = {}
        return session.ranks.from_first("taking batch statistics", statistics)

    def __getstate__(self) -> dict[str, Any]:
        """The scheduler would take the optimizer along, and every parameter with it."""
        return super().__getstate__() | {"_module": None, "_swa_scheduler": None}


class _StatisticsPass(Callback):
    """Prepares the batch norm layers for the pass that takes their statistics."""

    def __init__(self, averaging: StochasticWeightAveraging, pl_module: Module) -> None:
        self._averaging = averaging
        self._has_begun = False
        self._average = None if pl_module.automatic_optimization else copy.deepcopy(_only_parameters(pl_module))

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        if not self._has_begun:  # Only now, since the module's `on_train_epoch_start` may put layers in eval mode.
            self._has_begun = True
            self._averaging.reset_batch_norm_and_save_state(pl_module)
        if self._average is not None:  # A manual step updates the weights itself.
            StochasticWeightAveraging.transfer_weights(self._average, pl_module)


def _only_parameters(module: nn.Module) -> nn.Module:
    """Return a module that holds only this one's parameters.

    `AveragedModel` copies what it is given, and a module in training may hold things that cannot be copied.
    """
    return nn.ParameterList(module.parameters())


def _refusal(problem: str) -> MisconfigurationException:
    return MisconfigurationException(f"`StochasticWeightAveraging`: {problem}.")

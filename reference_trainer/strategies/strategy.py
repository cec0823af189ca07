"""Where the module lives, and how steps and checkpoints reach it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._checkpoint_io.files import read_checkpoint, write_checkpoint
from reference_trainer._optim.configuration import SchedulerConfig, read_configuration
from reference_trainer._optim.placement import move_state_to_parameters
from spec.interfaces import StrategyHooks

if TYPE_CHECKING:
    from reference_trainer._dispatch.dispatcher import Dispatcher
    from reference_trainer._distributed.host_group import Ranks
    from reference_trainer.accelerators import Accelerator
    from reference_trainer.module import Module
    from reference_trainer.strategies.precision import Precision
    from reference_trainer.trainer import Trainer
    from reference_trainer.trainer.entry_point import Run

_Value = TypeVar("_Value")


class Strategy(StrategyHooks):
    """What every strategy does. The trainer gives it its accelerator, its device and its precision."""

    accelerator: Accelerator
    root_device: torch.device
    precision_plugin: Precision
    lightning_module: Module
    hooks: Dispatcher

    global_rank = local_rank = node_rank = 0
    world_size = num_nodes = 1
    is_global_zero = True
    parallel_devices: list[torch.device]
    """Those of all the ranks on this node."""
    _ranks: Ranks | None = None
    """Set once several processes have met."""

    @property
    def model(self) -> torch.nn.Module:
        """The module, in whatever wraps it."""
        return self.lightning_module

    @property
    def optimizers(self) -> list[Any]:
        return self.lightning_module.trainer.optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Any]) -> None:
        self.lightning_module.trainer.optimizers = list(optimizers)

    @property
    def lr_scheduler_configs(self) -> list[SchedulerConfig]:
        return self.lightning_module.trainer.lr_scheduler_configs

    @lr_scheduler_configs.setter
    def lr_scheduler_configs(self, configs: list[SchedulerConfig]) -> None:
        self.lightning_module.trainer.lr_scheduler_configs = list(configs)

    def setup_optimizers(self, trainer: Trainer) -> None:
        """Call `configure_optimizers`, and train with what it returns from now on."""
        trainer.optimizers, trainer.lr_scheduler_configs = read_configuration(
            self.hooks.configure_optimizers(),
            automatic=self.lightning_module.automatic_optimization,
            steps_custom_schedulers=self.hooks.is_overridden("lr_scheduler_step"),
        )
        for optimizer in trainer.optimizers:  # One that the module has kept from an earlier `fit` is on the host.
            move_state_to_parameters(optimizer)

    def connect(self, module: Module, hooks: Dispatcher | None = None) -> None:
        """Without `hooks`, this only names the module for a `save_checkpoint` before any run."""
        self.lightning_module = module
        if hooks is not None:
            self.hooks = hooks
            self.precision_plugin.connect(hooks, self.root_device)

    def setup(self) -> None:
        """Put the module on the device, in the run's dtype."""
        self.accelerator.setup_device(self.root_device)
        self.precision_plugin.convert_module(self.lightning_module)
        self.lightning_module.to(self.root_device)

    def teardown(self) -> None:
        """Give the device's memory back."""
        self.lightning_module.cpu()
        for optimizer in self.optimizers:
            move_state_to_parameters(optimizer)

    def barrier(self, name: str | None = None) -> None:
        """Wait for the other processes, of which there are none."""

    def broadcast(self, obj: _Value, src: int = 0) -> _Value:
        return obj

    def reduce(self, tensor: _Value, group: Any = None, reduce_op: Any = "mean") -> _Value:
        return tensor

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return tensor

    def batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        moved = self.hooks.transfer_batch_to_device(batch, device, dataloader_idx)
        if moved is None and batch is not None:
            raise lost_batch("transfer_batch_to_device")
        changed = self.hooks.on_after_batch_transfer(moved, dataloader_idx)
        if changed is None and moved is not None:
            raise lost_batch("on_after_batch_transfer")
        return changed

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.hooks.precision_train_step_context():
            return self.hooks.training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.hooks.precision_val_step_context():
            return self.hooks.validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.hooks.precision_test_step_context():
            return self.hooks.test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.hooks.precision_predict_step_context():
            return self.hooks.predict_step(*args, **kwargs)

    def backward(self, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> None:
        hooks, module = self.hooks, self.lightning_module
        hooks.strategy_pre_backward(loss)
        loss = hooks.precision_pre_backward(loss, module)
        hooks.precision_backward(loss, module, optimizer, *args, **kwargs)
        hooks.precision_post_backward(loss, module)
        hooks.strategy_post_backward(loss)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        return self.hooks.precision_optimizer_step(optimizer, self.lightning_module, closure, *args, **kwargs)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.lightning_module.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path) -> None:
        write_checkpoint(checkpoint, path)

    def load_checkpoint(self, path: Path, weights_only: bool | None) -> dict[str, Any]:
        return read_checkpoint(path, weights_only=weights_only)

    def load_model_state_dict(self, checkpoint: dict[str, Any], strict: bool) -> None:
        self.lightning_module.load_state_dict(checkpoint["state_dict"], strict=strict)

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        optimizers = self.lightning_module.trainer.optimizers
        for optimizer, state in zip(optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(state)

    def _session(self, run: Run) -> AbstractContextManager[None]:
        """Surrounds an entry point, and all of its cleaning up."""
        return nullcontext()

    def _together(self, occasion: str) -> AbstractContextManager[None]:
        return nullcontext() if self._ranks is None or self._ranks.failed else self._ranks.together(occasion)

    def _from_first_rank(self, occasion: str, value: _Value) -> _Value:
        """For a decision that all ranks have to take alike. After a failure, each is on its own."""
        return value if self._ranks is None or self._ranks.failed else self._ranks.broadcast(occasion, value)

    def _on_any_rank(self, occasion: str, flag: bool) -> bool:
        return flag if self._ranks is None else any(self._ranks.meet(occasion, flag))

    def _before_evaluation(self) -> None:
        """All ranks are about to evaluate."""

    def _before_late_update(self) -> None:
        """The data has ended inside an accumulation window, whose gradients are about to be applied."""


class SingleDeviceStrategy(Strategy):
    """One process on one device: what `strategy="auto"` uses."""


def lost_batch(hook_name: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"`{hook_name}` returned `None`, which would drop the batch. End it with `return batch`."
    )

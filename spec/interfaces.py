"""Typed base classes for each owner. Generated from the registry by `tox -e docs`: do not edit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager
    from pathlib import Path

    import torch
    from torch import Tensor
    from torch.optim import Optimizer


class ModuleHooks:
    """The hooks of a module."""

    def configure_callbacks(self) -> Any:
        """Return a callback, or several, that this module needs. They replace the trainer's callbacks of the same
        type.
        """
        return None

    def prepare_data(self) -> None:
        """Download or write data. Assign no state here: it runs on one process only."""

    def setup(self, stage: str) -> None:
        """Build what the run needs, on every process. `stage` is `fit`, `validate`, `test` or `predict`."""

    def configure_sharded_model(self) -> None:
        """The former name of `configure_model`."""

    def configure_model(self) -> None:
        """Create layers late, before any weights are loaded. Every entry point calls it, so make it idempotent."""

    def configure_optimizers(self) -> Any:
        """Return an optimizer, a list of them, `(optimizers, schedulers)`, one or more dicts with `optimizer` and
        `lr_scheduler`, or `None`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define `configure_optimizers`.")

    def teardown(self, stage: str) -> None:
        """Release what `setup` acquired."""

    def train_dataloader(self) -> Any:
        """Return the training loader, or a collection of loaders to draw from at once."""
        raise NotImplementedError(f"{type(self).__name__} does not define `train_dataloader`.")

    def val_dataloader(self) -> Any:
        """Return the validation loader, or several to run one after another."""
        raise NotImplementedError(f"{type(self).__name__} does not define `val_dataloader`.")

    def test_dataloader(self) -> Any:
        """Return the test loader, or several to run one after another."""
        raise NotImplementedError(f"{type(self).__name__} does not define `test_dataloader`.")

    def predict_dataloader(self) -> Any:
        """Return the prediction loader, or several to run one after another."""
        raise NotImplementedError(f"{type(self).__name__} does not define `predict_dataloader`.")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Change a batch while it is still where the loader made it, and return it."""
        return batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Return the batch on `device`. The default moves everything with a `.to()`, inside any nesting of
        containers.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define `transfer_batch_to_device`.")

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Change a batch once it is on the device, and return it."""
        return batch

    def on_fit_start(self) -> None:
        """`fit` has its optimizers, and the module is on its device."""

    def on_fit_end(self) -> None:
        """`fit` is complete; only `teardown` follows."""

    def on_train_start(self) -> None:
        """Training is about to begin."""

    def on_train_end(self) -> None:
        """The last training epoch has ended."""

    def on_train_epoch_start(self) -> None:
        """A training epoch is about to begin."""

    def on_train_epoch_end(self) -> None:
        """A training epoch has ended, with any validation inside it. Its epoch metrics are available."""

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        """A training batch is about to be used. A module returns -1 to skip the rest of the epoch."""
        return None

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Return the batch's loss, a dict with a `loss` key, or `None` to skip the backward pass. Name the first
        parameter `dataloader_iter` to pull batches yourself.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define `training_step`.")

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """A training batch is done. `outputs` is the step's result as a dict, with the loss detached."""

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Optimizer, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        """Step the optimizer. The closure runs the training step and the backward pass, and has to be called."""
        raise NotImplementedError(f"{type(self).__name__} does not define `optimizer_step`.")

    def on_before_zero_grad(self, optimizer: Optimizer) -> None:
        """The gradients are about to be cleared."""

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Clear the gradients."""
        raise NotImplementedError(f"{type(self).__name__} does not define `optimizer_zero_grad`.")

    def on_before_backward(self, loss: Tensor) -> None:
        """The backward pass is about to run."""

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass, under automatic optimization or for `manual_backward`."""
        raise NotImplementedError(f"{type(self).__name__} does not define `backward`.")

    def on_after_backward(self) -> None:
        """The backward pass has run."""

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """The gradients are complete, and not clipped yet."""

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip the gradients under automatic optimization. The default calls `clip_gradients`."""
        raise NotImplementedError(f"{type(self).__name__} does not define `configure_gradient_clipping`.")

    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip by `norm` or by `value`. An argument left as `None` takes the trainer's setting."""
        raise NotImplementedError(f"{type(self).__name__} does not define `clip_gradients`.")

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        """Step a scheduler. `metric` is the monitored value for a plateau scheduler, else `None`."""
        raise NotImplementedError(f"{type(self).__name__} does not define `lr_scheduler_step`.")

    def on_validation_model_zero_grad(self) -> None:
        """Free the gradients ahead of validation in `fit`. Skipped while gradients are being accumulated."""
        raise NotImplementedError(f"{type(self).__name__} does not define `on_validation_model_zero_grad`.")

    def on_validation_model_eval(self) -> None:
        """Put the module in eval mode."""
        raise NotImplementedError(f"{type(self).__name__} does not define `on_validation_model_eval`.")

    def on_validation_start(self) -> None:
        """A validation run is about to begin."""

    def on_validation_epoch_start(self) -> None:
        """The pass over the validation loaders is about to begin."""

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A validation batch is about to be used."""

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate one validation batch. Name the first parameter `dataloader_iter` to pull batches yourself."""
        raise NotImplementedError(f"{type(self).__name__} does not define `validation_step`.")

    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A validation batch is done. `outputs` is the step's result."""

    def on_validation_epoch_end(self) -> None:
        """The pass over the validation loaders has ended."""

    def on_validation_end(self) -> None:
        """A validation run has ended."""

    def on_validation_model_train(self) -> None:
        """Leave eval mode. The default gives each submodule the mode that it had before."""
        raise NotImplementedError(f"{type(self).__name__} does not define `on_validation_model_train`.")

    def on_test_model_eval(self) -> None:
        """Put the module in eval mode."""
        raise NotImplementedError(f"{type(self).__name__} does not define `on_test_model_eval`.")

    def on_test_start(self) -> None:
        """A test run is about to begin."""

    def on_test_epoch_start(self) -> None:
        """The pass over the test loaders is about to begin."""

    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A test batch is about to be used."""

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate one test batch. Name the first parameter `dataloader_iter` to pull batches yourself."""
        raise NotImplementedError(f"{type(self).__name__} does not define `test_step`.")

    def on_test_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A test batch is done. `outputs` is the step's result."""

    def on_test_epoch_end(self) -> None:
        """The pass over the test loaders has ended."""

    def on_test_end(self) -> None:
        """A test run has ended."""

    def on_test_model_train(self) -> None:
        """Leave eval mode. The default gives each submodule the mode that it had before."""
        raise NotImplementedError(f"{type(self).__name__} does not define `on_test_model_train`.")

    def on_predict_model_eval(self) -> None:
        """Put the module in eval mode."""
        raise NotImplementedError(f"{type(self).__name__} does not define `on_predict_model_eval`.")

    def on_predict_start(self) -> None:
        """A prediction run is about to begin."""

    def on_predict_epoch_start(self) -> None:
        """The pass over the prediction loaders is about to begin."""

    def on_predict_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A prediction batch is about to be used."""

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Return the prediction for one batch. The default calls the module on it."""
        raise NotImplementedError(f"{type(self).__name__} does not define `predict_step`.")

    def on_predict_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A prediction batch is done. `outputs` is the step's result."""

    def on_predict_epoch_end(self) -> None:
        """The pass over the prediction loaders has ended."""

    def on_predict_end(self) -> None:
        """A prediction run has ended."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint is about to be written. Change it in place."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint was read, and this owner's state is about to be restored from it."""


class DataModuleHooks:
    """The hooks of a datamodule."""

    def prepare_data(self) -> None:
        """Download or write data. Assign no state here: it runs on one process only."""

    def setup(self, stage: str) -> None:
        """Build what the run needs, on every process. `stage` is `fit`, `validate`, `test` or `predict`."""

    def teardown(self, stage: str) -> None:
        """Release what `setup` acquired."""

    def on_exception(self, exception: BaseException) -> None:
        """An exception is ending the run. It is raised to the caller afterwards."""

    def train_dataloader(self) -> Any:
        """Return the training loader, or a collection of loaders to draw from at once."""
        raise NotImplementedError(f"{type(self).__name__} does not define `train_dataloader`.")

    def val_dataloader(self) -> Any:
        """Return the validation loader, or several to run one after another."""
        raise NotImplementedError(f"{type(self).__name__} does not define `val_dataloader`.")

    def test_dataloader(self) -> Any:
        """Return the test loader, or several to run one after another."""
        raise NotImplementedError(f"{type(self).__name__} does not define `test_dataloader`.")

    def predict_dataloader(self) -> Any:
        """Return the prediction loader, or several to run one after another."""
        raise NotImplementedError(f"{type(self).__name__} does not define `predict_dataloader`.")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Change a batch while it is still where the loader made it, and return it."""
        return batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Return the batch on `device`. The default moves everything with a `.to()`, inside any nesting of
        containers.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define `transfer_batch_to_device`.")

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Change a batch once it is on the device, and return it."""
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Return the state to keep in a checkpoint. Empty state is not saved."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""


class CallbackHooks:
    """The hooks of a callback."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Build what the run needs, on every process. `stage` is `fit`, `validate`, `test` or `predict`."""

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Release what `setup` acquired."""

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """An exception is ending the run. It is raised to the caller afterwards."""

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """`fit` has its optimizers, and the module is on its device."""

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        """`fit` is complete; only `teardown` follows."""

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        """A few validation batches are about to run ahead of training."""

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        """The sanity check is over. What it logged is discarded."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Training is about to begin."""

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """The last training epoch has ended."""

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """A training epoch is about to begin."""

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """A training epoch has ended, with any validation inside it. Its epoch metrics are available."""

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> int | None:
        """A training batch is about to be used. A module returns -1 to skip the rest of the epoch."""
        return None

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        """A training batch is done. `outputs` is the step's result as a dict, with the loss detached."""

    def on_before_zero_grad(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        """The gradients are about to be cleared."""

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        """The backward pass is about to run."""

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        """The backward pass has run."""

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        """The gradients are complete, and not clipped yet."""

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """A validation run is about to begin."""

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """The pass over the validation loaders is about to begin."""

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """A validation batch is about to be used."""

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """A validation batch is done. `outputs` is the step's result."""

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """The pass over the validation loaders has ended."""

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """A validation run has ended."""

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        """A test run is about to begin."""

    def on_test_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """The pass over the test loaders is about to begin."""

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """A test batch is about to be used."""

    def on_test_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """A test batch is done. `outputs` is the step's result."""

    def on_test_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """The pass over the test loaders has ended."""

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        """A test run has ended."""

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        """A prediction run is about to begin."""

    def on_predict_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """The pass over the prediction loaders is about to begin."""

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """A prediction batch is about to be used."""

    def on_predict_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """A prediction batch is done. `outputs` is the step's result."""

    def on_predict_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """The pass over the prediction loaders has ended."""

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        """A prediction run has ended."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state to keep in a checkpoint. Empty state is not saved."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """A checkpoint is about to be written. Change it in place."""

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """A checkpoint was read, and this owner's state is about to be restored from it."""


class StrategyHooks:
    """The hooks of a strategy."""

    def on_exception(self, exception: BaseException) -> None:
        """An exception is ending the run. It is raised to the caller afterwards."""

    def on_train_start(self) -> None:
        """Training is about to begin."""

    def on_train_end(self) -> None:
        """The last training epoch has ended."""

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        """A training batch is about to be used. A module returns -1 to skip the rest of the epoch."""
        return None

    def on_validation_start(self) -> None:
        """A validation run is about to begin."""

    def on_validation_end(self) -> None:
        """A validation run has ended."""

    def on_test_start(self) -> None:
        """A test run is about to begin."""

    def on_test_end(self) -> None:
        """A test run has ended."""

    def on_predict_start(self) -> None:
        """A prediction run is about to begin."""

    def on_predict_end(self) -> None:
        """A prediction run has ended."""

    def batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Move a batch through `transfer_batch_to_device` and `on_after_batch_transfer`."""
        raise NotImplementedError(f"{type(self).__name__} does not define `batch_to_device`.")

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `training_step`."""
        raise NotImplementedError(f"{type(self).__name__} does not define `training_step`.")

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `validation_step`."""
        raise NotImplementedError(f"{type(self).__name__} does not define `validation_step`.")

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `test_step`."""
        raise NotImplementedError(f"{type(self).__name__} does not define `test_step`.")

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `predict_step`."""
        raise NotImplementedError(f"{type(self).__name__} does not define `predict_step`.")

    def post_training_step(self) -> None:
        """The training step has returned."""

    def backward(self, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass through the precision's three hooks."""
        raise NotImplementedError(f"{type(self).__name__} does not define `backward`.")

    def pre_backward(self, loss: Tensor) -> None:
        """The backward pass is about to begin."""

    def post_backward(self, loss: Tensor) -> None:
        """The backward pass is complete."""

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        """Step an optimizer through the precision."""
        raise NotImplementedError(f"{type(self).__name__} does not define `optimizer_step`.")

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Return the module's weights for a checkpoint."""
        raise NotImplementedError(f"{type(self).__name__} does not define `lightning_module_state_dict`.")

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return an optimizer's state for a checkpoint."""
        raise NotImplementedError(f"{type(self).__name__} does not define `optimizer_state`.")

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path | str) -> None:
        """Write a checkpoint."""
        raise NotImplementedError(f"{type(self).__name__} does not define `save_checkpoint`.")

    def load_checkpoint(self, path: Path | str, weights_only: bool | None) -> dict[str, Any]:
        """Read a checkpoint."""
        raise NotImplementedError(f"{type(self).__name__} does not define `load_checkpoint`.")

    def load_model_state_dict(self, checkpoint: dict[str, Any], strict: bool) -> None:
        """Give the module the checkpoint's weights."""
        raise NotImplementedError(f"{type(self).__name__} does not define `load_model_state_dict`.")

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        """Give the optimizers the checkpoint's state."""
        raise NotImplementedError(f"{type(self).__name__} does not define `load_optimizer_state_dict`.")


class PrecisionHooks:
    """The hooks of a precision."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state to keep in a checkpoint. Empty state is not saved."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint is about to be written. Change it in place."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint was read, and this owner's state is about to be restored from it."""

    def convert_input(self, batch: Any) -> Any:
        """Return the batch with its floats in the training dtype."""
        raise NotImplementedError(f"{type(self).__name__} does not define `convert_input`.")

    def train_step_context(self) -> AbstractContextManager[Any]:
        """Return the context manager that `training_step` runs under."""
        raise NotImplementedError(f"{type(self).__name__} does not define `train_step_context`.")

    def val_step_context(self) -> AbstractContextManager[Any]:
        """Return the context manager that `validation_step` runs under."""
        raise NotImplementedError(f"{type(self).__name__} does not define `val_step_context`.")

    def test_step_context(self) -> AbstractContextManager[Any]:
        """Return the context manager that `test_step` runs under."""
        raise NotImplementedError(f"{type(self).__name__} does not define `test_step_context`.")

    def predict_step_context(self) -> AbstractContextManager[Any]:
        """Return the context manager that `predict_step` runs under."""
        raise NotImplementedError(f"{type(self).__name__} does not define `predict_step_context`.")

    def pre_backward(self, loss: Tensor, model: Any) -> Tensor:
        """Announce the backward pass, and return the loss to differentiate."""
        raise NotImplementedError(f"{type(self).__name__} does not define `pre_backward`.")

    def backward(self, loss: Tensor, model: Any, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> None:
        """Run the module's `backward`."""
        raise NotImplementedError(f"{type(self).__name__} does not define `backward`.")

    def post_backward(self, loss: Tensor, model: Any) -> None:
        """Announce that the backward pass has run."""
        raise NotImplementedError(f"{type(self).__name__} does not define `post_backward`.")

    def optimizer_step(
        self, optimizer: Optimizer, model: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run the closure, `on_before_optimizer_step` and clipping, and update the weights."""
        raise NotImplementedError(f"{type(self).__name__} does not define `optimizer_step`.")

    def clip_gradients(self, optimizer: Optimizer, clip_val: float, gradient_clip_algorithm: str) -> None:
        """Clip the optimizer's gradients; a `clip_val` of 0 means no clipping."""
        raise NotImplementedError(f"{type(self).__name__} does not define `clip_gradients`.")


class HookCalls:
    """What a dispatcher offers: one callable for each hook, whoever owns it."""

    configure_callbacks: Callable[..., Any]
    prepare_data: Callable[..., None]
    setup: Callable[..., None]
    configure_sharded_model: Callable[..., None]
    configure_model: Callable[..., None]
    configure_optimizers: Callable[..., Any]
    teardown: Callable[..., None]
    on_exception: Callable[..., None]
    train_dataloader: Callable[..., Any]
    val_dataloader: Callable[..., Any]
    test_dataloader: Callable[..., Any]
    predict_dataloader: Callable[..., Any]
    on_before_batch_transfer: Callable[..., Any]
    transfer_batch_to_device: Callable[..., Any]
    on_after_batch_transfer: Callable[..., Any]
    on_fit_start: Callable[..., None]
    on_fit_end: Callable[..., None]
    on_sanity_check_start: Callable[..., None]
    on_sanity_check_end: Callable[..., None]
    on_train_start: Callable[..., None]
    on_train_end: Callable[..., None]
    on_train_epoch_start: Callable[..., None]
    on_train_epoch_end: Callable[..., None]
    on_train_batch_start: Callable[..., int | None]
    training_step: Callable[..., Any]
    on_train_batch_end: Callable[..., None]
    optimizer_step: Callable[..., None]
    on_before_zero_grad: Callable[..., None]
    optimizer_zero_grad: Callable[..., None]
    on_before_backward: Callable[..., None]
    backward: Callable[..., None]
    on_after_backward: Callable[..., None]
    on_before_optimizer_step: Callable[..., None]
    configure_gradient_clipping: Callable[..., None]
    clip_gradients: Callable[..., None]
    lr_scheduler_step: Callable[..., None]
    on_validation_model_zero_grad: Callable[..., None]
    on_validation_model_eval: Callable[..., None]
    on_validation_start: Callable[..., None]
    on_validation_epoch_start: Callable[..., None]
    on_validation_batch_start: Callable[..., None]
    validation_step: Callable[..., Any]
    on_validation_batch_end: Callable[..., None]
    on_validation_epoch_end: Callable[..., None]
    on_validation_end: Callable[..., None]
    on_validation_model_train: Callable[..., None]
    on_test_model_eval: Callable[..., None]
    on_test_start: Callable[..., None]
    on_test_epoch_start: Callable[..., None]
    on_test_batch_start: Callable[..., None]
    test_step: Callable[..., Any]
    on_test_batch_end: Callable[..., None]
    on_test_epoch_end: Callable[..., None]
    on_test_end: Callable[..., None]
    on_test_model_train: Callable[..., None]
    on_predict_model_eval: Callable[..., None]
    on_predict_start: Callable[..., None]
    on_predict_epoch_start: Callable[..., None]
    on_predict_batch_start: Callable[..., None]
    predict_step: Callable[..., Any]
    on_predict_batch_end: Callable[..., None]
    on_predict_epoch_end: Callable[..., None]
    on_predict_end: Callable[..., None]
    state_dict: Callable[..., dict[str, Any]]
    load_state_dict: Callable[..., None]
    on_save_checkpoint: Callable[..., None]
    on_load_checkpoint: Callable[..., None]
    precision_convert_input: Callable[..., Any]
    strategy_batch_to_device: Callable[..., Any]
    strategy_training_step: Callable[..., Any]
    precision_train_step_context: Callable[..., AbstractContextManager[Any]]
    strategy_validation_step: Callable[..., Any]
    precision_val_step_context: Callable[..., AbstractContextManager[Any]]
    strategy_test_step: Callable[..., Any]
    precision_test_step_context: Callable[..., AbstractContextManager[Any]]
    strategy_predict_step: Callable[..., Any]
    precision_predict_step_context: Callable[..., AbstractContextManager[Any]]
    strategy_post_training_step: Callable[..., None]
    strategy_backward: Callable[..., None]
    strategy_pre_backward: Callable[..., None]
    strategy_post_backward: Callable[..., None]
    precision_pre_backward: Callable[..., Tensor]
    precision_backward: Callable[..., None]
    precision_post_backward: Callable[..., None]
    strategy_optimizer_step: Callable[..., Any]
    precision_optimizer_step: Callable[..., Any]
    precision_clip_gradients: Callable[..., None]
    strategy_lightning_module_state_dict: Callable[..., dict[str, Any]]
    strategy_optimizer_state: Callable[..., dict[str, Any]]
    strategy_save_checkpoint: Callable[..., None]
    strategy_load_checkpoint: Callable[..., dict[str, Any]]
    strategy_load_model_state_dict: Callable[..., None]
    strategy_load_optimizer_state_dict: Callable[..., None]

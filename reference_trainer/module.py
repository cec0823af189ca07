"""The base class of models: the default hooks, and what hooks use to reach the trainer."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from reference_trainer._base.batches import map_members, move_to_device
from reference_trainer._base.class_only import class_only
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.fabric import FabricAsTrainer, clip_through, log_without_trainer
from reference_trainer._base.foreign import is_lightnings, lightning_modules_in
from reference_trainer._base.paths import PathLike
from reference_trainer._base.shards import whole
from reference_trainer._checkpoint_io.rebuilding import rebuild_module
from reference_trainer._data.without_loaders import WithoutLoaders
from reference_trainer._dispatch import patches
from reference_trainer._dispatch.default_calls import default_calls
from reference_trainer._optim.tracked import unwrap
from reference_trainer._session import Session
from reference_trainer.hyperparameters import HasHyperparameters
from spec.interfaces import ModuleHooks

if TYPE_CHECKING:
    from reference_trainer.loggers import Logger
    from reference_trainer.trainer import Trainer


class Module(WithoutLoaders, ModuleHooks, HasHyperparameters, torch.nn.Module):
    """A `torch.nn.Module` with hooks. Override at least `training_step` and `configure_optimizers`."""

    # `torch.jit.script` reads the nearest class that has annotations, and fails on one that is text if the instance
    # has that attribute. So only this one is annotated at run time. Lightning's exporters set it, by this name.
    _jit_is_scripting: bool = False
    if TYPE_CHECKING:
        strict_loading: bool | None
        example_input_array: Any
        device_mesh: Any
        _trainer: Trainer | None
        _fabric_optimizers: Sequence[Any]

    automatic_optimization = True
    """Set this to `False` to run the backward pass and step the optimizers in `training_step` yourself."""
    strict_loading = True
    example_input_array = None
    """Arguments for `forward`, from which the model summary finds the layers' sizes."""
    prepare_data_per_node = True
    allow_zero_length_dataloader_with_multiple_devices = False
    """Only for programs that read it: a rank without training batches is always refused."""
    device_mesh = None
    """Under `ModelParallelStrategy`, torch's `DeviceMesh` with the dimensions "data_parallel" and "tensor_parallel"."""
    _fabric_optimizers = ()
    _trainer = None  # On the class, because some libraries delete it to let go of the trainer.

    CHECKPOINT_HYPER_PARAMS_KEY = "hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "hparams_type"
    __jit_unused_properties__ = (  # Or `torch.jit.script` would try to compile them.
        *("trainer", "current_epoch", "global_step", "global_rank", "local_rank", "logger", "loggers"),
        *("device", "dtype", "on_gpu", "hparams", "hparams_initial", "fabric", "_fabric"),
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._toggled: list[Tensor] = []
        self._placement = (torch.get_default_device(), torch.get_default_dtype())

    @class_only
    def load_from_checkpoint(
        cls,
        checkpoint_path: PathLike | IO[bytes],
        map_location: Any = None,
        hparams_file: PathLike | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """A new module with a checkpoint's hyperparameters and weights. `kwargs` add to the former, or replace them.

        Unless `weights_only` is `False`, a file that could run code while loading is refused.
        """
        return rebuild_module(cls, Module, checkpoint_path, map_location, hparams_file, strict, weights_only, kwargs)

    @property
    def trainer(self) -> Trainer:
        if self._trainer is not None:
            return self._trainer
        if Module._jit_is_scripting:
            return cast("Trainer", None)
        if self.fabric is None:
            raise RuntimeError(f"{type(self).__name__} is not attached to a `Trainer` yet.")
        return cast("Trainer", FabricAsTrainer(self.fabric))

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        for module in self.modules():
            if isinstance(module, Module):
                module._trainer = trainer  # noqa: SLF001
        for nested in lightning_modules_in(self):
            nested.trainer = trainer

    @property
    def fabric(self) -> Any:
        """Lightning's Fabric, if that has set the module up and no trainer has run it since."""
        return None if self._trainer else vars(self).get("_fabric")

    @fabric.setter
    def fabric(self, fabric: Any) -> None:
        for module in self.modules():
            if isinstance(module, Module):
                vars(module)["_fabric"] = fabric
        if fabric is not None:
            self.trainer = None

    _fabric = fabric  # Fabric assigns this.

    @property
    def current_epoch(self) -> int:
        return self._trainer.current_epoch if self._trainer else 0

    @property
    def global_step(self) -> int:
        return self._trainer.global_step if self._trainer else 0

    @property
    def global_rank(self) -> int:
        return self._trainer.global_rank if self._trainer else 0

    @property
    def local_rank(self) -> int:
        return self._trainer.local_rank if self._trainer else 0

    @property
    def logger(self) -> Logger | None:
        return getattr(self._trainer or self.fabric, "logger", None) if self.loggers else None

    @property
    def loggers(self) -> list[Logger]:
        return getattr(self._trainer or self.fabric, "loggers", [])

    @property
    def device(self) -> torch.device:
        return self._placement[0]

    @property
    def dtype(self) -> torch.dtype:
        return self._placement[1]

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def freeze(self) -> Self:
        """Stop training every parameter, and go into eval mode."""
        return self.requires_grad_(False).eval()

    def unfreeze(self) -> Self:
        return self.requires_grad_(True).train()

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on the first rank only, without breaking up the progress bar."""
        (self._trainer.print if self._trainer else print)(*args, **kwargs)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Every process's `data`: a tensor, a number, an array or any nesting of them, as tensors."""
        if isinstance(data, Tensor | np.ndarray | int | float):
            return self.trainer.strategy.all_gather(torch.as_tensor(data, device=self.device), group, sync_grads)
        return map_members(data, self.all_gather, group, sync_grads)

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Record a number, a one-element tensor or a torchmetrics object.

        The running hook's record says whether this is allowed, and what `on_step` and `on_epoch` default to.
        With `sync_dist`, the value is that of all ranks together, unless `rank_zero_only` says that one logs it alone.
        """
        if self._trainer is None:
            log_without_trainer(self.fabric, {name: value}, to_logger=logger is not False)
            return
        if self._trainer.barebones:
            warnings.warn("`self.log` is ignored under `Trainer(barebones=True)`.", stacklevel=2)
            return
        options = (prog_bar, logger is not False, on_step, on_epoch, reduce_fx, enable_graph)
        session = self._trainer._session  # noqa: SLF001 (`session_of`, without the call)
        metrics = session.metrics
        if metrics.sharing is not None:
            value = whole(value)  # The norm of a sharded gradient, say, is only this rank's term until it is gathered.
        series = metrics.log(session.hooks.running, name, value, options, add_dataloader_idx, batch_size)
        if metrics.sharing is not None:
            metrics.sharing.logged(series, sync_dist, sync_dist_group, rank_zero_only)

    def log_dict(self, dictionary: Mapping[str, Any], *args: Any, **options: Any) -> None:
        """`log` each item, all with the same options."""
        if self._trainer is None and self.fabric is not None:  # It makes one row of each call.
            log_without_trainer(self.fabric, dict(dictionary), to_logger=options.get("logger") is not False)
            return
        # A `MetricCollection` would otherwise copy the state that its members share, on each step.
        shares_state = hasattr(dictionary, "compute_groups")
        for name, value in dictionary.items(**{"copy_state": False} if shares_state else {}):
            self.log(name, value, *args, **options)

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimizer, or a list if there are several. Their steps count in `global_step` and run the hooks."""
        if self._trainer is None and self.fabric is not None:
            found = list(self._fabric_optimizers)
        else:
            trainer = self.trainer
            found = [session_of(trainer).optimizers[each] if use_pl_optimizer else each for each in trainer.optimizers]
        return found[0] if len(found) == 1 else found

    def lr_schedulers(self) -> Any:
        """The scheduler, a list if there are several, or `None`."""
        found = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        return found[0] if len(found) == 1 else found or None

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass, with its hooks, under manual optimization."""
        if self._trainer is None and self.fabric is not None:
            self.fabric.backward(loss, *args, **kwargs)
            return
        if self.automatic_optimization:
            raise MisconfigurationException(
                "`manual_backward` needs manual optimization. Set `self.automatic_optimization = False` in `__init__`."
            )
        self.trainer.hooks.strategy_backward(loss, None, *args, **kwargs)

    def toggle_optimizer(self, optimizer: Optimizer) -> None:
        """Freeze the parameters that only the other optimizers train, until `untoggle_optimizer`."""
        optimizers = self.trainer.optimizers if self.fabric is None else self._fabric_optimizers
        own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        for group in (group for other in optimizers for group in other.param_groups):
            for parameter in group["params"]:
                if parameter.requires_grad and parameter not in own:
                    parameter.requires_grad = False
                    self._toggled.append(parameter)

    def untoggle_optimizer(self, optimizer: Optimizer) -> None:
        while self._toggled:
            self._toggled.pop().requires_grad = True

    @contextmanager
    def toggled_optimizer(self, optimizer: Optimizer) -> Iterator[None]:
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return move_to_device(batch, device)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self(kwargs["batch"] if "batch" in kwargs else args[0])

    @default_calls("strategy.optimizer_step")
    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Optimizer, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        optimizer.step(closure=optimizer_closure)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        optimizer.zero_grad()

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self.fabric is not None:
            self.fabric.backward(loss, *args, **kwargs)
            return
        try:
            loss.backward(*args, **kwargs)
        except RuntimeError as error:
            explain_failed_backward(error, loss, has_gradient=bool(args) or "gradient" in kwargs)
            raise

    @default_calls("clip_gradients")
    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    @default_calls("precision.clip_gradients")
    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if self.fabric is not None:
            clip_through(self.fabric, self, optimizer, gradient_clip_val, gradient_clip_algorithm)
            return
        trainer = self.trainer
        value = _agree("gradient_clip_val", gradient_clip_val, trainer.gradient_clip_val)
        algorithm = _agree("gradient_clip_algorithm", gradient_clip_algorithm, trainer.gradient_clip_algorithm)
        trainer.hooks.precision_clip_gradients(unwrap(optimizer), value or 0.0, algorithm or "norm")

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if metric is None:
            scheduler.step()
        else:
            scheduler.step(metric)

    def on_validation_model_zero_grad(self) -> None:
        self.zero_grad()

    def on_validation_model_eval(self) -> None:
        self.eval()

    def on_test_model_eval(self) -> None:
        self.eval()

    def on_predict_model_eval(self) -> None:
        self.eval()

    def on_validation_model_train(self) -> None:
        session_of(self.trainer).eval_modes.restore()

    def on_test_model_train(self) -> None:
        session_of(self.trainer).eval_modes.restore()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Every move and cast goes through here, also a parent's, and also for a module without parameters.
        sample = fn(torch.empty(0, device=self.device, dtype=self.dtype))
        self._placement = (sample.device, sample.dtype)
        for nested in _with_lightnings_device(self) if recurse else ():
            sample = fn(torch.empty(0, device=nested.device, dtype=nested.dtype))
            vars(nested).update(_device=sample.device, _dtype=sample.dtype)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {**torch.nn.Module.__getstate__(self), "_trainer": None}
        for name in ("_fabric", "_fabric_optimizers"):
            state.pop(name, None)
        return patches.unpatch(state, "dispatch", "compile")


def _with_lightnings_device(module: Module) -> Iterator[Any]:
    """Lightning's modules, and others with its mixin, note only the moves of a parent that has it too."""
    for each in module.modules():
        if "_device" in vars(each) and any(
            kind.__name__ == "_DeviceDtypeModuleMixin" and is_lightnings(kind) for kind in type(each).__mro__
        ):
            yield each


@contextmanager
def being_traced() -> Iterator[None]:
    """`torch.jit.trace` reads every attribute, so in this block a module without a trainer must not raise for it."""
    Module._jit_is_scripting = True  # noqa: SLF001
    try:
        yield
    finally:
        Module._jit_is_scripting = False  # noqa: SLF001


def announce_device(module: Module, device: torch.device) -> None:
    """Have `module.device` name the device that it is about to be moved to, for the tensors that `setup` makes."""
    for each in module.modules():
        if isinstance(each, Module):
            each._placement = (device, each.dtype)  # noqa: SLF001


def attached_trainer(module: Module) -> Trainer | None:
    return module._trainer  # noqa: SLF001


def toggled_parameters(module: Module) -> list[Tensor]:
    """Return those that `toggle_optimizer` has frozen for the time being."""
    return getattr(module, "_toggled", [])


def session_of(trainer: Trainer) -> Session:
    """That of the trainer's current or latest call. This is how modules and built-in callbacks reach its parts."""
    return trainer._session  # noqa: SLF001


def explain_failed_backward(error: RuntimeError, loss: Tensor, *, has_gradient: bool) -> None:
    if not loss.requires_grad:
        raise MisconfigurationException(
            "The loss from `training_step` has no gradient. Compute it from the parameters, without "
            "`detach` or `no_grad`, or return `None` to skip the batch."
        ) from error
    if loss.numel() != 1 and not has_gradient:
        raise MisconfigurationException(
            f"The loss from `training_step` has the shape {tuple(loss.shape)}. Reduce it, as with `.mean()`."
        ) from error


def _agree(name: str, passed: Any, on_trainer: Any) -> Any:
    if passed is None:
        return on_trainer
    if on_trainer is not None and passed != on_trainer:
        raise MisconfigurationException(
            f"`clip_gradients({name}={passed!r})` contradicts `Trainer({name}={on_trainer!r})`. Set only one of them."
        )
    return passed

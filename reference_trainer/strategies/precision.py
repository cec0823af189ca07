"""The number format of a run, and the parts of a step that depend on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from reference_trainer._base.batches import cast_floats
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._dispatch.default_calls import default_calls
from reference_trainer._dispatch.dispatcher import Dispatcher
from reference_trainer._optim.clipping import clip_by_norm, clip_by_value
from reference_trainer.module import Module
from spec.interfaces import PrecisionHooks

_NO_CONTEXT = nullcontext()
_HALF_DTYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16}
# A module's `to(dtype)` would also make its complex tensors real. These methods leave them alone.
_CASTS = {torch.float64: "double", torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat16"}


class Precision(PrecisionHooks):
    """Leaves weights and batches as they are: `32-true`."""

    precision = "32-true"
    hooks: Dispatcher
    device: Any
    """Where the run is: a `torch.device`, or in `MixedPrecision` the name of its kind."""

    def connect(self, hooks: Dispatcher, device: torch.device) -> None:
        self.hooks = hooks
        self.device = device

    def convert_module(self, module: Module) -> Module:
        """Cast the module's weights in place, and return it."""
        return module

    def forward_context(self) -> AbstractContextManager[Any]:
        """What all four steps run under."""
        return _NO_CONTEXT

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        """What a module is built under, in `Trainer.init_module` and `configure_model`."""
        return _NO_CONTEXT

    def module_init_context(self) -> AbstractContextManager[Any]:
        """What `configure_model` runs under as well."""
        return self.tensor_init_context()

    def convert_input(self, batch: Any) -> Any:
        return batch

    def train_step_context(self) -> AbstractContextManager[Any]:
        return self.forward_context()

    def val_step_context(self) -> AbstractContextManager[Any]:
        return self.forward_context()

    def test_step_context(self) -> AbstractContextManager[Any]:
        return self.forward_context()

    def predict_step_context(self) -> AbstractContextManager[Any]:
        return self.forward_context()

    @default_calls("on_before_backward")
    def pre_backward(self, loss: Tensor, model: Any) -> Tensor:
        self.hooks.on_before_backward(loss)
        return loss

    @default_calls("backward")
    def backward(self, loss: Tensor, model: Any, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> None:
        self.hooks.backward(loss, *args, **kwargs)

    @default_calls("on_after_backward")
    def post_backward(self, loss: Tensor, model: Any) -> None:
        self.hooks.on_after_backward()

    @default_calls("on_before_optimizer_step", "configure_gradient_clipping")
    def optimizer_step(
        self, optimizer: Optimizer, model: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        # Inside the closure, because LBFGS evaluates it several times, and each result has to be clipped.
        def closure_then_clip() -> Any:
            loss = closure()
            self._before_update(optimizer, model)
            return loss

        return optimizer.step(closure=closure_then_clip, **kwargs)

    def teardown(self) -> None:
        """An entry point is over."""

    def _before_update(self, optimizer: Optimizer, model: Any) -> None:
        hooks = self.hooks
        hooks.on_before_optimizer_step(optimizer)
        if model.automatic_optimization:
            trainer = model.trainer
            hooks.configure_gradient_clipping(optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)

    def clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm"
    ) -> None:
        if clip_val <= 0:
            return
        if gradient_clip_algorithm == "norm":
            self.clip_grad_by_norm(optimizer, clip_val)
        elif gradient_clip_algorithm == "value":
            self.clip_grad_by_value(optimizer, clip_val)
        else:
            raise MisconfigurationException(
                f'`gradient_clip_algorithm` must be "norm" or "value", not {gradient_clip_algorithm!r}.'
            )

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        if parameters := self._with_gradients(optimizer):
            clip_by_norm(parameters, clip_val)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        if parameters := self._with_gradients(optimizer):
            clip_by_value(parameters, clip_val)

    def main_params(self, optimizer: Optimizer) -> Iterator[Tensor]:
        """Give the parameters whose gradients are clipped."""
        for group in optimizer.param_groups:
            yield from group["params"]

    def _with_gradients(self, optimizer: Optimizer) -> list[Tensor]:
        return [each for each in self.main_params(optimizer) if each.grad is not None]


class TruePrecision(Precision):
    """Weights, batches and tensors made in a step all have one dtype: `64-true`, `bf16-true` or `16-true`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.precision = f"{'bf' if dtype is torch.bfloat16 else ''}{dtype.itemsize * 8}-true"

    def convert_module(self, module: Module) -> Module:
        getattr(module, _CASTS[self.dtype])()
        return module

    def convert_input(self, batch: Any) -> Any:
        return cast_floats(batch, self.dtype)

    def forward_context(self) -> AbstractContextManager[Any]:
        return _DefaultDtype(self.dtype)

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return _DefaultDtype(self.dtype)


class DoublePrecision(TruePrecision):
    """What `precision="64-true"` uses."""

    def __init__(self) -> None:
        super().__init__(torch.float64)


class HalfPrecision(TruePrecision):
    """What `precision="16-true"` and `"bf16-true"` use."""

    def __init__(self, precision: str = "16-true") -> None:
        if precision not in _HALF_DTYPES:
            raise MisconfigurationException(f'`HalfPrecision` takes "16-true" or "bf16-true", not {precision!r}.')
        super().__init__(_HALF_DTYPES[precision])


class MixedPrecision(Precision):
    """Steps run under torch's autocast: `bf16-mixed`, or `16-mixed`, whose loss a `GradScaler` scales.

    Args:
        device: The kind of device that the scaler is for.
        scaler: One with settings of your own.
    """

    def __init__(
        self, precision: str = "bf16-mixed", device: str = "cuda", scaler: torch.amp.GradScaler | None = None
    ) -> None:
        if precision not in ("16-mixed", "bf16-mixed"):
            raise MisconfigurationException(f'`MixedPrecision` takes "16-mixed" or "bf16-mixed", not {precision!r}.')
        if precision == "bf16-mixed" and scaler is not None:
            raise MisconfigurationException("`bf16-mixed` has the range of float32, and takes no `scaler`.")
        self.precision = precision
        self.device = device
        self._root_device = torch.device(device)
        self.scaler = scaler or (torch.amp.GradScaler(device) if precision == "16-mixed" else None)
        self._dtype = torch.float16 if precision == "16-mixed" else torch.bfloat16
        self._unscaled: Optimizer | None = None
        self._has_scaled = False

    def connect(self, hooks: Dispatcher, device: torch.device) -> None:
        super().connect(hooks, device)
        self.device = device.type
        self._root_device = device

    def forward_context(self) -> AbstractContextManager[Any]:
        return self.autocast_context_manager()

    def autocast_context_manager(self) -> torch.autocast:
        # A manual step may update the weights and use them again, and must not get a cached cast of the old ones.
        return torch.autocast(self._root_device.type, self._dtype, cache_enabled=False)

    def pre_backward(self, loss: Tensor, model: Any) -> Tensor:
        return super().pre_backward(loss if self.scaler is None else self.scaler.scale(loss), model)

    def optimizer_step(
        self, optimizer: Optimizer, model: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self.scaler is None:
            return super().optimizer_step(optimizer, model, closure, *args, **kwargs)
        if isinstance(optimizer, torch.optim.LBFGS):
            raise MisconfigurationException('LBFGS cannot run with a scaled loss. Use "bf16-mixed" or "32-true".')
        result = closure()
        if not self._with_gradients(optimizer):  # The scaler refuses a step without any.
            self._before_update(optimizer, model)
            return result
        if not self._has_scaled:  # The gradients are a checkpoint's, and a scaler sets itself up only on first use.
            self.scaler.scale(torch.zeros((), device=self._root_device))
            self._has_scaled = True
        self.scaler.unscale_(optimizer)
        self._unscaled = optimizer
        try:
            self._before_update(optimizer, model)
        finally:
            self._unscaled = None
        result = self.scaler.step(optimizer, **kwargs)
        self.scaler.update()
        return result

    def clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm"
    ) -> None:
        if self.scaler is not None and clip_val > 0 and optimizer is not self._unscaled:
            # A manual step clips while more may still be added to the scaled gradients, so scale the limit instead.
            if not all(each.grad is None or each.grad.isfinite().all() for each in self._with_gradients(optimizer)):
                return  # The scaler has to see the overflow.
            clip_val *= self.scaler.get_scale()
        super().clip_gradients(optimizer, clip_val, gradient_clip_algorithm)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scaler is None else self.scaler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler is not None:
            self.scaler.load_state_dict(state_dict)


class _DefaultDtype(AbstractContextManager[None]):
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._outer = torch.get_default_dtype()

    def __enter__(self) -> None:
        torch.set_default_dtype(self._dtype)

    def __exit__(self, *exception: object) -> None:
        torch.set_default_dtype(self._outer)

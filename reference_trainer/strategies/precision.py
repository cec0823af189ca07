"""The number format of a run, and the parts of a step that depend on it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from reference_trainer.data.batches import cast_floats
from reference_trainer.errors import MisconfigurationException
from spec.interfaces import PrecisionHooks

if TYPE_CHECKING:
    from reference_trainer.dispatch import Dispatcher
    from reference_trainer.module import Module

_NO_CONTEXT = nullcontext()
CLIP_ALGORITHMS: dict[str, Callable[..., Any]] = {
    "norm": torch.nn.utils.clip_grad_norm_,
    "value": torch.nn.utils.clip_grad_value_,
}


class Precision(PrecisionHooks):
    """Leaves weights and batches as they are: `32-true`."""

    precision = "32-true"
    hooks: Dispatcher
    device: torch.device

    def connect(self, hooks: Dispatcher, device: torch.device) -> None:
        self.hooks = hooks
        self.device = device

    def convert_module(self, module: Module) -> None:
        """Cast the module's weights, in place."""

    def forward_context(self) -> AbstractContextManager[Any]:
        """What all four steps run under."""
        return _NO_CONTEXT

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

    def pre_backward(self, loss: Tensor, model: Any) -> Tensor:
        self.hooks.on_before_backward(loss)
        return loss

    def backward(self, loss: Tensor, model: Any, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> None:
        self.hooks.backward(loss, *args, **kwargs)

    def post_backward(self, loss: Tensor, model: Any) -> None:
        self.hooks.on_after_backward()

    def optimizer_step(
        self, optimizer: Optimizer, model: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        # Inside the closure, because LBFGS evaluates it several times, and each result has to be clipped.
        def closure_then_clip() -> Any:
            loss = closure()
            self.hooks.on_before_optimizer_step(optimizer)
            if model.automatic_optimization:
                trainer = model.trainer
                self.hooks.configure_gradient_clipping(
                    optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm
                )
            return loss

        return optimizer.step(closure=closure_then_clip, **kwargs)

    def clip_gradients(self, optimizer: Optimizer, clip_val: float, gradient_clip_algorithm: str) -> None:
        if clip_val <= 0:
            return
        if gradient_clip_algorithm not in CLIP_ALGORITHMS:
            raise MisconfigurationException(
                f'`gradient_clip_algorithm` must be "norm" or "value", not {gradient_clip_algorithm!r}.'
            )
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if any(parameter.grad is not None for parameter in parameters):
            CLIP_ALGORITHMS[gradient_clip_algorithm](parameters, clip_val)


class TruePrecision(Precision):
    """Weights, batches and tensors made in a step all have one dtype: `64-true` or `bf16-true`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.precision = f"{'bf' if dtype is torch.bfloat16 else ''}{dtype.itemsize * 8}-true"

    def convert_module(self, module: Module) -> None:
        module.to(self.dtype)

    def convert_input(self, batch: Any) -> Any:
        return cast_floats(batch, self.dtype)

    def forward_context(self) -> AbstractContextManager[Any]:
        return _DefaultDtype(self.dtype)


class MixedPrecision(Precision):
    """Steps run under torch's autocast: `bf16-mixed`."""

    precision = "bf16-mixed"

    def forward_context(self) -> AbstractContextManager[Any]:
        # A manual step may update the weights and use them again, and must not get a cached cast of the old ones.
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)


class _DefaultDtype(AbstractContextManager[None]):
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._outer = torch.get_default_dtype()

    def __enter__(self) -> None:
        torch.set_default_dtype(self._dtype)

    def __exit__(self, *exception: object) -> None:
        torch.set_default_dtype(self._outer)

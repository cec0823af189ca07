"""The outermost FSDP unit, around a module whose step is not its `forward`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from reference_trainer._base.batches import cast_floats
from reference_trainer._distributed.sharding.units import is_gathered


class InPlaceOfForward:
    """What a unit is to run in place of its module. Older releases of torch need an argument for it on a GPU."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


class Root(nn.Module):
    """What `trainer.model` is under `FSDPStrategy`. It holds the parameters that no inner unit has.

    Sharding this, and not the module itself, leaves the module its class.
    """

    def __init__(self, module: nn.Module, input_dtype: torch.dtype | None) -> None:
        """Floats that come in are cast to `input_dtype`, which is what the gathered parameters have."""
        super().__init__()
        self.module = module
        self._input_dtype = input_dtype

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call: Callable[..., Any] = self.module
        if args and isinstance(args[0], InPlaceOfForward):
            call = args[0].function
            args = args[1:]
        return call(*self.cast(args), **self.cast(kwargs))

    def cast(self, inputs: Any) -> Any:
        return inputs if self._input_dtype is None else cast_floats(inputs, self._input_dtype)

    def run(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call it with the parameters gathered. They stay so, for a backward pass."""
        return self(InPlaceOfForward(call), *args, **kwargs)

    def gather_on_demand(self, layers: list[nn.Module]) -> None:
        """Let these layers be called outside `run`: in a manual step, in a hook, or after training."""
        for layer in layers:  # This surrounds the layer's own hooks, which may use its parameters too.
            vars(layer)["_call_impl"] = partial(self._call_layer, layer._call_impl)  # noqa: SLF001

    def _call_layer(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_gathered(self):
            return call(*args, **kwargs)
        try:
            return self.run(call, *args, **kwargs)
        finally:
            self.reshard()  # type: ignore[operator]  # Or `zero_grad` and `requires_grad_` would reach only copies.

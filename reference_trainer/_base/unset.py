"""Marks the memory that a tensor from the meta device is given, and finds what nobody has written to since."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.shards import local_part

# In a float, these bytes make a NaN that arithmetic never gives. In an integer, 0xFF would be -1, a common first value.
_UNSET_FLOAT = 0xFF
_UNSET_OTHER = 0xA5


def mark_unset(tensor: Tensor) -> Tensor:
    """Fill the tensor's memory with the mark, and return the tensor."""
    memory: Any = local_part(tensor).untyped_storage()
    memory.fill_(_UNSET_FLOAT if tensor.is_floating_point() else _UNSET_OTHER)
    return tensor


class MarkingNewMemory(TorchFunctionMode):
    """Inside it, the memory that `Module.to_empty` gives to a tensor on the meta device is marked as unset."""

    has_marked = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.empty_like and args and args[0].is_meta and not result.is_meta:
            self.has_marked = True
            mark_unset(result)
        return result


def require_initialised(module: nn.Module) -> None:
    """Raise if a tensor that came from the meta device still has no value."""
    names = [name for name, parameter in module.named_parameters() if _is_unset(parameter, any_nan=True)]
    names += [name for name, buffer in module.named_buffers() if _is_unset(buffer, any_nan=False)]
    if names:
        others = f" and {len(names) - 1} more tensors were" if len(names) > 1 else " was"
        owner = type(module.get_submodule(names[0].rpartition(".")[0])).__name__
        raise MisconfigurationException(
            f"`{names[0]}`{others} made on the meta device, and never initialised, or given values that were lost "
            f"there. Fill it in a method `reset_parameters` of `{owner}` or of a layer around it, load a checkpoint "
            "that has it, or make that layer on a real device."
        )


def _is_unset(tensor: Tensor, *, any_nan: bool) -> bool:
    """Whether the tensor still has the mark. With `any_nan`, every NaN counts as that.

    Casting or scaling an unset weight makes an ordinary NaN of it. In a buffer, that may be meant.
    """
    if nn.parameter.is_lazy(tensor):
        return False
    part = local_part(tensor)
    if part.is_meta:
        return True
    if part.layout is not torch.strided or part.is_quantized or not part.numel():
        return False
    values = part.contiguous().view(-1)
    if not values.is_floating_point():
        return bool((values.view(torch.uint8) == _UNSET_OTHER).all())
    nans = values[values.isnan()]
    if any_nan or not nans.numel():
        return nans.numel() > 0
    return bool((nans.view(torch.uint8).view(len(nans), -1) == _UNSET_FLOAT).all(dim=1).any())

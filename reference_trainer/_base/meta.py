"""Gives memory and first values to a module that was made on the meta device, one layer at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.shards import is_sharded, local_part, take_own_part, whole

# New memory is filled with these bytes, by which a value that nobody has written is known. In a float, they make a NaN
# that arithmetic never gives. In an integer, 0xFF would be -1, which is a common first value.
_UNSET_FLOAT = 0xFF
_UNSET_OTHER = 0xA5
_RESETS = ("reset_parameters", "_reset_parameters")
_FILLS = (Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_, Tensor.exponential_, Tensor.random_, Tensor.copy_)


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Put the parameters of the layers that the block makes on the meta device.

    Buffers keep their values, since many are worked out once, in `__init__`, and nothing could do that again.
    """

    def moved(layer: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return None
        replacement = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        vars(replacement).update(vars(parameter))
        return replacement

    with nn.modules.module.register_module_parameter_registration_hook(moved):  # type: ignore[arg-type]
        yield


class MarkingNewMemory(TorchFunctionMode):
    """Inside it, the memory that `Module.to_empty` gives to a tensor on the meta device is marked as unset."""

    has_marked = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.empty_like and args and args[0].is_meta and not result.is_meta:
            self.has_marked = True
            _mark_unset(result)
        return result


def has_meta_tensors(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in chain(module.parameters(), module.buffers()))


def materialize(module: nn.Module, device_of: Callable[[Tensor], torch.device]) -> None:
    """Move the module's tensors to their devices, and have each layer that was on the meta device reset itself.

    Sharded layers draw all of their values and keep their own part, so ranks with one random state get the weights that
    a single process would.
    """
    _refuse_empty_metrics(module)
    owners = [(layer, name, parameter) for layer in module.modules() for name, parameter in _own_parameters(layer)]
    empty_names = {(layer, name) for layer, name, parameter in owners if parameter.is_meta}
    to_reset = [layer for layer in _inside_out(module, set()) if _needs_reset(layer)]

    def placed(tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return _mark_unset(torch.empty_like(tensor, device=device_of(tensor)))
        return tensor if is_sharded(tensor) else tensor.to(device_of(tensor))

    module._apply(placed)  # noqa: SLF001 (`to_empty` would wipe what has values)
    successors: dict[int, nn.Parameter] = {}
    for layer, name, earlier in owners:  # Each user of a tied weight has been given one of its own.
        setattr(layer, name, successors.setdefault(id(earlier), getattr(layer, name)))
    with torch.no_grad(), _FillingWhole():
        for layer in to_reset:
            _reset(layer, {name for name, _ in _own_parameters(layer) if (layer, name) in empty_names})


def require_initialised(module: nn.Module) -> None:
    """Raise if a tensor that came from the meta device still has no value."""
    unset = [name for name, parameter in module.named_parameters() if _is_unset(parameter, any_nan=True)]
    unset += [name for name, buffer in module.named_buffers() if _is_unset(buffer, any_nan=False)]
    if unset:
        others = f" and {len(unset) - 1} more tensors were" if len(unset) > 1 else " was"
        owner = type(module.get_submodule(unset[0].rpartition(".")[0])).__name__
        raise MisconfigurationException(
            f"`{unset[0]}`{others} made on the meta device, and never initialised. Fill it in a method "
            f"`reset_parameters` of `{owner}`, or load a checkpoint that has it."
        )


def _own_parameters(layer: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return list(layer.named_parameters(recurse=False, remove_duplicate=False))


def _inside_out(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield children before their parent, as constructors run: a parent's choice of values overrides theirs."""
    seen.add(module)
    for child in module.children():
        if child not in seen:
            yield from _inside_out(child, seen)
    yield module


def _needs_reset(layer: nn.Module) -> bool:
    """A layer that only holds others is left alone if one of them has real weights, which may be pretrained."""
    if any(tensor.is_meta for tensor in chain(layer.parameters(recurse=False), layer.buffers(recurse=False))):
        return True
    return {parameter.is_meta for parameter in layer.parameters()} == {True}


def _reset(layer: nn.Module, empty_names: set[str]) -> None:
    """Run the layer's own method on whole copies of its parameters, since many ways to fill one go wrong on a shard."""
    reset = next((getattr(layer, name) for name in _RESETS if callable(getattr(layer, name, None))), None)
    if reset is None:
        return
    parameters = _own_parameters(layer)
    try:
        for name, parameter in parameters:
            if is_sharded(parameter) or name not in empty_names:
                setattr(layer, name, nn.Parameter(whole(parameter).clone(), parameter.requires_grad))
        reset()
        for name, parameter in parameters:
            if name in empty_names and getattr(layer, name) is not parameter:
                take_own_part(parameter, getattr(layer, name))
    finally:
        for name, parameter in parameters:
            setattr(layer, name, parameter)


class _FillingWhole(TorchFunctionMode):
    """Fills a sharded tensor with its part of a whole one. On the CPU, torch would draw the same for every shard."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if not (func in _FILLS or getattr(func, "__module__", None) == "torch.nn.init"):
            return func(*args, **kwargs)
        target, *others = args or [kwargs.pop("tensor")]
        if not is_sharded(target):
            return func(target, *others, **kwargs)
        values = torch.empty(target.shape, dtype=target.dtype, device=target.device)
        func(values, *map(whole, others), **kwargs)
        take_own_part(target, values)
        return target


def _refuse_empty_metrics(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        states = getattr(layer, "metric_state", None)
        if isinstance(states, dict) and any(getattr(state, "is_meta", False) for state in states.values()):
            raise MisconfigurationException(
                f"The torchmetrics object `{name}` was made on the meta device, where its first values are lost. "
                'Make it outside `torch.device("meta")`, or use `trainer.init_module(empty_init=True)`.'
            )


def _mark_unset(tensor: Tensor) -> Tensor:
    memory: Any = local_part(tensor).untyped_storage()
    memory.fill_(_UNSET_FLOAT if tensor.is_floating_point() else _UNSET_OTHER)
    return tensor


def _is_unset(tensor: Tensor, *, any_nan: bool) -> bool:
    """Casting or scaling an unset weight makes an ordinary NaN of it. In a buffer, that may be meant."""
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

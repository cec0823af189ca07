"""Gives memory and first values to a module that was made on the meta device, one layer at a time."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.origins import (
    Origin,
    initializer_of,
    is_torchs,
    own_parameters,
    parameters_staying_real,
    reset_of,
    take_origins,
)
from reference_trainer._base.shards import is_sharded, local_part, take_own_part, whole
from reference_trainer._base.unset import mark_unset

_FILLS = (Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_, Tensor.exponential_, Tensor.random_, Tensor.copy_)
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_IN_PLACE = re.compile(r"\w*[^_]_|__setitem__|__i(add|sub|mul|truediv)__")

Names = set[tuple[nn.Module, str]]
"""Parameters, each as a layer and its name there."""


def has_meta_tensors(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in chain(module.parameters(), module.buffers()))


@parameters_staying_real()
def materialize(module: nn.Module, device_of: Callable[[Tensor], torch.device]) -> None:
    """Move the module's tensors to their devices, and give those that were on the meta device their first values.

    Sharded layers draw all of their values and keep their own part, so ranks with one random state get the weights that
    a single process would.
    """
    _refuse_empty_metrics(module)
    origins = take_origins(module)
    empty = {
        (layer, name) for layer in module.modules() for name, parameter in own_parameters(layer) if parameter.is_meta
    }
    to_reset = [layer for layer in _inside_out(module, set()) if _needs_reset(layer)]
    initializers = {inner: initializer_of(outer) for outer in module.modules() for inner in _initialised_by(outer)}
    borrowed = {(layer, name) for layer, origin in origins.items() for name in origin.borrowed}
    # A tied parameter is filled once, by the layer that it belongs to.
    to_fill = empty - borrowed - _later_users(layer for layer in initializers if layer not in origins)
    # A method that no constructor has called was written for this moment, so it has the last word.
    late = [layer for layer in to_reset if _has_reset_for_later(layer, origins.get(layer))]
    _give_memory(module, device_of)
    with torch.no_grad(), FillingWhole():
        for layer in to_reset:
            if layer not in late and (reset := reset_of(layer)):
                _fill(layer, reset, to_fill)
            if layer not in origins and (initializer := initializers.get(layer)):
                _fill(layer, partial(initializer, layer), to_fill)
        _follow_recipes(origins, empty)
        for layer in late:
            _fill(layer, reset_of(layer), empty)


class FillingWhole(TorchFunctionMode):
    """Has a whole tensor filled in place of a sharded one, which then takes its part.

    On the CPU, torch would draw the same numbers for every shard. Indexing one gives a copy, so a write to it is lost.
    """

    def __init__(self) -> None:
        super().__init__()
        self._indexed: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()
        """Sharded tensors, by the memory of a whole copy of which the program has a view."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        is_fill = func in _FILLS or getattr(func, "__module__", None) == "torch.nn.init"
        if is_fill and not args:
            args = [kwargs.pop("tensor")]
        if not ((is_fill or func in _INDEXING) and is_sharded(args[0]) and not args[0].is_meta):
            return self._passing_writes_on(func, args, kwargs)
        target, *others = args
        if is_fill:
            values = torch.empty(target.shape, dtype=target.dtype, device=target.device)
            func(values, *map(whole, others), **kwargs)
            take_own_part(target, values)
            return target
        values = whole(target.detach()).clone(memory_format=torch.contiguous_format)
        self._indexed[values.untyped_storage()] = target
        return self._passing_writes_on(func, [values, *map(whole, others)], kwargs)

    def _passing_writes_on(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the function. If it writes to the whole copy of a sharded tensor, that tensor takes its part again."""
        result = func(*args, **kwargs)
        if self._indexed and args and type(args[0]) is Tensor and _IN_PLACE.fullmatch(getattr(func, "__name__", "")):
            memory = args[0].untyped_storage()
            if (target := self._indexed.get(memory)) is not None:
                take_own_part(target, args[0].new_empty(0).set_(memory).view(target.shape))
        return result


def _give_memory(module: nn.Module, device_of: Callable[[Tensor], torch.device]) -> None:
    """Move the module's tensors to their devices. Those from the meta device get memory that is marked as unset."""

    def placed(tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return mark_unset(torch.empty_like(tensor, device=device_of(tensor)))
        return tensor if is_sharded(tensor) else tensor.to(device_of(tensor))

    owners = [(layer, name, parameter) for layer in module.modules() for name, parameter in own_parameters(layer)]
    module._apply(placed)  # noqa: SLF001 (`to_empty` would wipe what has values)
    successors: dict[int, nn.Parameter] = {}
    for layer, name, earlier in owners:  # Each user of a tied weight has been given one of its own.
        setattr(layer, name, successors.setdefault(id(earlier), getattr(layer, name)))


def _inside_out(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield children before their parent, as constructors run: a parent's choice of values overrides theirs."""
    seen.add(module)
    for child in module.children():
        if child not in seen:
            yield from _inside_out(child, seen)
    yield module


def _needs_reset(layer: nn.Module) -> bool:
    """Whether the layer has to be given first values.

    A layer that only holds others is left alone if one of them has real weights, which may be pretrained.
    """
    if any(tensor.is_meta for tensor in chain(layer.parameters(recurse=False), layer.buffers(recurse=False))):
        return True
    return {parameter.is_meta for parameter in layer.parameters()} == {True}


def _has_reset_for_later(layer: nn.Module, origin: Origin | None) -> bool:
    """Whether the layer holds others, and has a `reset_parameters` of the user's that no constructor has called."""
    reset = reset_of(layer)
    return bool(origin and reset and not origin.was_reset and not is_torchs(reset) and any(layer.children()))


def _initialised_by(layer: nn.Module) -> list[nn.Module]:
    """Return the layers that this one's `_init_weights` fills."""
    return list(layer.modules()) if initializer_of(layer) else []


def _later_users(layers: Iterable[nn.Module]) -> Names:
    """Return the tied parameters' places after the first, since language models keep their embedding's values."""
    places = [(parameter, (layer, name)) for layer in layers for name, parameter in own_parameters(layer)]
    first_places = dict(reversed(places))  # The last entry for a key is the one that stays.
    return {place for _, place in places} - set(first_places.values())


def _fill(layer: nn.Module, method: Any, empty: Names) -> None:
    """Run a method that fills the layer, and keep what it writes to the parameters in `empty`.

    It runs on whole copies of the others, and of sharded ones, since many ways to fill a parameter go wrong on a shard.
    """
    parameters = own_parameters(layer)
    try:
        for name, parameter in parameters:
            if is_sharded(parameter) or (layer, name) not in empty:
                setattr(layer, name, nn.Parameter(whole(parameter).clone(), parameter.requires_grad))
        method()
        for name, parameter in parameters:
            if (layer, name) in empty and getattr(layer, name) is not parameter:
                take_own_part(parameter, getattr(layer, name))
    finally:
        for name, parameter in parameters:
            setattr(layer, name, parameter)


def _follow_recipes(origins: dict[nn.Module, Origin], empty: Names) -> None:
    """Give the empty parameters that have a recipe their values, in the order in which the constructors did."""
    recipes = {
        layer.get_parameter(name): recipe
        for layer, origin in origins.items()
        for name, recipe in origin.recipes.items()
        if (layer, name) in empty
    }
    for parameter, recipe in sorted(recipes.items(), key=lambda pair: pair[1].first_number):
        if parameter.shape == recipe.shape:  # Or a hook has put another in its place.
            take_own_part(parameter, recipe.values(local_part(parameter).device))


def _refuse_empty_metrics(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        states = getattr(layer, "metric_state", None)
        if isinstance(states, dict) and any(getattr(state, "is_meta", False) for state in states.values()):
            raise MisconfigurationException(
                f"The torchmetrics object `{name}` was made on the meta device, where its first values are lost. "
                'Make it outside `torch.device("meta")`, or use `trainer.init_module(empty_init=True)`.'
            )

"""Puts new layers' parameters on the meta device, and notes on each layer how its constructors had filled them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized

from reference_trainer._base.recipes import RESETS, Recipe, Recorder

_ORIGIN = "_origin_of_parameters"
_STAYS_REAL = ContextVar("stays_real", default=False)


@dataclass
class Origin:
    """Where a layer's first values come from, other than from its `reset_parameters`."""

    recipes: dict[str, Recipe] = field(default_factory=dict)
    """By the parameter's name. One without steps stands for values that are lost."""
    borrowed: set[str] = field(default_factory=set)
    """The parameters that are tied to another layer's, and have that one's values."""
    was_reset: bool = True
    """Whether a constructor has called the layer's `reset_parameters`."""


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Put the parameters of the layers that the block makes on the meta device.

    Buffers keep their values, since many are worked out once, in `__init__`, and nothing could do that again.
    """
    recorder = Recorder()
    layers: set[nn.Module] = set()
    makers: dict[nn.Parameter, nn.Module] = {}

    def moved(layer: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if type(parameter) is not nn.Parameter or parameter.is_meta or _STAYS_REAL.get():
            return None
        replacement = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        vars(replacement).update(vars(parameter))
        makers[replacement] = layer
        layers.add(layer)
        return replacement

    def added(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
        """Note a layer that has been given a child.

        A copy of a layer registers no parameters. Under `torch.device("meta")`, constructors leave steps out.
        """
        if torch.get_default_device().type != "meta":
            layers.add(parent)

    with (
        nn.modules.module.register_module_parameter_registration_hook(moved),  # type: ignore[arg-type]
        nn.modules.module.register_module_module_registration_hook(added),
        recorder.recording(),
    ):
        yield
    for layer in {inner for outer in layers for inner in outer.modules()}:
        _note_origin(layer, recorder, makers)


@contextmanager
def parameters_staying_real() -> Iterator[None]:
    """Suspend `parameters_on_meta`, inside which a program may call `load_from_checkpoint`."""
    token = _STAYS_REAL.set(True)
    try:
        yield
    finally:
        _STAYS_REAL.reset(token)


def note_lost_values(module: nn.Module) -> None:
    """Find torch's layers that were made under `torch.device("meta")`, and then filled by something else.

    A layer around them that has a way to initialise them is taken to do that again.
    """
    reset = reset_of(module)
    if _ORIGIN in vars(module) or initializer_of(module) or (reset and not is_torchs(reset)):
        return
    if reset is None:
        for child in module.children():
            note_lost_values(child)
        return
    if not all(type(parameter) is nn.Parameter and parameter.is_meta for parameter in module.parameters()):
        return
    writes = {name: parameter._version for name, parameter in own_parameters(module)}  # noqa: SLF001
    if writes and not any(module.children()):
        # On the meta device, `reset` only shows how many of the writes were its own. If it has made them all, a
        # second run doubles their number.
        reset()
        lost = {
            name: Recipe.without_steps(parameter)
            for name, parameter in own_parameters(module)
            if 2 * writes[name] > parameter._version  # noqa: SLF001
        }
        vars(module)[_ORIGIN] = Origin(lost)


def take_origins(module: nn.Module) -> dict[nn.Module, Origin]:
    """Remove the layers' origins from them, and return those by layer."""
    return {layer: vars(layer).pop(_ORIGIN) for layer in module.modules() if _ORIGIN in vars(layer)}


def own_parameters(layer: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return list(layer.named_parameters(recurse=False, remove_duplicate=False))


def reset_of(layer: nn.Module) -> Callable[[], Any] | None:
    """Return the layer's `reset_parameters`, under either of its names, if it has one that works."""
    if is_parametrized(layer):  # It would fill a weight that is worked out anew for each use.
        return None
    return next((getattr(layer, name) for name in RESETS if callable(getattr(layer, name, None))), None)


def initializer_of(layer: nn.Module) -> Callable[[nn.Module], Any] | None:
    """Return the method with which a model fills each of its layers, as those of Transformers and many others do."""
    method = getattr(layer, "_init_weights", None)
    if not callable(method) or reset_of(layer):
        return None
    required = [
        argument for argument in inspect.signature(method).parameters.values() if argument.default is argument.empty
    ]
    return method if len(required) == 1 else None


def is_torchs(reset: Callable[[], Any]) -> bool:
    return str(getattr(reset, "__module__", None)).startswith("torch.nn.")


def _note_origin(layer: nn.Module, recorder: Recorder, makers: dict[nn.Parameter, nn.Module]) -> None:
    """Give the layer an `Origin`, if the recorder has followed how its parameters were made."""
    empty = {
        name: parameter
        for name, parameter in own_parameters(layer)
        if type(parameter) is nn.Parameter and parameter.is_meta
    }
    recipes = {name: recorder.recipe_of(parameter) for name, parameter in empty.items()}
    is_followed = any(parameter in makers or recipes[name].is_more_than_resets for name, parameter in empty.items())
    lacks_reset = is_parametrized(layer) or isinstance(layer, ParametrizationList)
    if (
        _ORIGIN in vars(layer)
        or (empty and not is_followed)
        or not any(parameter.is_meta for parameter in layer.parameters())
    ):
        return
    reset = reset_of(layer)
    origin = vars(layer)[_ORIGIN] = Origin(was_reset=layer in recorder.reset_layers)
    for name, recipe in recipes.items():
        # Such as the table of `Embedding.from_pretrained`, for which random numbers would be no substitute.
        was_given = not recipe.steps and reset is not None and is_torchs(reset)
        if recipe.is_more_than_resets or was_given or lacks_reset:
            origin.recipes[name] = recipe
        maker = makers.get(empty[name], layer)
        if maker is not layer and any(parameter is empty[name] for _, parameter in own_parameters(maker)):
            origin.borrowed.add(name)

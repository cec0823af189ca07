"""Gives `Trainer` the arguments that Lightning finds outside the call, and shows `LightningCLI` the ones it knows."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from reference_trainer.accelerators import Accelerator
from reference_trainer.strategies import Strategy
from reference_trainer.trainer import Trainer
from reference_trainer.trainer.arguments import UNSUPPORTED
from reference_trainer.trainer.components import read_callbacks

_PLAIN_INIT = Trainer.__init__
_LIGHTNINGS_DEFAULTS: dict[str, Any] = {"indexed_dataloader_iter": True}
_REGISTRIES = {
    "strategy": ("strategies", "StrategyRegistry", Strategy),
    "accelerator": ("accelerators", "AcceleratorRegistry", Accelerator),
}
"""By argument: where Lightning keeps the names that it can have, and what such a name has to stand for here."""
_callback_finders: list[Callable[[], list[Any]]] = []
_packages: list[str] = []


def take_outside_arguments(package: str) -> None:
    """They are the `PL_TRAINER_*` variables, registered names, and the callbacks that packages offer to `package`."""
    _packages.append(package)
    with_environment = vars(importlib.import_module(f"{package}.utilities.argparse"))["_defaults_from_env_vars"]
    load = vars(importlib.import_module(f"{package}.trainer.connectors.callback_connector"))["_load_external_callbacks"]
    _callback_finders.append(functools.partial(load, f"{package}.callbacks_factory"))

    @functools.wraps(_PLAIN_INIT)
    def init(trainer: Trainer, **arguments: Any) -> None:
        if found := [callback for find in _callback_finders for callback in find()]:
            arguments["callbacks"] = [*read_callbacks(arguments.get("callbacks"), "`Trainer(callbacks=...)`"), *found]
        for name in _REGISTRIES.keys() & arguments.keys():
            arguments[name] = _registered(name, arguments[name])
        _PLAIN_INIT(trainer, **_LIGHTNINGS_DEFAULTS | arguments)

    vars(init)["__signature__"] = _lightnings_signature()
    Trainer.__init__ = with_environment(init)  # type: ignore[method-assign]


def _registered(argument: str, given: Any) -> Any:
    """Build what the program or a library has registered under the name `given`. Anything else is left as it is."""
    path, name, base = _REGISTRIES[argument]
    for package in _packages if isinstance(given, str) else ():
        registry = getattr(importlib.import_module(f"{package}.{path}"), name)
        kind = dict(registry).get(given, {}).get(argument)
        if isinstance(kind, type) and issubclass(kind, base):
            return registry.get(given)
    return given


def _lightnings_signature() -> inspect.Signature:
    """`LightningCLI` makes an option of each argument, and writes each to its YAML file, where a registry cannot go."""
    signature = inspect.signature(_PLAIN_INIT)
    shown = {name: each for name, each in signature.parameters.items() if name not in ("registry", "unsupported")}
    shown |= {name: shown[name].replace(default=default) for name, default in _LIGHTNINGS_DEFAULTS.items()}
    for name, default in UNSUPPORTED.items():
        kind = str | None if default is None else type(default)
        shown[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
    return signature.replace(parameters=list(shown.values()))

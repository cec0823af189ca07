"""Gives `Trainer` the arguments that Lightning finds outside the call, and shows `LightningCLI` the ones it knows."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from reference_trainer.trainer import Trainer
from reference_trainer.trainer.arguments import UNSUPPORTED
from reference_trainer.trainer.components import read_callbacks

_PLAIN_INIT = Trainer.__init__
_callback_finders: list[Callable[[], list[Any]]] = []


def take_outside_arguments(package: str) -> None:
    """They are the `PL_TRAINER_*` variables, and the callbacks that installed packages offer to `package`."""
    with_environment = vars(importlib.import_module(f"{package}.utilities.argparse"))["_defaults_from_env_vars"]
    load = vars(importlib.import_module(f"{package}.trainer.connectors.callback_connector"))["_load_external_callbacks"]
    _callback_finders.append(functools.partial(load, f"{package}.callbacks_factory"))

    @functools.wraps(_PLAIN_INIT)
    def init(trainer: Trainer, **arguments: Any) -> None:
        if found := [callback for find in _callback_finders for callback in find()]:
            arguments["callbacks"] = [*read_callbacks(arguments.get("callbacks"), "`Trainer(callbacks=...)`"), *found]
        _PLAIN_INIT(trainer, **arguments)

    vars(init)["__signature__"] = _lightnings_signature()
    Trainer.__init__ = with_environment(init)  # type: ignore[method-assign]


def _lightnings_signature() -> inspect.Signature:
    """`LightningCLI` makes an option of each argument, and writes each to its YAML file, where a registry cannot go."""
    signature = inspect.signature(_PLAIN_INIT)
    shown = {name: each for name, each in signature.parameters.items() if name not in ("registry", "unsupported")}
    for name, default in UNSUPPORTED.items():
        kind = str | None if default is None else type(default)
        shown[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
    return signature.replace(parameters=list(shown.values()))

"""Builds an object that `LightningCLI` first built, whose hyperparameters are entries of a configuration."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from reference_trainer._base.errors import CheckpointError
from reference_trainer._checkpoint_io.unpickling import how_to_trust
from reference_trainer.hyperparameters import BUILDER_KEY, CLASS_KEY, HasHyperparameters

parsers: list[Callable[[type, dict[str, Any]], Any]] = []
"""What builds a class from such entries. `replace_lightning` adds Lightning's."""
_HARMLESS = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    *(torch.utils.data.Dataset, HasHyperparameters),
)


def configured_class(cls: type, saved: Mapping[str, Any]) -> Any:
    """The subclass of `cls` that the configuration chose, if the program has imported it, else `cls`."""
    chosen = _imported(saved.get(CLASS_KEY)) if BUILDER_KEY in saved else None
    return chosen if chosen and issubclass(chosen, cls) else cls


def build_configured(cls: type, entries: Mapping[str, Any], path: str, *, trusted: bool) -> Any:
    arguments = {name: value for name, value in entries.items() if name not in (BUILDER_KEY, CLASS_KEY)}
    named = list(_classes_named_in(arguments))
    if not parsers:
        if named:
            warnings.warn(
                f"{path} describes {named} as `LightningCLI` does, and `{cls.__name__}` gets those descriptions. "
                "To have them built, call `replace_lightning()` first.",
                stacklevel=5,
            )
        return cls(**arguments)
    if not trusted and (unknown := [name for name in named if not issubclass(_imported(name) or object, _HARMLESS)]):
        raise CheckpointError(
            f"{path} asks for a `{unknown[0]}` to be built, which could run code. If you trust the file, "
            f"{how_to_trust()}."
        )
    return parsers[0](cls, arguments)


def _classes_named_in(entry: Any) -> Iterator[Any]:
    if isinstance(entry, Mapping):
        yield from [entry["class_path"]] if "class_path" in entry else []
        entry = list(entry.values())
    for member in entry if isinstance(entry, list | tuple) else ():
        yield from _classes_named_in(member)


def _imported(class_path: Any) -> type | None:
    module, _, name = str(class_path).rpartition(".")
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) else None

"""Recognises objects that are built on the real Lightning, without importing it."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


def is_lightnings(kind: type) -> bool:
    """Whether one of Lightning's packages defines this very class."""
    return kind.__module__.partition(".")[0] in LIGHTNING_PACKAGES


def advice_for(given: Any) -> str:
    """Return a sentence to add to the refusal of `given` if Lightning's own classes are the cause, or else ""."""
    members = given if isinstance(given, list | tuple) else [given]
    if not any(is_lightnings(kind) for member in members for kind in type(member).__mro__):
        return ""
    return (
        " It is built on Lightning's own class. Change the import, or call `reference_trainer.replace_lightning()` "
        "before Lightning is imported, unless this is a part that the manual lists as unsupported."
    )


def lightning_modules_in(module: nn.Module) -> Iterator[Any]:
    """Yield the submodules that are real `LightningModule`s, as a library's pretrained model often is."""
    if not any(name in sys.modules for name in LIGHTNING_PACKAGES):  # Then there can be none.
        return
    for submodule in module.modules():
        if any(kind.__name__ == "LightningModule" and is_lightnings(kind) for kind in type(submodule).__mro__):
            yield submodule

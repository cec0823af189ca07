"""Reads, as plain data, what a user can look up after a call of a trainer with Lightning's API."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch

from conformance.kit import Kit
from conformance.probes.batches import identify
from conformance.probes.states import numbers

_OF_TRAINER = ("logged_metrics", "progress_bar_metrics", "max_epochs", "accumulate_grad_batches")


def read_attributes(trainer: Any, module: Any, kit: Kit) -> None:
    """Read the trainer, the module, the files, and each callback under the name of its class."""
    kit.read("trainer", {name: _plain(getattr(trainer, name), kit) for name in _OF_TRAINER})
    momenta = [layer.momentum for layer in module.modules() if isinstance(layer, torch.nn.BatchNorm1d)]
    kit.read("module", {"momenta": momenta, "batch_size": getattr(module, "batch_size", None)})
    for callback in trainer.callbacks:
        public = {name: value for name, value in vars(callback).items() if not name.startswith("_")}
        kit.read(type(callback).__name__, _plain(public, kit))
    files = {path.relative_to(kit.folder).as_posix(): path.stat().st_size for path in kit.folder.rglob("*.*")}
    kit.read("files", files)


def read_counts(kit: Kit) -> None:
    """Read the counts of steps, batches and epochs in the checkpoint."""
    checkpoint = torch.load(kit.checkpoint_path, weights_only=False)
    counts = {name: checkpoint[name] for name in ("global_step", "loops") if name in checkpoint}
    kit.read("counts in the checkpoint", dict(numbers(counts)))


def read_predictions(returned: Any, kit: Kit) -> None:
    """Read which batches the predictions are for, in the lists that they came in."""

    def nested(value: Any) -> Any:
        return list(map(nested, value)) if isinstance(value, list) else identify(value)

    kit.read("predictions", nested(returned))


def _plain(value: Any, kit: Kit) -> Any:
    """Return the value as plain data, with paths that start from the folder of checkpoints."""
    if isinstance(value, Mapping):
        return {_plain(key, kit): _plain(member, kit) for key, member in value.items()}
    if isinstance(value, list):
        return [_plain(member, kit) for member in value]
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str):
        return value.rpartition(f"{kit.folder.name}/kept/")[2]
    return value if isinstance(value, int | float | None) else type(value).__name__

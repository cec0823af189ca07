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
    """Each of the trainer's own callbacks gives a reading, which is named after its class."""
    kit.read("trainer", {name: _plain(getattr(trainer, name), kit) for name in _OF_TRAINER})
    momenta = [each.momentum for each in module.modules() if isinstance(each, torch.nn.BatchNorm1d)]
    kit.read("module", {"momenta": momenta, "batch_size": getattr(module, "batch_size", None)})
    for callback in trainer.callbacks:
        public = {name: value for name, value in vars(callback).items() if not name.startswith("_")}
        kit.read(type(callback).__name__, _plain(public, kit))
    files = {path.relative_to(kit.folder).as_posix(): path.stat().st_size for path in kit.folder.rglob("*.*")}
    kit.read("files", files)


def read_counts(kit: Kit) -> None:
    checkpoint = torch.load(kit.checkpoint_path, weights_only=False)
    counts = {name: checkpoint[name] for name in ("global_step", "loops") if name in checkpoint}
    kit.read("counts in the checkpoint", dict(numbers(counts)))


def read_predictions(returned: Any, kit: Kit) -> None:
    def nested(value: Any) -> Any:
        return list(map(nested, value)) if isinstance(value, list) else identify(value)

    kit.read("predictions", nested(returned))


def _plain(value: Any, kit: Kit) -> Any:
    if isinstance(value, Mapping):
        return {_plain(key, kit): _plain(each, kit) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each, kit) for each in value]
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str):
        return value.rpartition(f"{kit.folder.name}/kept/")[2]
    return value if isinstance(value, int | float | None) else type(value).__name__

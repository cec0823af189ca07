"""Finds the datasets, samplers and pipeline stages inside a loader."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

_DEPTH = 6
_WIDTH = 64
"""A longer list is the data itself, and no list of datasets."""


def parts_of(
    holder: Any, path: str = "", depth: int = _DEPTH, seen: set[int] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield a loader and its parts, each once, with the path of attributes that leads to it."""
    seen = set() if seen is None else seen
    if id(holder) in seen:
        return
    seen.add(id(holder))
    yield path, holder
    if not depth:
        return
    for name, value in list(getattr(holder, "__dict__", {}).items()):
        is_group = type(value) in (list, tuple, dict) and len(value) <= _WIDTH
        members: Iterable[tuple[Any, Any]] = [("", value)]
        if is_group:
            members = value.items() if type(value) is dict else enumerate(value)
        for key, member in members:
            kind = type(member)  # `isinstance` would ask a proxy for its class.
            is_stage = is_streaming(holder) and _is_plain_object(kind) and (is_group or issubclass(kind, Iterable))
            if is_stage or issubclass(kind, Dataset | Sampler | DataLoader):
                yield from parts_of(member, f"{path}.{name}{key}", depth - 1, seen)


def is_streaming(part: Any) -> bool:
    """Whether it may have a say in the order of the samples, which a dataset that is read by index has not."""
    return isinstance(part, IterableDataset) or not isinstance(part, Dataset)


def is_torchs(part: Any) -> bool:
    return type(part).__module__.startswith(("torch.", "torchdata.stateful", "builtins", "reference_trainer."))


def users_samplers(loader: DataLoader[Any]) -> list[Any]:
    """Return the loader's samplers that are not torch's own, from the outermost inwards."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    found = []
    while sampler is not None:
        if not is_torchs(sampler):
            found.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return found


def _is_plain_object(kind: type) -> bool:
    """Whether its instances have a `__dict__`, and are no tensors, modules or classes."""
    return kind.__dictoffset__ != 0 and not issubclass(kind, Tensor | nn.Module | type)

"""The types that users collate batches into. Each holds one identifying tensor."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor


class NamedBatch(NamedTuple):
    id: Tensor


@dataclass
class DataBatch:
    id: Tensor


@dataclass(frozen=True)
class FrozenBatch:
    id: Tensor


class MovableBatch:
    def __init__(self, tensor: Tensor) -> None:
        self.id = tensor

    def to(self, *args: Any, **kwargs: Any) -> "MovableBatch":
        return MovableBatch(self.id.to(*args, **kwargs))


CONTAINERS: dict[str, Callable[[Tensor], Any]] = {
    "named_tuple": NamedBatch,
    "dataclass": DataBatch,
    "frozen_dataclass": FrozenBatch,
    "default_dict": lambda tensor: defaultdict(Tensor, id=tensor),
    "own_class": MovableBatch,
}


def collate_into(container: str, collate: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
    """Collate the samples, and put the identifying tensor into that kind of container."""
    return CONTAINERS[container](collate(samples)["id"])

"""The gradients of an open accumulation window, for a run that spreads the module in another way than the saved one."""

from typing import Any

from torch import Tensor

SHARDED_GRADIENTS = "sharded_gradients"


def whole_gradients(saved: dict[str, Any], parameters: list[Tensor], rank: int, size: int) -> list[Tensor | None]:
    """Return this rank's own gradient of each whole parameter, or an empty list if the checkpoint has only parts."""
    found: list[Tensor | None] = saved.get("gradients", [])
    by_rank = saved.get(SHARDED_GRADIENTS, [])
    if len(by_rank) == size == saved.get("data_size"):
        pairs = zip(by_rank[rank]["pending"], by_rank[rank]["gradients"], strict=True)
        latest = [pending or exchanged for pending, exchanged in pairs]
        found = [packed["values"] if packed else None for packed in latest]
    if len(found) != len(parameters):
        return []
    fit = (
        gradient is None or gradient.shape == parameter.shape
        for gradient, parameter in zip(found, parameters, strict=True)
    )
    return found if all(fit) else []

"""Gives each rank its own part of a checkpoint's tensors, whichever layout has saved them."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from reference_trainer._base.shards import is_sharded, placed_like, whole
from reference_trainer._checkpoint_io.files import read_file
from reference_trainer._checkpoint_io.plain_types import Place, converted
from reference_trainer._checkpoint_io.sharded import StoredOfEachRank, StoredTensor
from reference_trainer._distributed.sharding.saving import WERE_SHARDED_KEY

_OF_THE_MODULE = ("state_dict", "optimizer_states")


def shared_out(
    checkpoint: dict[str, Any], weights: dict[str, Any], rank: int, size: int, *, trains: bool
) -> dict[str, Any]:
    """Return an opened checkpoint in memory, with every tensor that looks like one of the sharded `weights` sharded.

    So hooks get real tensors, and no rank reads more than its part. A wrong guess only costs a gather later. Unless
    the call `trains`, the optimizers' tensors are checked for damage, and then left without values.
    """
    by_shape = {weight.shape: weight for weight in weights.values() if is_sharded(weight)}
    were_sharded = set(checkpoint.pop(WERE_SHARDED_KEY, ()))

    def template_for(value: Tensor | StoredTensor, place: Place) -> Tensor | None:
        if not (isinstance(value, StoredTensor) or place[0] in _OF_THE_MODULE or place in were_sharded):
            return None
        named = weights.get(place[-1])
        if isinstance(named, Tensor) and named.shape == value.shape:
            return named if is_sharded(named) else None
        return by_shape.get(value.shape)

    def loaded(value: Any, place: Place) -> Any:
        if isinstance(value, StoredOfEachRank):
            return _own_entry(value, rank, size)
        if not (isinstance(value, StoredTensor) or type(value) is Tensor):
            return value
        tensor = in_memory(value, place)
        return tensor if trains or place[0] != "optimizer_states" else torch.empty(tensor.shape, device="meta")

    def in_memory(value: Tensor | StoredTensor, place: Place) -> Tensor:
        if (template := template_for(value, place)) is not None:
            return placed_like(template, value)
        # A tensor that stayed mapped would keep the file open for the rest of the run.
        return value.whole() if isinstance(value, StoredTensor) else value.clone()

    result: dict[str, Any] = converted(checkpoint, loaded, tensors=True)
    return result


def fit_weights(saved: dict[str, Any], weights: dict[str, Any]) -> None:
    """Lay the saved weights out as the module's are. One of another shape is left for torch to refuse."""
    for name, weight in weights.items():
        value = saved.get(name)
        if isinstance(value, Tensor) and isinstance(weight, Tensor) and value.shape == weight.shape:
            saved[name] = placed_like(weight, value) if is_sharded(weight) else whole(value)


def fit_optimizer_state(saved: dict[str, Any], optimizer: Optimizer) -> None:
    """Lay each parameter's saved state out as the parameter is."""
    numbers = [number for group in saved.get("param_groups", ()) for number in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for number, parameter in zip(numbers, parameters, strict=False):  # torch refuses groups that differ.
        state = saved["state"].get(number, {})
        for name, value in state.items():
            if isinstance(value, Tensor) and value.dim():
                state[name] = _state_for(parameter, value)


def _state_for(parameter: Any, value: Tensor) -> Tensor:
    if not is_sharded(parameter):
        return whole(value)  # type: ignore[no-any-return]
    if value.shape == parameter.shape:
        return placed_like(parameter, value)
    mesh = parameter.device_mesh  # Such as a factor of Adafactor's, which is small.
    with torch.no_grad():
        return DTensor.from_local(whole(value), mesh, [Replicate()] * mesh.ndim)


def _own_entry(stored: StoredOfEachRank, rank: int, size: int) -> list[Any]:
    """Return the list by rank, with only this rank's entry. For another number of ranks, none is of use."""
    entries: list[Any] = [None] * len(stored.files)
    if len(entries) == size:
        entries[rank] = read_file(stored.files[rank], weights_only=True, map_location="cpu")[stored.key]
    return entries

"""Gives each rank its own part of a checkpoint's tensors, whichever layout has saved them."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from reference_trainer._base.shards import is_sharded, placed_like, take_own_part, whole
from reference_trainer._checkpoint_io.files import read_file
from reference_trainer._checkpoint_io.mapped import MappedFile
from reference_trainer._checkpoint_io.plain_types import Place, converted
from reference_trainer._checkpoint_io.sharded import StoredOfEachRank, StoredTensor
from reference_trainer._distributed.sharding.saving import WERE_SHARDED_KEY

_OF_THE_MODULE = ("state_dict", "optimizer_states")


class Reading(NamedTuple):
    """Who reads a checkpoint, and what for."""

    rank: int
    size: int
    trains: bool
    """If not, the optimizers' tensors are checked for damage, and then left without values."""
    may_overwrite: bool
    """Whether the module's weights may be filled at once if all fit, which saves holding them twice."""
    mapped_file: Path | None
    """The local file, if `open_file` has opened one."""


def shared_out(checkpoint: dict[str, Any], weights: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """Return an opened checkpoint in memory, with every tensor that looks like one of the sharded `weights` sharded.

    So hooks get real tensors, and no rank reads more than its part. A wrong guess only costs a gather later.
    """
    by_shape = {weight.shape: weight for weight in weights.values() if is_sharded(weight)}
    were_sharded = set(checkpoint.pop(WERE_SHARDED_KEY, ()))
    in_place = reading.may_overwrite and _shapes(checkpoint["state_dict"]) == _shapes(weights)
    file = MappedFile(reading.mapped_file)

    def template_for(value: Tensor | StoredTensor, place: Place) -> Tensor | None:
        if not (isinstance(value, StoredTensor) or place[0] in _OF_THE_MODULE or place in were_sharded):
            return None
        named = weights.get(place[-1])
        if isinstance(named, Tensor) and named.shape == value.shape:
            return named if is_sharded(named) else None
        return by_shape.get(value.shape)

    def loaded(value: Any, place: Place) -> Any:
        if isinstance(value, StoredOfEachRank):
            return _own_entry(value, reading.rank, reading.size)
        if not (isinstance(value, StoredTensor) or type(value) is Tensor):
            return value
        tensor = in_memory(value, place)
        if isinstance(value, Tensor) and value.layout is torch.strided:
            file.release(value)
        is_wanted = reading.trains or place[0] != "optimizer_states"
        return tensor if is_wanted else torch.empty(tensor.shape, device="meta")

    def in_memory(value: Tensor | StoredTensor, place: Place) -> Tensor:
        if in_place and place[:-1] == ("state_dict",) and is_sharded(weights[place[-1]]):
            weight: Tensor = weights[place[-1]]
            take_own_part(weight, value)
            return weight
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


def _shapes(weights: dict[str, Any]) -> dict[str, Any]:
    return {name: getattr(weight, "shape", None) for name, weight in weights.items()}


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

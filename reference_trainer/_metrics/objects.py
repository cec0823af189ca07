"""Finds and looks after torchmetrics objects, without importing torchmetrics."""

from collections.abc import Iterator
from typing import Any, TypedDict

from torch import Tensor, nn

from reference_trainer._base.batches import move_to_device


class Snapshot(TypedDict):
    """What a torchmetrics object has added up. Checkpoints store these keys."""

    updates: int
    state: dict[str, Any]


def is_metric_object(value: Any) -> bool:
    return hasattr(value, "_forward_cache") and hasattr(value, "compute")


def metric_objects(module: nn.Module) -> dict[str, Any]:
    return {path: submodule for path, submodule in module.named_modules() if is_metric_object(submodule)}


def state_holders(metric: Any) -> set[int]:
    """Return the ids of the objects that add batches up for this one. `a + b`, for one, has no state of its own."""
    return {id(part) for part in metric.modules() if is_metric_object(part) and part.metric_state}


def latest_batch_value(metric: Any) -> Any:
    return metric._forward_cache  # noqa: SLF001 (torchmetrics has no public name for it)


def make_updatable(module: nn.Module) -> None:
    """Replace the objects' inference tensors with ordinary ones.

    A state that was reset in inference mode could not be added to by a `fit` that follows.
    """
    for metric in metric_objects(module).values():
        for name, state in list(vars(metric).items()):
            if isinstance(state, Tensor) and state.is_inference():
                setattr(metric, name, state.clone())


def snapshot_of(metric: Any) -> Snapshot:
    """Return what the object has added up. Tensors stay on their device, so this waits for nothing."""
    state = {name: _copied(value) for name, value in metric.metric_state.items()}
    if any(map(is_metric_object, _descendants(metric))):
        # A wrapper, such as `MinMaxMetric` or `Running`, keeps its own values as plain attributes.
        for name, value in vars(metric).items():
            is_count = type(value) is int and name.startswith("_num_")
            if is_count or (isinstance(value, Tensor) and not name.startswith("_")):
                state.setdefault(name, _copied(value))
    return {"updates": metric.update_count, "state": state}


def has_added_up(metric: Any) -> bool:
    """Whether it may hold anything. A wrapper does not count its updates, and may keep values through a reset."""
    return bool(metric.update_count) or any(map(is_metric_object, _descendants(metric)))


def restore_snapshot(metric: Any, snapshot: Snapshot) -> None:
    vars(metric).update(_update_count=snapshot["updates"], _computed=None)
    for name, value in snapshot["state"].items():
        setattr(metric, name, move_to_device(_copied(value), metric.device))


def compute_from(metric: Any, snapshot: Snapshot) -> Any:
    """Return the object's value for that state, and leave it with the state that it has."""
    own = {name: vars(metric)[name] for name in (*snapshot["state"], "_update_count")}
    restore_snapshot(metric, snapshot)
    try:
        return metric.compute()
    finally:
        vars(metric).update(own, _computed=None)


def _descendants(metric: Any) -> Iterator[nn.Module]:
    return (part for part in metric.modules() if part is not metric)


def _copied(value: Any) -> Any:
    """Return a copy of one state that later updates leave alone.

    A tensor is added to in place, and the members of a list are not.
    """
    if isinstance(value, Tensor):
        return value.detach().clone()
    return list(value) if isinstance(value, list) else value

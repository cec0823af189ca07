"""Finds and looks after torchmetrics objects, without importing torchmetrics."""

from typing import Any

from torch import Tensor, nn


def is_metric_object(value: Any) -> bool:
    return hasattr(value, "_forward_cache") and hasattr(value, "compute")


def metric_objects(module: nn.Module) -> dict[str, Any]:
    return {path: each for path, each in module.named_modules() if is_metric_object(each)}


def state_holders(metric: Any) -> set[int]:
    """Return the ids of the objects that add batches up for this one. `a + b`, for one, has no state of its own."""
    return {id(part) for part in metric.modules() if is_metric_object(part) and part.metric_state}


def latest_batch_value(metric: Any) -> Any:
    return metric._forward_cache  # noqa: SLF001 (torchmetrics has no public name for it)


def make_updatable(module: nn.Module) -> None:
    """A state that was reset in inference mode could not be added to by a `fit` that follows."""
    for metric in metric_objects(module).values():
        for name, state in list(vars(metric).items()):
            if isinstance(state, Tensor) and state.is_inference():
                setattr(metric, name, state.clone())

"""What a module does once Lightning's Fabric, and not a trainer, has set it up."""

import warnings
from numbers import Number
from typing import Any

from torch import Tensor


class FabricAsTrainer:
    """What `module.trainer` then is: Fabric has many of a trainer's names, such as `global_rank`."""

    def __init__(self, fabric: Any) -> None:
        self._fabric = fabric

    def __getattr__(self, name: str) -> Any:
        if not hasattr(vars(self).get("_fabric"), name):
            raise AttributeError(f"Fabric has set this module up, and has no `{name}` for `self.trainer.{name}`.")
        return getattr(self._fabric, name)


def log_without_trainer(fabric: Any, values: dict[str, Any], *, to_logger: bool) -> None:
    """Do `self.log` through Fabric, or warn that it is ignored if `fabric` is `None`."""
    if fabric is None:
        for name in values:
            warnings.warn(f"`self.log({name!r})` is ignored: the module is not attached to a `Trainer`.", stacklevel=3)
    elif to_logger:
        for name, value in values.items():
            if not isinstance(value, Number | Tensor):
                raise ValueError(f"`self.log({name!r})` got a {type(value).__name__}. Log a number or a tensor.")
        fabric.log_dict(metrics=values)


def clip_through(fabric: Any, module: Any, optimizer: Any, value: float | None, algorithm: str | None) -> None:
    """Do `self.clip_gradients` through Fabric, by value or by norm."""
    if algorithm == "value":
        fabric.clip_gradients(module, optimizer, clip_val=value, max_norm=None)
    else:
        fabric.clip_gradients(module, optimizer, clip_val=None, max_norm=value)

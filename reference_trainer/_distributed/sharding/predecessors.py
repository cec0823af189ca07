"""Sharding puts new parameters in a module. This looks after what the program has tied to the old ones."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from reference_trainer._base.errors import MisconfigurationException


class _Predecessor(NamedTuple):
    name: str
    parameter: weakref.ref[Tensor]
    attributes: dict[str, Any]


class Predecessors:
    """The parameters that a module had before it was sharded."""

    def __init__(self) -> None:
        self._by_place: dict[tuple[nn.Module, str], _Predecessor] = {}

    def note(self, module: nn.Module) -> None:
        """Remember the module's parameters. Call this before anything shards it."""
        for prefix, layer in module.named_modules():
            for name, parameter in layer.named_parameters(recurse=False):
                if type(parameter) is nn.Parameter:
                    noted = _Predecessor(f"{prefix}.{name}".lstrip("."), weakref.ref(parameter), dict(vars(parameter)))
                    self._by_place.setdefault((layer, name), noted)

    def pass_attributes_on(self) -> None:
        """Copy the old parameters' attributes to the new ones.

        Models mark parameters with these, for instance to keep them from weight decay.
        """
        for (layer, name), predecessor in self._by_place.items():
            successor = getattr(layer, name, None) if predecessor.attributes else None
            if isinstance(successor, Tensor):
                vars(successor).update(predecessor.attributes | vars(successor))

    def refuse_in(self, optimizers: Iterable[Optimizer], module: nn.Module) -> None:
        """Raise if an optimizer has one of the old parameters. It would train nothing, without a sign."""
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        outside = {parameter for group in groups for parameter in group["params"]} - set(module.parameters())
        if not outside:
            return
        for predecessor in self._by_place.values():
            if predecessor.parameter() in outside:
                raise MisconfigurationException(
                    f"An optimizer has `{predecessor.name}` as it was before the module was sharded, and the module "
                    "no longer uses that tensor. Take the parameters from the module in `configure_optimizers`."
                )

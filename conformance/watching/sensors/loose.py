"""Follows tensors that a program trains by hand, with neither a module nor an optimizer to hold them."""

from weakref import ref

import torch

from conformance.watching.sensors.graph import Graph
from conformance.watching.sensors.models import Slot
from conformance.watching.sensors.updaters import HeldParameter, Tracked, Updaters

_PASSES_TO_SHOW = 8
"""If no update has shown after so many backward passes, the graphs are left alone."""


class LooseTensors:
    """Stands in for a model that holds the graph's leaves.

    Only a graph leads to such tensors, so they are held, and looked at, for the length of each backward pass.
    """

    def __init__(self, updaters: Updaters) -> None:
        self._updaters = updaters
        self._tracked: Tracked | None = None
        self._in_reach: dict[int, torch.Tensor] = {}
        self._passes = 0

    def reach(self, graph: Graph) -> None:
        updaters = self._updaters
        self._passes += 1
        is_updated = self._tracked is not None and self._tracked.updates > 0
        if updaters.has_optimizer_stepped or (self._passes > _PASSES_TO_SHOW and not is_updated):
            return
        others = [tracked for tracked in updaters.awake.values() if tracked is not self._tracked]
        if any(not tracked.ids.isdisjoint(graph.leaf_ids) for tracked in others):
            return
        self._in_reach = {id(leaf): leaf for leaf in graph.leaves}
        if self._tracked is None:
            self._tracked = updaters.add_hand(self, "tensors", LooseTensors._list)
        updaters.wake(self._tracked)

    def release(self) -> None:
        if self._tracked is not None:
            self._updaters.put_to_sleep(self._tracked)
        self._in_reach = {}

    def _list(self) -> list[HeldParameter]:
        return [
            HeldParameter(tensor, Slot(ref(self), LooseTensors._find, key)) for key, tensor in self._in_reach.items()
        ]

    def _find(self, key: int) -> torch.Tensor | None:
        return self._in_reach.get(key)

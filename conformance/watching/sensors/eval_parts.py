"""Finds out whether the parts of a model that run in eval mode get gradients."""

from dataclasses import dataclass

from conformance.watching.bounds import forget_oldest
from conformance.watching.runtime.tensors import gradient_of
from conformance.watching.sensors.graph import Graph
from conformance.watching.sensors.models import Slot
from conformance.watching.sensors.updaters import Tracked


@dataclass(frozen=True)
class EvalPart:
    """The parameters of a part that take gradients."""

    label: str
    ids: frozenset[int]
    """With those of their stand-ins."""
    slots: tuple[Slot, ...]

    def has_gradient(self) -> bool:
        tensors = (slot.tensor() for slot in self.slots)
        return any(tensor is not None and gradient_of(tensor) is not None for tensor in tensors)


class EvalParts:
    def __init__(self) -> None:
        self.unfed: frozenset[str] = frozenset()
        """Those that got no gradients in this epoch, as a teacher under `no_grad` does not."""
        self.changes = 0
        self._waiting: dict[str, EvalPart] = {}

    @property
    def is_waiting(self) -> bool:
        """Whether a part has run in eval mode, and no backward pass has reached it yet."""
        return bool(self._waiting)

    def note_forward(self, parts: list[EvalPart]) -> None:
        self._waiting.update((part.label, part) for part in parts)
        forget_oldest(self._waiting)

    def note_backward(self, graph: Graph) -> None:
        for part in list(self._waiting.values()):
            # An engine may have taken the gradients away already.
            if part.has_gradient() or not part.ids.isdisjoint(graph.leaf_ids):
                del self._waiting[part.label]

    def note_update(self, tracked: Tracked) -> None:
        for part in list(self._waiting.values()):
            if not (part.ids.isdisjoint(tracked.ids) and part.ids.isdisjoint(tracked.model_ids)):
                del self._waiting[part.label]
                if not part.has_gradient():
                    self.unfed |= {part.label}
                    self.changes += 1

    def begin_epoch(self) -> None:
        if self.unfed:
            self.unfed = frozenset()
            self.changes += 1

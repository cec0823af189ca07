"""Observes whether the result of a model's call is trained on, for the few calls that look like evaluations."""

from dataclasses import dataclass

from conformance.watching.bounds import forget_oldest
from conformance.watching.events import ResultTrained
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.nodes import nodes_of
from conformance.watching.runtime.tensors import tensors_in


@dataclass
class _Result:
    """Stands for the results of one line. Their graphs refer to it, and it refers to none of them."""

    is_reached: bool = False

    def note_gradient(self, _: object) -> None:
        """Autograd calls this, on any of its threads."""
        self.is_reached = True


class TrainedResults:
    """Emits `ResultTrained` once for each line whose result a backward pass reaches before the next update."""

    def __init__(self, context: Context) -> None:
        self.expected: _Result | None = None
        """Set while a call is running whose result is to be followed."""
        self.open: dict[str, _Result] = {}
        """By their places, the results since the latest update."""
        self._context = context
        self._updates = 0
        self._trained: dict[str, None] = {}

    def expect(self, place: str) -> None:
        """Follow the result of the call that is about to begin at this place."""
        if place not in self._trained:
            self._updates = self._context.position.updates
            self.expected = self.open.setdefault(place, _Result())
            forget_oldest(self.open)

    def follow(self, result: object) -> None:
        """Have the backward pass say if it reaches what that call has returned."""
        expected = self.expected
        self.expected = None
        if expected is not None:
            for node in nodes_of(tensors_in(result)):
                node.register_prehook(expected.note_gradient)

    def settle(self) -> None:
        """Emit what has come of the open results, if there has been an update since."""
        if self._context.position.updates == self._updates:
            return
        for place, result in self.open.items():
            if result.is_reached:
                self._trained[place] = None
                self._context.emit(ResultTrained(place))
        forget_oldest(self._trained)
        self.open = {}

"""Follows gradients that a loss has left on parameters whose optimizer did not step for it."""

from conformance.watching.events import Backward, Update


class Leftovers:
    def __init__(self) -> None:
        self._of_several: set[int] = set()
        """The parameters of the latest backward pass, if it has reached several optimizers."""
        self._place = ""
        """Of that pass."""
        self._left: set[int] = set()
        self._left_at = ""
        self._mixed: set[int] = set()
        """Those of them that another loss has then added to, with no update since."""

    def note_backward(self, event: Backward) -> None:
        self._of_several = set(event.parameters) if len(event.optimizers) > 1 else set()
        self._place = event.when.place
        # One loss that is taken again and again is accumulated for the optimizer that steps less often.
        if len(event.optimizers) == 1 or self._place != self._left_at:
            self._mixed |= self._left.intersection(event.parameters)

    def forget(self, parameters: tuple[int, ...]) -> None:
        for held in (self._of_several, self._left, self._mixed):
            held.difference_update(parameters)

    def note_update(self, event: Update) -> bool:
        """Return whether the update has taken such a mixture."""
        is_mixed = not self._mixed.isdisjoint(event.parameters)
        if not self._of_several.isdisjoint(event.parameters):
            self._left |= self._of_several
            self._left_at = self._place
        self.forget(event.parameters)
        self._mixed.clear()
        return is_mixed

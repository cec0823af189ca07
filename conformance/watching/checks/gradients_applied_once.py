from collections.abc import Iterator

from conformance.watching.bounds import FIRST_ROUNDS, KEPT
from conformance.watching.check import Check, Finding, on
from conformance.watching.checks._leftovers import Leftovers
from conformance.watching.events import Aspect, Backward, Clear, Update

_REPEATEDLY = 3


class GradientsAppliedOnce(Check):
    id = "effects/gradients_applied_once"
    holds = "No gradient is applied twice."
    needs = "an optimizer step"
    fails_when = "An update takes gradients that an earlier one took, or an optimizer has a parameter twice"
    sound = "Zeroing them by hand. Gradients that another optimizer's loss has left behind, as in a GAN, are a note"
    harm = "Old gradients move the weights again, so the updates are too large and point the wrong way."
    fix = "Call `zero_grad()` after each `step()`, and step once for each gradient."
    relies_on = frozenset({Aspect.GRADIENT_AGE})

    def set_up(self) -> None:
        self._added_to: set[int] = set()
        self._in_passing: set[int] = set()
        """Those of them that have stayed so through another optimizer's update, as a GAN's other half does."""
        self._may_be_zeroed: set[int] = set()
        """Those of these that a later pass has fed. A zeroing through `.data` between the two leaves no trace."""
        self._unproven: Finding | None = None
        self._leftovers = Leftovers()
        self._updates = 0
        self._mixtures = 0

    @on(Backward)
    def _backward(self, event: Backward) -> None:
        if self._updates < FIRST_ROUNDS:
            self._leftovers.note_backward(event)
        self._may_be_zeroed |= self._in_passing.intersection(event.parameters)
        if len(self._added_to) < KEPT:
            self._added_to.update(event.added_to)

    @on(Clear)
    def _clear(self, event: Clear) -> None:
        self._leftovers.forget(event.parameters)
        self._forget(event.parameters)

    def _forget(self, parameters: tuple[int, ...]) -> None:
        for numbers in (self._added_to, self._in_passing, self._may_be_zeroed):
            numbers.difference_update(parameters)

    @on(Update)
    def _update(self, event: Update) -> None:
        if not event.parameters:
            return
        self.observed = True
        name = event.updater.name
        self._updates += 1
        if self._updates <= FIRST_ROUNDS and self._leftovers.note_update(event):
            self._mixtures += 1
            if self._mixtures == _REPEATEDLY and not self.obstacle:
                seen = f"{name} applied its own gradients together with those that another optimizer's loss had left"
                fix = "Call its `zero_grad()` after the other's backward pass, and before its own."
                self.report(seen, event.when, is_note=True, fix=fix)
        repeated = f"{name} applied gradients that an earlier step had applied"
        if event.listed_twice:
            seen = f"{name} has {event.listed_twice} parameters twice, and applied their gradients twice"
            self.report(seen, event.when.at(event.updater.made_at or event.when.place))
        elif event.repeated and event.is_repeat_proven:
            self.report(repeated, event.when)
        elif event.repeated:
            self._unproven = self._unproven or Finding(repeated, event.when)
            self.doubt()
        elif not self._added_to.isdisjoint(event.parameters):
            seen = f"{name} applied gradients that were added to the last step's, as nothing cleared those"
            self.report(seen, event.when, is_note=self._added_to.intersection(event.parameters) <= self._may_be_zeroed)
        self._forget(event.parameters)
        self._in_passing |= self._added_to

    def findings(self) -> Iterator[Finding]:
        # Version counters are proof enough, unless something has turned out to write gradients behind their back.
        if self._unproven is not None and not self.obstacle:
            yield self._unproven
        yield from super().findings()

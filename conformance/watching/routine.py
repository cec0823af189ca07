"""Decides which steps of a long run have their gradients examined.

A loop repeats its backward passes, clearings and updates in the same order. Once that order has been examined and
found sound, calls that keep to it are only timed. The first call that leaves it is examined, with those after it.
"""

from collections.abc import Callable, Hashable

from conformance.rules import KEPT

FIRST_UPDATES, _LATER_UPDATES = 32, 4
"""How many updates in a row are examined at the start of a run, and each time after that."""


class Routine:
    """`breaches` gives a count that rises whenever a rule has seen something amiss."""

    def __init__(self, breaches: Callable[[], int]) -> None:
        self.is_examining = True
        self.latest: Hashable = None
        """The latest call."""
        self._breaches, self._breaches_before = breaches, 0
        self._updates_left = FIRST_UPDATES
        self._sound: set[tuple[Hashable, Hashable]] = set()
        self._seen: set[tuple[Hashable, Hashable]] = set()
        """Pairs of a call and the next."""

    def skips(self, call: Hashable) -> bool:
        """Whether this call need not be examined. If it must be, follow with `examine` and `note`."""
        if self.is_examining or (self.latest, call) not in self._sound:
            return False
        self.latest = call
        return True

    def examine(self) -> None:
        self.is_examining, self._updates_left = True, max(self._updates_left, _LATER_UPDATES)

    def note(self, call: Hashable) -> None:
        if len(self._seen) + len(self._sound) > KEPT:
            self._seen, self._sound = set(), set()
        self._seen.add((self.latest, call))
        self.latest = call

    def updated(self, *, is_settled: bool) -> None:
        """After an update that was examined. `is_settled` says that no gradient is left whose fate is open."""
        self._updates_left -= 1
        if self._updates_left > 0 or not is_settled:
            return
        if (breaches := self._breaches()) == self._breaches_before:
            self._sound |= self._seen
            self.is_examining = False
        else:
            self.examine()
        self._breaches_before, self._seen = breaches, set()

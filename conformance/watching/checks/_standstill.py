"""Finds weights that have stopped changing for good, although their optimizer steps on."""

from dataclasses import dataclass

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Finding
from conformance.watching.measures.course import Pulse
from conformance.watching.measures.parameters import Census, Rate
from conformance.watching.words import counted

_FEWEST_UPDATES = 32
_FEWEST_LOOKS = 3
_FADED = 0.01
"""Of its highest. A rate or a gradient below that explains the standstill."""


@dataclass
class _Still:
    """The looks since an updater's weights last changed."""

    first: Census
    latest: Census
    gradients: int
    """How many the looks had found by the first, which may be from before the standstill."""
    looks: int = 1


class Standstill:
    def __init__(self) -> None:
        self._still: dict[int, _Still] = {}
        """By the updater's number, like the next."""
        self._rates: dict[int, tuple[float, float]] = {}
        """The highest and the latest."""
        self._highest_norm = 0.0
        self._latest_norm = 0.0
        self._latest: _Still | None = None
        """Unless another updater's weights have changed since it began."""

    def note_rate(self, event: Rate) -> None:
        highest, _ = self._rates.get(event.updater.number, (0.0, 0.0))
        self._rates[event.updater.number] = max(highest, event.rate), event.rate
        forget_oldest(self._rates)

    def note_pulse(self, event: Pulse) -> None:
        self._latest_norm = event.gradient_norm or 0.0
        self._highest_norm = max(self._highest_norm, self._latest_norm)

    def note_census(self, event: Census) -> None:
        still = self._still.get(event.updater.number)
        if still is not None and still.first.norms == event.norms:
            still.latest = event
            still.looks += 1
            return
        self._latest = self._still[event.updater.number] = _Still(event, event, _gradients_of(event))
        forget_oldest(self._still)

    def finding(self) -> Finding | None:
        """Judge the updater whose weights were the last to change."""
        still = self._latest
        if still is None or still.looks < _FEWEST_LOOKS or not still.latest.is_torchs:
            return None
        census = still.latest
        updates = census.updates - still.first.updates
        has_learned = any(account.has_moved for account in census.accounts)
        highest, latest = self._rates.get(census.updater.number, (0.0, 0.0))
        if not has_learned or updates < max(_FEWEST_UPDATES, census.updates / 4) or latest <= _FADED * highest:
            return None
        seen = f"no weight has changed in the last {counted(updates, 'update')} of {census.updater.name}"
        when = still.first.when.at(census.when.place)
        if _gradients_of(census) == still.gradients:
            fix = "After replacing the model or its parameters, make a new optimizer. Or load the weights in place."
            return Finding(f"{seen}, whose parameters get no gradients any more", when, is_note=True, fix=fix)
        if self._latest_norm > _FADED * self._highest_norm:
            fix = "Look for anything that puts old weights back."
            return Finding(f"{seen}, although it has gradients and a rate", when, is_note=True, fix=fix)
        return None


def _gradients_of(census: Census) -> int:
    return sum(account.gradients + account.zero_gradients for account in census.accounts)

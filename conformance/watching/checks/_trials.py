"""Recognises a search for a learning rate, in which some trials are bound to diverge."""

from conformance.watching.bounds import forget_oldest
from conformance.watching.measures.parameters import Census, Rate

_LONGER = 1.5
"""A run that is so much longer than a trial is the final one."""


class Trials:
    def __init__(self) -> None:
        self._rates: dict[int, float] = {}
        """The highest of each optimizer, by its number."""
        self._latest: dict[int, Census] = {}

    def note_rate(self, event: Rate) -> None:
        number = event.updater.number
        self._rates[number] = max(event.rate, self._rates.get(number, 0.0))
        forget_oldest(self._rates)

    def note_census(self, event: Census) -> None:
        self._latest[event.updater.number] = event
        forget_oldest(self._latest)

    def has_sound_twin(self, number: int) -> bool:
        """Return whether the line that made this optimizer has trained a like model soundly, at a lower rate."""
        own = self._latest.get(number)
        rate = self._rates.get(number, 0.0)
        lower = [other for key, other in list(self._latest.items()) if self._rates.get(key, rate) < rate]
        is_repeated = list(self._rates.values()).count(rate) > 1  # As for the final run, or another fold.
        return own is not None and not is_repeated and any(_is_sound_twin(other, own) for other in lower)


def _is_sound_twin(other: Census, own: Census) -> bool:
    if other.updater.made_at != own.updater.made_at or own.updates > _LONGER * other.updates:
        return False
    is_alike = [account.name for account in other.accounts] == [account.name for account in own.accounts]
    return is_alike and all(account.broken_at is None for account in other.accounts)

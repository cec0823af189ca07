"""Chooses where a job is killed: which moments are kept while it runs, and from which of them it is restarted."""

from collections.abc import Hashable
from time import sleep

from conformance.rehearsing.files import series_of
from conformance.rehearsing.history import Kill, Run, Save
from conformance.rehearsing.isolation.disk import Disk
from conformance.rehearsing.judging.epochs import Epochs

MOST_RESTARTS = 4
_AFTER_THE_SAVE = 2
"""Updates. They have to be done again, and a file that is written at every step is by then ahead of the checkpoint."""
_ALWAYS_KEPT = 12
_MOST_KEPT = 24
_MOST_BYTES = 4 * 2**30
_LEAST_KEPT = 2
_ENOUGH_FEEDS = 4
_QUIET_SECONDS = 0.5


class Killer:
    """Keeps the job's files as a kill would leave them, shortly after some of its saves."""

    def __init__(self, disk: Disk, most: int = _MOST_KEPT) -> None:
        self._disk = disk
        self._most = most
        self._passed = -1
        """The number of feeds before the latest save that has been dealt with."""
        self._kinds: set[Hashable] = set()
        self._bytes = 0

    def consider(self, run: Run, *, is_last_chance: bool = False) -> None:
        """Add a kill to the run, if enough updates have followed a save that is worth one."""
        saves = run.full_saves
        if not saves or saves[-1].feeds == self._passed or len(run.kills) >= self._most:
            return
        save = saves[-1]
        gap = save.updates - (saves[-2].updates if len(saves) > 1 else 0)
        if run.updates < save.updates + min(_AFTER_THE_SAVE, gap - 1) and not is_last_chance:
            return
        self._passed = save.feeds
        kind = _kind(run, save)
        is_wanted = len(run.kills) < _ALWAYS_KEPT or kind not in self._kinds
        if not is_wanted or (self._bytes > _MOST_BYTES and len(run.kills) >= _LEAST_KEPT):
            return
        self._kinds.add(kind)
        size = self._disk.size()
        while save.is_in_background:  # Let the other thread finish, so that the outcome does not depend on the clock.
            sleep(_QUIET_SECONDS)
            if size == (size := self._disk.size()):
                break
        self._bytes += size
        run.kills.append(Kill(self._disk.snapshot(), run.updates, saves))


def choose(run: Run, kills: list[Kill]) -> list[Kill]:
    """Return a few kills that are as unlike each other as can be, in their order."""
    epochs = Epochs(run.first)
    kills = [kill for kill in kills if kill.saves[-1].feeds < run.first.fed]
    kills = [kill for kill in kills if kill.saves[-1].feeds + _ENOUGH_FEEDS <= run.first.fed] or kills
    at_ends = [kill for kill in kills if epochs.is_boundary(kill.saves[-1].feeds)]
    inside = [kill for kill in kills if kill not in at_ends]
    wishes = [
        at_ends[len(at_ends) * 2 // 3 :],
        [kill for kill in inside if epochs.number_at(kill.saves[-1].feeds) > 0] or inside,
        [kill for kill in kills if _has_longer_name(kill)],
        [kill for kill in at_ends if epochs.changes_data_at(kill.saves[-1].feeds)],
        kills,
    ]
    chosen: list[Kill] = []
    for fitting in wishes:
        if fitting and fitting[0] not in chosen and len(chosen) < MOST_RESTARTS:
            chosen.append(fitting[0])
    if len(chosen) == 1 and len(kills) > 1:
        chosen.append(kills[-1] if chosen[0] is not kills[-1] else kills[0])
    return sorted(chosen, key=lambda kill: kill.updates)


def _kind(run: Run, save: Save) -> Hashable:
    """Return what makes saves alike, so that a long run keeps kills only after those of a new kind."""
    epochs = Epochs(run.first)
    return epochs.is_boundary(save.feeds), min(epochs.number_at(save.feeds), 3), _name_length(save)


def _name_length(save: Save) -> int:
    return max(map(len, save.checkpoints), default=0)


def _has_longer_name(kill: Kill) -> bool:
    """Return whether the latest checkpoint would not be the last in the order of names, as `10` is before `9`."""
    latest = max(kill.saves[-1].checkpoints, key=len, default="")
    earlier = (path for save in kill.saves[:-1] for path in save.checkpoints)
    return any(series_of(path) == series_of(latest) and path > latest for path in earlier)

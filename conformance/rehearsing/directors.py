"""The course of each kind of run in a rehearsal."""

from collections.abc import Callable
from pathlib import Path
from zlib import crc32

from conformance.rehearsing.history import Run, Save
from conformance.rehearsing.isolation.disk import Disk
from conformance.rehearsing.kills import Killer
from conformance.rehearsing.messages import Order
from conformance.rehearsing.session import Director

_ENOUGH_UPDATES = 150
_ENOUGH_KILLS = 2
_UPDATES_AFTER_A_KILL = 10
_FEEDS_WITHOUT_UPDATE = 1024
_SMALL_BYTES = 2**22
_CLOSELY_FOLLOWED = 64
"""A small job's state is described and kept at each of so many first updates."""
_MOST_KEPT_BYTES = 2**30
_LEAST_KEPT = 4
_BATCHES_AFTER_A_SAVE = 4
_GRACE_SECONDS = 30.0
_GRACE_UPDATES = 200


class Keepsakes:
    """Names the files in which the uninterrupted run keeps its state, for a restart to be put right from."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir()

    def clear(self) -> None:
        for path in self._folder.iterdir():
            path.unlink()

    def state(self, rank: int, feed: int) -> Path:
        return self._folder / f"state-{rank}-{feed}"

    def batch(self, rank: int, feed: int) -> Path:
        return self._folder / f"batch-{rank}-{feed}"

    def random(self, rank: int, feed: int, moment: str = "") -> Path:
        return self._folder / f"random-{rank}-{feed}-{crc32(moment.encode())}"


class Uninterrupted(Director):
    """The first run. It goes on until the experiments have their evidence, and leaves the files of each kill."""

    def __init__(self, disk: Disk, keepsakes: Keepsakes, limit: int, is_misled: Callable[[Run], bool]) -> None:
        self._keepsakes = keepsakes
        self._limit = limit
        self._is_misled = is_misled
        self._killer = Killer(disk)
        self._saves_seen = 0
        self._drawn_at: dict[int, int] = {}
        self._kept: list[int] = []
        """The size of each state that has been kept."""

    def goes_on(self, run: Run) -> bool:
        if len(run.saves) > self._saves_seen:
            self._saves_seen = len(run.saves)
            if self._is_misled(run):
                return False
        is_at_limit = run.updates >= self._limit or (not run.updates and run.first.fed >= _FEEDS_WITHOUT_UPDATE)
        self._killer.consider(run, is_last_chance=is_at_limit)
        has_evidence = len(run.kills) >= _ENOUGH_KILLS and run.updates >= max(
            _ENOUGH_UPDATES, run.kills[_ENOUGH_KILLS - 1].updates + _UPDATES_AFTER_A_KILL
        )
        # A checkpoint from the very last update is of no use without the update after it.
        needs_one_more = bool(run.kills) and run.kills[0].saves[-1].updates == run.updates == self._limit
        return needs_one_more or not (is_at_limit or has_evidence)

    def at_drawing(self, run: Run, rank: int, moment: str) -> Order:
        self._drawn_at[rank] = run.traces[rank].fed
        return Order(keep_random=str(self._keepsakes.random(rank, run.traces[rank].fed, moment)), copy_batches=True)

    def at_opening(self, run: Run, rank: int) -> Order:
        """Have the state described and kept where a restart may come to need it, as far as there is room."""
        trace = run.traces[rank]
        index = trace.fed
        saves = run.saves
        since_save = index - saves[-1].feeds if saves else None
        size = trace.feeds[0].state.size if trace.feeds[0].state else 0
        begins_update = index == 0 or trace.feeds[index - 1].updates < trace.feeds[index].updates
        is_followed = size <= _SMALL_BYTES and (run.updates < _CLOSELY_FOLLOWED or self._drawn_at.get(rank) == index)
        is_followed |= bool(saves) and saves[-1].is_in_background
        describe = index == 0 or since_save in (0, 1, 2) or (is_followed and begins_update)
        has_room = len(self._kept) < _LEAST_KEPT * len(run.traces) or sum(self._kept) < _MOST_KEPT_BYTES
        keep = describe and bool(saves) and has_room
        if keep:
            self._kept.append(size)
        keeps_batch = has_room and since_save is not None and (is_followed or since_save < _BATCHES_AFTER_A_SAVE)
        return Order(
            describe=describe,
            forecast=since_save == 0,
            keep_state=str(self._keepsakes.state(rank, index)) if keep else "",
            keep_random=str(self._keepsakes.random(rank, index)),
            keep_batch=str(self._keepsakes.batch(rank, index)) if keeps_batch else "",
        )


class Repetition(Director):
    """Another run from the start, for so many `updates`. It may end with SIGTERM, or with the model's experiments."""

    def __init__(self, updates: int, *, probes: bool, may_terminate: Callable[[Run], bool]) -> None:
        self.terminated_at: int | None = None
        self._updates = updates
        self._probes = probes
        self._may_terminate = may_terminate

    def goes_on(self, run: Run) -> bool:
        if self.terminated_at is not None:
            return run.updates < self.terminated_at + _GRACE_UPDATES
        if run.disturbed_at is not None:  # Several models may take turns, so a few feeds are probed.
            return run.first.fed < run.disturbed_at + max(1, len({update.optimizer for update in run.first.updates}))
        if run.updates < self._updates:
            return True
        run.disturbed_at = run.first.fed
        if not self._probes and self._may_terminate(run):
            self.terminated_at = run.updates
            self.patience = min(self.patience, max(_GRACE_SECONDS, 2 * run.longest_silence))
        return self._probes or self.terminated_at is not None

    def at_opening(self, run: Run, rank: int) -> Order:
        trace = run.traces[rank]
        is_signalled = self.terminated_at is not None and trace.fed == run.disturbed_at
        return Order(
            describe=trace.fed == 0,
            follow_forwards=self._probes and run.updates + 1 >= self._updates,
            probe=self._probes and run.disturbed_at is not None,
            terminate=is_signalled and not trace.feeds[-1].opening.is_again,
        )


class Restart(Director):
    """A restart that is left to itself for so many `feeds`. It is described wherever the uninterrupted run was."""

    def __init__(self, reference: Run, save: Save, feeds: int, killer: Killer | None = None) -> None:
        self._reference = reference
        self._start = save.feeds
        self._feeds = feeds
        self._killer = killer

    def goes_on(self, run: Run) -> bool:
        if self._killer is not None:
            self._killer.consider(run)
        return run.first.fed < self._feeds

    def at_opening(self, run: Run, rank: int) -> Order:
        index = run.traces[rank].fed
        counterpart = self._reference.traces[rank].feed_at(self._start + index)
        is_described = counterpart is not None and counterpart.state is not None
        return Order(describe=index == 0 or is_described, forecast=index == 0)


class MendedRestart(Restart):
    """A restart that is given the uninterrupted run's state, random state and batches, to look further.

    The `unmended` restart has shown which of its batches goes to which feed.
    """

    def __init__(
        self,
        reference: Run,
        save: Save,
        feeds: int,
        killer: Killer | None,
        keepsakes: Keepsakes,
        unmended: Run,
        *,
        sets_rates: bool,
    ) -> None:
        super().__init__(reference, save, feeds, killer)
        self._keepsakes = keepsakes
        self._unmended = unmended
        self._sets_rates = sets_rates

    def at_drawing(self, run: Run, rank: int, moment: str) -> Order:
        replacements = {
            feed.batch.number: path
            for position, feed in enumerate(self._unmended.traces[rank].feeds, self._start)
            if feed.batch is not None and feed.batch.loader
            if (path := _if_there(self._keepsakes.batch(rank, position)))
        }
        random = self._keepsakes.random(rank, self._start + run.traces[rank].fed, moment)
        return Order(restore_random=_if_there(random), replace_batches=replacements)

    def at_opening(self, run: Run, rank: int) -> Order:
        trace = run.traces[rank]
        reference = self._reference.traces[rank]
        index = self._start + trace.fed
        changes: dict[str, object] = {
            "restore_state": _if_there(self._keepsakes.state(rank, index)),
            "restore_random": _if_there(self._keepsakes.random(rank, index)),
        }
        trace.feeds[-1].was_restored = bool(changes["restore_state"])
        if self._sets_rates and (counterpart := reference.feed_at(index)) is not None:
            coming = reference.updates[counterpart.updates :]
            changes["set_settings"] = {update.optimizer: update.settings for update in reversed(coming)}
        return super().at_opening(run, rank).model_copy(update=changes)


def _if_there(path: Path) -> str:
    return str(path) if path.exists() else ""

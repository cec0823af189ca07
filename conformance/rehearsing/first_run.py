"""Gets the uninterrupted run, from a start at which the job finds no checkpoint of the user's own runs."""

import os
from collections.abc import Collection
from pathlib import Path

from conformance.rehearsing.directors import Keepsakes, Uninterrupted
from conformance.rehearsing.files import is_named_last, series_of
from conformance.rehearsing.history import Run
from conformance.rehearsing.isolation.disk import Protection
from conformance.rehearsing.isolation.leftovers import find_earlier_output, find_leftovers
from conformance.rehearsing.messages import TensorRole
from conformance.rehearsing.stage import RunStarter, Seeds

FIRST_SEEDS = Seeds(1, 1)
_MOST_TRIES = 4


def paths_in(words: Collection[str]) -> list[str]:
    """Return the absolute paths that arguments may stand for, as in `--from ckpt.pt` or `+ckpt=out/last.pt`."""
    values = [word.rpartition("=")[2] if not os.path.isabs(word) else word for word in words]
    values += [word.partition("=")[2] for word in words]
    return [os.path.abspath(value) for value in dict.fromkeys(values) if value and not value.startswith("-")]


class FirstRun:
    """Starts the job until it starts afresh, hiding more of what earlier runs have left each time."""

    def __init__(self, stage: RunStarter, keepsakes: Keepsakes, limit: int, patience: float) -> None:
        self._stage = stage
        self._keepsakes = keepsakes
        self._limit = limit
        self._patience = patience
        self._may_hide = stage.disk.protection is Protection.VIEW

    def get(self) -> Run:
        """Return the uninterrupted run. If hiding does not help, it is one from which nothing was hidden."""
        disk = self._stage.disk
        run = self._try()
        for _ in range(_MOST_TRIES):
            more = self._to_hide(run)
            if not more:
                break
            disk.hidden = sorted({*disk.hidden, *more})
            run = self._try()
        if disk.hidden and (not run.updates or self._to_hide(run)):  # The job needs some of them.
            disk.hidden = ()
            self._may_hide = False
            run = self._try()
        return run

    def _try(self) -> Run:
        self._keepsakes.clear()
        disk = self._stage.disk
        director = Uninterrupted(disk, self._keepsakes, self._limit, lambda run: bool(self._to_hide(run)))
        director.patience = self._patience
        title = "uninterrupted, with earlier checkpoints hidden" if disk.hidden else "uninterrupted"
        return self._stage.run(title, director, FIRST_SEEDS)

    def _to_hide(self, run: Run) -> set[str]:
        """Return what was there before, and has misled this run or could mislead a restart."""
        if not self._may_hide:
            return set()
        named = [os.getcwd(), *(path for path in paths_in(self._stage.command) if os.path.exists(path))]
        checkpoints = [path for save in run.saves for path in save.checkpoints]
        others = [path for save in run.saves for path in save.others]
        sources = _resumed_from(run, checkpoints)
        read = {read.path for read in run.reads} | run.later_reads
        needed = [path for path in (*named, *read) if path not in sources and os.path.exists(path)]
        found = self._visible(find_leftovers([*checkpoints, *sources], others, needed).union(sources))
        if found or run.updates or run.status is None:
            return found
        # It may refuse a folder that is in use, or have found a note that it has finished.
        latest_first = run.folders[::-1]
        touched = sorted(latest_first, key=lambda folder: not folder.was_to_be_made)
        folders = [*map(os.path.dirname, self._stage.disk.hidden), *(folder.path for folder in touched)]
        return self._visible(find_earlier_output(folders, needed))

    def _visible(self, paths: set[str]) -> set[str]:
        hidden = self._stage.disk.hidden
        return {path for path in paths if not any(Path(path).is_relative_to(other) for other in hidden)}


def _resumed_from(run: Run, checkpoints: list[str]) -> list[str]:
    """Return the files from before the rehearsal from which a run seems to have resumed."""
    loaded = [read.path for read in run.reads if read.is_loaded and os.path.exists(read.path)]
    state = run.first.feeds[0].state if run.first.feeds else None
    values = state.values.values() if state else ()
    has_ended_at_once = not run.updates and run.status is not None
    if has_ended_at_once or any(value.role is TensorRole.OPTIMIZER and value.norm for value in values):
        return loaded[-1:]
    series = set(map(series_of, checkpoints))
    folders = set(map(os.path.dirname, checkpoints))
    return [
        path
        for path in loaded
        if series_of(path) in series or (os.path.dirname(path) in folders and is_named_last(path))
    ]

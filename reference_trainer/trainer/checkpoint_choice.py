"""Which file an entry point's `ckpt_path` means."""

import os
import warnings
from typing import IO

from reference_trainer._base.paths import Location, PathLike, Source, location, modified, name_of, source
from reference_trainer._base.ranks import OneRank
from reference_trainer.callbacks import Checkpoint

CheckpointPath = PathLike | IO[bytes] | None
"""A path, a URL, a file object, "best" or "last"."""


class CheckpointChoice:
    def __init__(self) -> None:
        self.path: str | None = None
        """The one that the latest call loaded, or that has been assigned since."""
        self._assigned: str | None = None

    def assign(self, path: PathLike | None) -> None:
        """For every later call that is given none."""
        self.path = self._assigned = None if path is None else str(path)

    def choose(
        self, given: CheckpointPath, savers: list[Checkpoint], ranks: OneRank, *, dry_run: int, fitting: bool
    ) -> Source | None:
        """Call this after the `setup` hooks, in which each `ModelCheckpoint` finds its folder."""
        given = self._assigned if given is None else given
        if given is None and fitting and any(each.resumes_unasked for each in savers):
            given = "last"
        if given is not None and not isinstance(given, str | os.PathLike):  # Each rank reads its own file object.
            self.path = name_of(file := source(given, "ckpt_path"))
            return file
        path = None
        if given is not None and not ranks.rank:
            if given == "best":
                path = _best(savers, dry_run)
            else:
                path = _last(savers) if given == "last" else location(given, "ckpt_path")
        path = ranks.from_first("choosing a checkpoint", path)
        self.path = None if path is None else str(path)
        return path


def _best(savers: list[Checkpoint], dry_run: int) -> Location:
    ranked = [each.best_model_path for each in savers if hasattr(each, "best_model_path")]
    if not ranked or not ranked[0]:
        cause = "its `ModelCheckpoint` has saved none" if ranked else "this trainer has no `ModelCheckpoint`"
        cause = "`fast_dev_run` saves none" if dry_run else cause
        raise ValueError(f'`ckpt_path="best"` needs a checkpoint from this trainer\'s `fit`, but {cause}. Give a path.')
    if len(ranked) > 1:
        warnings.warn('`ckpt_path="best"` takes the best of the first of several `ModelCheckpoint`s.', stacklevel=1)
    return location(ranked[0], "ckpt_path")


def _last(savers: list[Checkpoint]) -> Location | None:
    found = [path for saver in savers for path in saver.last_checkpoints()]
    if not found:  # Not an error, so that one script can both start a job and resume it.
        warnings.warn(
            '`ckpt_path="last"` finds no checkpoint, so none is loaded. `ModelCheckpoint(save_last=True)` writes one, '
            "and needs a fixed `dirpath` for a later run to find it.",
            stacklevel=1,
        )
    # A bucket's times are whole seconds, and a later version has the longer or the greater name.
    return max(found, key=lambda path: (modified(path), len(str(path)), str(path)), default=None)

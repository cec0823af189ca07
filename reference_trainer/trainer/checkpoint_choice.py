"""Which file an entry point's `ckpt_path` means."""

import os
import warnings
from typing import IO

from reference_trainer._base.paths import Location, PathLike, Source, location, name_of, source
from reference_trainer._base.states import TrainerFn
from reference_trainer._resume.job import Job
from reference_trainer._session import Session
from reference_trainer.callbacks import Checkpoint
from reference_trainer.trainer.last_checkpoint import last_to_evaluate, last_to_resume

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

    def means_last(self, given: CheckpointPath, savers: list[Checkpoint], *, fitting: bool) -> bool:
        given = self._assigned if given is None else given
        if given is None:
            return fitting and any(saver.resumes_unasked for saver in savers)
        return isinstance(given, str) and given == "last"

    def choose(
        self,
        given: CheckpointPath,
        savers: list[Checkpoint],
        session: Session,
        job: Job,
        *,
        dry_run: int,
        requeued: Location | None = None,
    ) -> Source | None:
        """Call this after the `setup` hooks, in which each `ModelCheckpoint` finds its folder.

        `requeued` is what the call saved before its SLURM job was requeued. That is later than whatever it is given.
        """
        if requeued is not None:
            self.path = str(requeued)
            return requeued
        fitting = session.fn is TrainerFn.FITTING
        is_last = self.means_last(given, savers, fitting=fitting)
        given = self._assigned if given is None else given
        if given is not None and not isinstance(given, str | os.PathLike):  # Each rank reads its own file object.
            self.path = name_of(file := source(given, "ckpt_path"))
            return file
        if session.ranks.rank:
            path = None
        elif is_last and fitting:
            path = last_to_resume(savers, session, job)
        elif is_last:
            path = last_to_evaluate(savers, session)
        elif given == "best":
            path = _best(savers, dry_run)
        else:
            path = None if given is None else location(given, "ckpt_path")
        path = session.ranks.from_first("choosing a checkpoint", path)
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

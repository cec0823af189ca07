"""Which file an entry point's `ckpt_path` means."""

import warnings
from pathlib import Path

from reference_trainer._base.paths import PathLike, local_path
from reference_trainer._base.ranks import OneRank
from reference_trainer.callbacks import ModelCheckpoint


class CheckpointChoice:
    def __init__(self) -> None:
        self.path: str | None = None
        """The one that the latest call loaded, or that has been assigned since."""
        self._assigned: str | None = None

    def assign(self, path: PathLike | None) -> None:
        """For every later call that is given none."""
        self.path = self._assigned = None if path is None else str(path)

    def choose(
        self, given: PathLike | None, savers: list[ModelCheckpoint], ranks: OneRank, dry_run: int
    ) -> Path | None:
        """Call this after the `setup` hooks, in which each `ModelCheckpoint` finds its folder."""
        given, path = self._assigned if given is None else given, None
        if given is not None and not ranks.rank:
            if given == "best":
                path = _best(savers, dry_run)
            else:
                path = _last(savers) if given == "last" else Path(local_path(given, "ckpt_path"))
        path = ranks.from_first("choosing a checkpoint", path)
        self.path = None if path is None else str(path)
        return path


def _best(savers: list[ModelCheckpoint], dry_run: int) -> Path:
    saver = next(iter(savers), None)
    if saver is None or not saver.best_model_path:
        cause = "this trainer has no `ModelCheckpoint`" if saver is None else "its `ModelCheckpoint` has saved none"
        cause = "`fast_dev_run` saves none" if dry_run else cause
        raise ValueError(f'`ckpt_path="best"` needs a checkpoint from this trainer\'s `fit`, but {cause}. Give a path.')
    if len(savers) > 1:
        warnings.warn('`ckpt_path="best"` takes the best of the first of several `ModelCheckpoint`s.', stacklevel=1)
    return Path(saver.best_model_path)


def _last(savers: list[ModelCheckpoint]) -> Path | None:
    found = [path for saver in savers for path in saver.last_checkpoints()]
    if not found:  # Not an error, so that one script can both start a job and resume it.
        warnings.warn(
            '`ckpt_path="last"` finds no checkpoint, so none is loaded. `ModelCheckpoint(save_last=True)` writes one, '
            "and needs a fixed `dirpath` for a later run to find it.",
            stacklevel=1,
        )
    return max(found, key=lambda path: path.stat().st_mtime_ns, default=None)

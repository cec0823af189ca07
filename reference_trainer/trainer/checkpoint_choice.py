"""Which file an entry point's `ckpt_path` means."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from reference_trainer._base.paths import PathLike, local_path

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


def select_checkpoint(trainer: Trainer, ckpt_path: PathLike | None) -> Path | None:
    """Call this after the `setup` hooks, in which each `ModelCheckpoint` finds its folder."""
    if ckpt_path == "best":
        return _best(trainer)
    if ckpt_path == "last":
        return _last(trainer)
    return None if ckpt_path is None else Path(local_path(ckpt_path, "ckpt_path"))


def _best(trainer: Trainer) -> Path:
    saver = trainer.checkpoint_callback
    if saver is None or not saver.best_model_path:
        cause = "this trainer has no `ModelCheckpoint`" if saver is None else "its `ModelCheckpoint` has saved none"
        cause = "`fast_dev_run` saves none" if trainer.fast_dev_run else cause
        raise ValueError(f'`ckpt_path="best"` needs a checkpoint from this trainer\'s `fit`, but {cause}. Give a path.')
    if len(trainer.checkpoint_callbacks) > 1:
        warnings.warn('`ckpt_path="best"` takes the best of the first of several `ModelCheckpoint`s.', stacklevel=1)
    return Path(saver.best_model_path)


def _last(trainer: Trainer) -> Path | None:
    found = [path for saver in trainer.checkpoint_callbacks for path in saver._last_files()]
    if not found:  # Not an error, so that one script can both start a job and resume it.
        warnings.warn(
            '`ckpt_path="last"` finds no checkpoint, so none is loaded. `ModelCheckpoint(save_last=True)` writes one, '
            "and needs a fixed `dirpath` for a later run to find it.",
            stacklevel=1,
        )
    return max(found, key=lambda path: path.stat().st_mtime_ns, default=None)

"""The part of `ModelCheckpoint` that names, writes and removes its files.

Here and in the other parts, private methods have Lightning's names and arguments, since subclasses override them.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from reference_trainer._base import paths
from reference_trainer._base.errors import CheckpointError
from reference_trainer._base.urls import is_url
from reference_trainer._checkpoint_io.background import AsyncCheckpointIO, finish_writes
from reference_trainer._checkpoint_io.files import read_checkpoint
from reference_trainer._checkpoint_io.writing import link_checkpoint
from reference_trainer.callbacks.callback import Checkpoint
from reference_trainer.callbacks.checkpoint_names import fill_template
from reference_trainer.loggers import Logger
from reference_trainer.module import session_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

Candidates = dict[str, Tensor]
"""The logged values, with `epoch` and `step`: what a file can be named and ranked by."""


class CheckpointFiles(Checkpoint):
    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    CHECKPOINT_NAME_LAST = "last"
    FILE_EXTENSION = ".ckpt"
    STARTING_VERSION = 1

    dirpath: str | None
    filename: str | None
    save_last: bool | Literal["link"] | None
    save_weights_only: bool
    auto_insert_metric_name: bool
    last_model_path: str
    _enable_version_counter: bool
    _last_global_step_saved = 0
    _last_checkpoint_saved = ""
    _saved_after = 0
    """How many training batches there had been at the latest save."""

    def format_checkpoint_name(
        self, metrics: Mapping[str, Any], filename: str | None = None, ver: int | None = None, prefix: str | None = None
    ) -> str:
        """The path for those metrics, from `filename` or this callback's own template."""
        options: dict[str, Any] = {"prefix": prefix, "auto_insert_metric_name": self.auto_insert_metric_name}
        name = self._format_checkpoint_name(filename or self.filename, metrics, **options)
        version = "" if ver is None else f"{self.CHECKPOINT_JOIN_CHAR}v{ver}"
        return os.path.join(self.dirpath or "", name + version + self.FILE_EXTENSION)

    def file_exists(self, filepath: str, trainer: Trainer) -> bool:
        storage = trainer.strategy.checkpoint_io
        coming = storage.will_exist(filepath) if isinstance(storage, AsyncCheckpointIO) else None
        return paths.exists(filepath) if coming is None else coming

    def last_checkpoints(self) -> list[paths.Location]:
        """Every `last.ckpt`, with or without a version, that this or an earlier run left in `dirpath`."""
        parts = re.split(r"\{.*?\}", self.CHECKPOINT_NAME_LAST)
        version = rf"({re.escape(self.CHECKPOINT_JOIN_CHAR)}v\d+)?"
        pattern = ".*".join(map(re.escape, parts)) + version + re.escape(self.FILE_EXTENSION)
        folder = self.dirpath or ""
        found = (os.path.join(folder, name) for name in paths.names_in(folder) if re.fullmatch(pattern, name))
        return [paths.location(each, "dirpath") for each in found if paths.is_file(each)]

    def save_for_resuming(self, trainer: Trainer) -> str:
        """Write a full `last.ckpt`, whatever the settings say, and return its path."""
        previous, weights_only = self.last_model_path, self.save_weights_only
        path = self._last_path(trainer, self._monitor_candidates(trainer))
        self.save_weights_only = False
        try:  # The file does not count as a save, since an uninterrupted run would not have made it.
            self._replace(trainer, path, previous, counts=False, last_model_path=path)
        finally:
            self.save_weights_only = weights_only
        finish_writes(trainer.strategy.checkpoint_io)
        return path

    def _monitor_candidates(self, trainer: Trainer) -> Candidates:
        logged: dict[str, Any] = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        logged |= trainer.callback_metrics
        return logged | {name: torch.tensor(int(logged[name])) for name in ("epoch", "step")}

    def _format_checkpoint_name(
        self,
        filename: str | None,
        metrics: Mapping[str, Any],
        prefix: str | None = None,
        auto_insert_metric_name: bool = True,
    ) -> str:
        join, equals = self.CHECKPOINT_JOIN_CHAR, self.CHECKPOINT_EQUALS_CHAR if auto_insert_metric_name else None
        name = fill_template(filename or join.join(("{epoch}", "{step}")), metrics, equals)
        return name if prefix is None else prefix + join + name

    def _get_metric_interpolated_filepath_name(
        self, monitor_candidates: Candidates, trainer: Trainer, del_filepath: str | None = None
    ) -> str:
        def may_replace(path: str) -> bool:
            return path == del_filepath or _was_saved_by_lost_run(trainer, path)

        return self._free_path(trainer, monitor_candidates, None, may_replace)

    def _last_path(self, trainer: Trainer, candidates: Candidates) -> str:
        return self._free_path(
            trainer, candidates, self.CHECKPOINT_NAME_LAST, lambda path: path == self.last_model_path
        )

    def _free_path(
        self, trainer: Trainer, candidates: Candidates, template: str | None, may_replace: Callable[[str], bool]
    ) -> str:
        versions = itertools.chain([None], itertools.count(self.STARTING_VERSION))
        free = next(
            path
            for path in (self.format_checkpoint_name(candidates, template, ver=version) for version in versions)
            if not (self._enable_version_counter and self.file_exists(path, trainer)) or may_replace(path)
        )
        return session_of(trainer).ranks.from_first("naming a checkpoint", free)

    def _save_last_checkpoint(self, trainer: Trainer, monitor_candidates: Candidates) -> None:
        if not self.save_last:
            return
        previous, latest = self.last_model_path, self._last_checkpoint_saved
        path = self._last_path(trainer, monitor_candidates)
        if self.save_last == "link" and latest not in ("", previous) and not is_url(path):
            if trainer.is_global_zero:
                finish_writes(trainer.strategy.checkpoint_io)
                link_checkpoint(Path(latest), Path(path))
            self.last_model_path = path
            self._remove_displaced(trainer, previous, path)
        else:
            self._replace(trainer, path, previous, last_model_path=path)

    def _replace(self, trainer: Trainer, path: str, displaced: str, *, counts: bool = True, **state: Any) -> None:
        """Take on `state`, which the file has to hold, and save. `displaced` goes only once the new file is safe."""
        if counts:
            state |= self._just_saved(trainer, path)
        before = {name: getattr(self, name) for name in state}
        vars(self).update(state)
        try:
            self._save_checkpoint(trainer, path)
        except BaseException:
            vars(self).update(before)
            raise
        is_linked = bool(displaced) and self.last_model_path != path and os.path.islink(self.last_model_path)
        if session_of(trainer).ranks.from_first("replacing a checkpoint", is_linked):
            # The link may lead to the file that is about to go.
            self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))
        self._remove_displaced(trainer, displaced, path)

    def _just_saved(self, trainer: Trainer, path: str) -> dict[str, Any]:
        return {
            "_last_global_step_saved": trainer.global_step,
            "_saved_after": session_of(trainer).position.total_batches,
            "_last_checkpoint_saved": path,
        }

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        trainer.save_checkpoint(filepath, self.save_weights_only)
        vars(self).update(self._just_saved(trainer, filepath))
        for logger in trainer.loggers:
            if type(logger).after_save_checkpoint is not Logger.after_save_checkpoint:  # It may read the file.
                finish_writes(trainer.strategy.checkpoint_io)
            session_of(trainer).loggers.call(logger, "after_save_checkpoint", self)

    def _remove_displaced(self, trainer: Trainer, path: str, successor: str) -> None:
        if path and self._should_remove_checkpoint(trainer, path, successor):
            self._remove_checkpoint(trainer, path)

    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        """Never the file that the run resumed from, nor one outside `dirpath`: a checkpoint can name any path."""
        if previous == current or not paths.is_inside(previous, self.dirpath or ""):
            return False
        return trainer.ckpt_path is None or paths.resolved(previous) != paths.resolved(trainer.ckpt_path)

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        trainer.strategy.remove_checkpoint(filepath)


def _was_saved_by_lost_run(trainer: Trainer, path: str) -> bool:
    """A job that was killed does the steps after `last.ckpt` again, and should not end with two files for each."""
    if trainer.ckpt_path is None or trainer.lightning_module is None or not trainer.is_global_zero:
        return False
    try:
        earlier = read_checkpoint(paths.location(path, "dirpath"), weights_only=True)
    except (CheckpointError, OSError):
        return False
    # Under weight averaging, `state_dict` is the average.
    then, now = earlier.get("current_model_state", earlier["state_dict"]), trainer.lightning_module.state_dict()
    if earlier.get("global_step") != trainer.global_step or then.keys() != now.keys():
        return False
    return all(torch.equal(then[name], each.cpu()) for name, each in now.items() if type(each) is Tensor)

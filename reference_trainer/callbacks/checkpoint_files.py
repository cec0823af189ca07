"""The part of `ModelCheckpoint` that names, writes and removes its files.

Here and in the other parts, private methods have Lightning's names and arguments, since subclasses override them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from reference_trainer._base import paths
from reference_trainer._base.errors import CheckpointError
from reference_trainer._base.position import Phase
from reference_trainer._base.shards import is_sharded, local_part, own_box
from reference_trainer._base.urls import is_url
from reference_trainer._checkpoint_io.background import AsyncCheckpointIO, finish_writes
from reference_trainer._checkpoint_io.files import open_file
from reference_trainer._checkpoint_io.folders import is_checkpoint, saved_at
from reference_trainer._checkpoint_io.writing import link_checkpoint
from reference_trainer.callbacks.callback import Checkpoint
from reference_trainer.callbacks.checkpoint_names import fill_template, template_pattern
from reference_trainer.loggers import Logger
from reference_trainer.module import session_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

Candidates = dict[str, Tensor]
"""The logged values, with `epoch` and `step`: what a file can be named and ranked by."""
Moment = tuple[int, int, bool]
"""The numbers of training batches and of steps so far, and whether an epoch has ended with them."""


def moment_of(trainer: Trainer) -> Moment:
    position = session_of(trainer).position
    return position.total_batches, position.global_step, position.phase in (Phase.EPOCH_ENDING, Phase.EPOCH_ENDED)


class CheckpointFiles(Checkpoint):
    """Names, writes and removes checkpoint files. Its subclasses decide which, and when."""

    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    CHECKPOINT_NAME_LAST = "last"
    FILE_EXTENSION = ".ckpt"
    STARTING_VERSION = 1

    dirpath: str | None
    filename: str | None
    save_last: bool | Literal["link"] | None
    save_weights_only: bool
    save_top_k: int
    auto_insert_metric_name: bool
    last_model_path: str
    _enable_version_counter: bool
    _last_global_step_saved = 0
    _last_checkpoint_saved = ""
    _saved_after = 0
    """How many training batches there had been at the latest save."""
    _last_written_at: Moment | None = None
    _is_restartable = False
    _keeps_last_unasked = False
    _highest_version: tuple[str, int] | None = None
    """The path without a version that was last found to be taken, and the version that was free."""

    def format_checkpoint_name(
        self, metrics: Mapping[str, Any], filename: str | None = None, ver: int | None = None, prefix: str | None = None
    ) -> str:
        """The path for those metrics, from `filename` or this callback's own template."""
        options: dict[str, Any] = {"prefix": prefix, "auto_insert_metric_name": self.auto_insert_metric_name}
        name = self._format_checkpoint_name(filename or self.filename, metrics, **options)
        version = "" if ver is None else f"{self.CHECKPOINT_JOIN_CHAR}v{ver}"
        return os.path.join(self.dirpath or "", name + version + self.FILE_EXTENSION)

    def file_exists(self, filepath: str, trainer: Trainer) -> bool:
        """Whether the file is there, or will be once the writes in the background are done."""
        storage = trainer.strategy.checkpoint_io
        coming = storage.will_exist(filepath) if isinstance(storage, AsyncCheckpointIO) else None
        if coming is not None:
            return coming
        return is_checkpoint(filepath) if is_url(filepath) else paths.exists(filepath)

    def last_checkpoints(self, folder: str | None = None) -> list[paths.Location]:
        """Return every `last.ckpt`, with or without a version, that a run has left in `folder` or in `dirpath`."""
        parts = re.split(r"\{.*?\}", self.CHECKPOINT_NAME_LAST)
        return list(self._files_named(".*".join(map(re.escape, parts)), folder, depth=0))

    def named_checkpoints(self, folder: str | None = None) -> list[paths.Location]:
        """Return the files in `folder` or in `dirpath` whose names fit `filename`, the latest first."""
        template = self.filename or self.CHECKPOINT_JOIN_CHAR.join(("{epoch}", "{step}"))
        equals = self.CHECKPOINT_EQUALS_CHAR if self.auto_insert_metric_name else None
        pattern = template_pattern(template, equals)
        found = self._files_named(pattern, folder, depth=fill_template(template, {}, equals).count("/"))

        def progress(path: paths.Location) -> tuple[float, ...]:
            counters = found[path].groupdict()  # Copying a folder changes its files' times, and not their names.
            return int(counters.get("step", 0)), int(counters.get("epoch", 0)), saved_at(path)

        return sorted(found, key=progress, reverse=True)

    def _files_named(self, pattern: str, folder: str | None, depth: int) -> dict[paths.Location, re.Match[str]]:
        """Return the checkpoints whose names match the pattern, `depth` folders down, each with its match."""
        folder = folder or self.dirpath or ""
        names = paths.names_in(folder)
        for _ in range(depth):
            names = [f"{name}/{inner}" for name in names for inner in paths.names_in(os.path.join(folder, name))]
        ending = rf"(?:{re.escape(self.CHECKPOINT_JOIN_CHAR)}v\d+)?{re.escape(self.FILE_EXTENSION)}"
        matches = {os.path.join(folder, name): re.fullmatch(pattern + ending, name) for name in names}
        return {
            paths.location(path, "dirpath"): match for path, match in matches.items() if match and is_checkpoint(path)
        }

    def expect_restarts(self, is_restartable: bool, *, keeps_last: bool) -> None:
        """Be told whether `fit` was given its latest checkpoint, and whether this callback is the one to write that."""
        self._is_restartable = is_restartable
        self._keeps_last_unasked = is_restartable and keeps_last and self.save_last is None

    def save_for_resuming(self, trainer: Trainer) -> str:
        """Write a full `last.ckpt`, whatever the settings say, and return its path."""
        self._write_full_last(trainer)
        finish_writes(trainer.strategy.checkpoint_io)
        return self.last_model_path

    def _write_full_last(self, trainer: Trainer) -> None:
        """Write `last.ckpt` with all that resuming needs, even under `save_weights_only`."""
        weights_only = self.save_weights_only
        self.save_weights_only = False
        try:
            self._write_last(trainer, self._last_path(trainer, self._monitor_candidates(trainer)))
        finally:
            self.save_weights_only = weights_only

    def _write_last(self, trainer: Trainer, path: str) -> None:
        """Write `last.ckpt` at that path, in place of the previous one.

        It does not count as a save, so that the same files are ranked with it and without it.
        """
        state = {"last_model_path": path, "_last_written_at": moment_of(trainer)}
        self._replace(trainer, path, self.last_model_path, counts=False, **state)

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
        join = self.CHECKPOINT_JOIN_CHAR
        equals = self.CHECKPOINT_EQUALS_CHAR if auto_insert_metric_name else None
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
        """Return the template's path, with the lowest version that is free or may be replaced."""
        plain = self.format_checkpoint_name(candidates, template, ver=None)
        path = plain
        version = self.STARTING_VERSION
        if self._highest_version is not None and self._highest_version[0] == plain and self.save_top_k == -1:
            version = self._highest_version[1]  # No file is ever removed, so the earlier versions are still taken.
        while self._enable_version_counter and self.file_exists(path, trainer) and not may_replace(path):
            path = self.format_checkpoint_name(candidates, template, ver=version)
            if template is None:
                self._highest_version = (plain, version)
            version += 1
        return session_of(trainer).ranks.from_first("naming a checkpoint", path)

    def _save_last_checkpoint(self, trainer: Trainer, monitor_candidates: Candidates) -> None:
        """Bring `last.ckpt` up to date, as a file or as a link, if the settings ask for one."""
        if not self.save_last:
            if self._keeps_last_unasked:
                self._write_full_last(trainer)
            return
        previous = self.last_model_path
        latest = self._last_checkpoint_saved
        path = self._last_path(trainer, monitor_candidates)
        # Where no other file has the latest state, there is nothing to link to.
        has_target = latest not in ("", previous) and self._saved_after == session_of(trainer).position.total_batches
        if self.save_last == "link" and has_target and not is_url(path):
            if trainer.is_global_zero:
                finish_writes(trainer.strategy.checkpoint_io)
                link_checkpoint(Path(latest), Path(path))
            self.last_model_path = path
            self._last_written_at = moment_of(trainer)
            self._remove_displaced(trainer, previous, path)
        else:
            self._write_last(trainer, path)

    def _replace(self, trainer: Trainer, path: str, displaced: str, *, counts: bool = True, **state: Any) -> None:
        """Take on `state`, which the file has to hold, and save. `displaced` goes only once the new file is safe."""
        record = self._just_saved(trainer, path)
        state |= record if counts else {name: getattr(self, name) for name in record}
        before = {name: getattr(self, name) for name in state}
        vars(self).update(state)
        try:
            self._save_checkpoint(trainer, path)
        except BaseException:
            vars(self).update(before)
            raise
        vars(self).update({name: state[name] for name in record})  # `_save_checkpoint` counts every file.
        is_linked = bool(displaced) and self.last_model_path != path and os.path.islink(self.last_model_path)
        if session_of(trainer).ranks.from_first("replacing a checkpoint", is_linked):
            # The link may lead to the file that is about to go.
            self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))
        self._remove_displaced(trainer, displaced, path)

    def _just_saved(self, trainer: Trainer, path: str) -> dict[str, Any]:
        """Return the attributes that record a save to that path now."""
        return {
            "_last_global_step_saved": trainer.global_step,
            "_saved_after": session_of(trainer).position.total_batches,
            "_last_checkpoint_saved": path,
        }

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        trainer.save_checkpoint(filepath, self.save_weights_only)
        vars(self).update(self._just_saved(trainer, filepath))
        for logger in trainer.loggers:
            if not hasattr(logger, "after_save_checkpoint"):
                continue
            may_read_file = getattr(type(logger), "after_save_checkpoint", None) is not Logger.after_save_checkpoint
            if may_read_file:
                finish_writes(trainer.strategy.checkpoint_io)
            session_of(trainer).loggers.call(logger, "after_save_checkpoint", self)

    def _remove_displaced(self, trainer: Trainer, path: str, successor: str) -> None:
        if path and self._should_remove_checkpoint(trainer, path, successor):
            self._remove_checkpoint(trainer, path)

    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        """Whether the previous file may go.

        Never a file that the user chose to resume from, nor one outside `dirpath`: a file can name any path.
        """
        if previous == current or not paths.is_inside(previous, self.dirpath or ""):
            return False
        if trainer.ckpt_path is None or self._is_restartable:
            return True
        return paths.resolved(previous) != paths.resolved(trainer.ckpt_path)

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        trainer.strategy.remove_checkpoint(filepath)


def _was_saved_by_lost_run(trainer: Trainer, path: str) -> bool:
    """Whether the file holds this very step and these weights, from an earlier attempt at the job.

    A job that was killed does the steps after `last.ckpt` again, and should not end with two files for each.
    """
    if trainer.ckpt_path is None or trainer.lightning_module is None or not trainer.is_global_zero:
        return False
    try:
        earlier = open_file(paths.location(path, "dirpath"), weights_only=True)
        if not isinstance(earlier, dict) or earlier.get("global_step") != trainer.global_step:
            return False
        # Under weight averaging, `state_dict` is the average.
        then: Any = earlier.get("current_model_state", earlier.get("state_dict", {}))
        now = trainer.lightning_module.state_dict()
        tensors = {name: value for name, value in now.items() if type(value) is Tensor or is_sharded(value)}
        return then.keys() == now.keys() and all(_has_own_part(then[name], tensors[name]) for name in tensors)
    except (CheckpointError, OSError):
        return False


def _has_own_part(saved: Any, tensor: Tensor) -> bool:
    """Whether the saved tensor has the values that this rank holds of `tensor`."""
    return saved.shape == tensor.shape and torch.equal(saved[own_box(tensor)], local_part(tensor).cpu())

"""Saves checkpoints during `fit`, and keeps the best."""

from __future__ import annotations

import itertools
import os
import re
import time
import warnings
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from reference_trainer._base.errors import CheckpointError, MisconfigurationException
from reference_trainer._base.paths import PathLike, local_path
from reference_trainer._checkpoint_io.files import read_checkpoint
from reference_trainer._checkpoint_io.writing import link_checkpoint
from reference_trainer.callbacks import monitoring
from reference_trainer.callbacks.callback import Checkpoint, KeepsResumeState
from reference_trainer.callbacks.checkpoint_names import fill_template
from reference_trainer.loggers.folder import version_folder
from reference_trainer.module import Module, session_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

_RANKING = ("best_model_score", "best_k_models", "kth_best_model_path", "kth_value", "last_model_path")
_RHYTHM = ("last_global_step_saved", "last_saved", "saved_after", "triggered_at", "waiting_since", "has_validated")
"""What tells a resumed run which saves have been made, and which are still to come."""


class ModelCheckpoint(Checkpoint, KeepsResumeState):
    """Keeps the `save_top_k` checkpoints with the best `monitor` or, without one, the latest.

    Args:
        dirpath: By default `checkpoints` in the first logger's folder, or in the trainer's `default_root_dir`.
        filename: A template over `epoch`, `step` and logged names, as in `"{epoch}-{val_loss:.2f}"`.
        save_last: Write `last.ckpt` too, whenever a file is saved. With `"link"`, it is a link to that file.
        save_top_k: -1 keeps all, and 0 none.
        save_on_exception: Also save when an exception ends `fit`.
        auto_insert_metric_name: Write `epoch=3` for `{epoch}`, not just `3`.
        every_n_train_steps, train_time_interval, every_n_epochs: When to save. Give at most one.
        save_on_train_epoch_end: Save there, or after each validation. By default, the former unless validation has a
            rhythm of its own.
        enable_version_counter: Add `-v1`, `-v2` and so on to a name that is taken, instead of replacing the file.
    """

    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    CHECKPOINT_NAME_LAST = "last"
    FILE_EXTENSION = ".ckpt"
    STARTING_VERSION = 1

    def __init__(
        self,
        dirpath: PathLike | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | Literal["link"] | None = None,
        save_top_k: int = 1,
        save_on_exception: bool = False,
        save_weights_only: bool = False,
        mode: str = "min",
        auto_insert_metric_name: bool = True,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        enable_version_counter: bool = True,
    ) -> None:
        self.dirpath = os.path.realpath(local_path(dirpath, "dirpath")) if dirpath else None
        self.filename = filename
        self.monitor = monitor
        self.verbose = verbose
        self.save_last = save_last
        self.save_top_k = save_top_k
        self.save_on_exception = save_on_exception
        self.save_weights_only = save_weights_only
        self.mode = mode
        self.auto_insert_metric_name = auto_insert_metric_name
        untriggered = every_n_train_steps is None and train_time_interval is None and every_n_epochs is None
        self.every_n_epochs = 1 if untriggered else every_n_epochs or 0
        self._every_n_train_steps = every_n_train_steps or 0
        self._train_time_interval = train_time_interval
        self._save_on_train_epoch_end = save_on_train_epoch_end
        self._enable_version_counter = enable_version_counter
        self._check_settings()
        fill_template(filename or "", {}, None)  # A bad format is better found now than after an epoch.

        self.best_model_path = self.kth_best_model_path = self.last_model_path = ""
        self.best_model_score: Tensor | None = None
        self.current_score: Tensor | None = None
        self.best_k_models: dict[str, Tensor] = {}
        self.kth_value = monitoring.worst_score(mode)
        self._last_global_step_saved = 0
        self._last_saved = ""
        self._timer_started = 0.0
        self._saved_after = 0
        """How many training batches there had been at the latest save."""
        self._triggered_at = 0
        """The latest step at which `every_n_train_steps` was due. Under accumulation, a step lasts several batches."""
        self._waiting_since: int | None = None
        """Set, to the number of training batches so far, while a save waits for a current value of `monitor`."""
        self._has_validated = False
        self._ranking_left_in: str | None = None

    def _check_settings(self) -> None:
        interval = self._train_time_interval
        triggers = (self.every_n_epochs, self._every_n_train_steps, interval is not None)
        if not isinstance(self.save_top_k, int) or self.save_top_k < -1:
            problem = f"`save_top_k` must be a whole number from -1 up, not {self.save_top_k!r}"
        elif self.monitor is None and self.save_top_k > 1:
            problem = f"`save_top_k={self.save_top_k}` needs a `monitor` to rank by"
        elif self.save_last not in (None, False, True, "link"):
            problem = f'`save_last` must be `True`, `False` or "link", not {self.save_last!r}'
        elif not all(isinstance(each, int) and each >= 0 for each in triggers):
            problem = "`every_n_epochs` and `every_n_train_steps` must be whole numbers from 0 up"
        elif interval is not None and not isinstance(interval, timedelta):
            problem = f"`train_time_interval` must be a `timedelta`, not {interval!r}"
        elif sum(map(bool, triggers)) > 1:
            problem = "give only one of `every_n_epochs`, `every_n_train_steps` and `train_time_interval`"
        else:
            return
        raise MisconfigurationException(f"`ModelCheckpoint`: {problem}.")

    @property
    def state_key(self) -> str:
        return self._generate_state_key(
            monitor=self.monitor,
            mode=self.mode,
            every_n_train_steps=self._every_n_train_steps,
            every_n_epochs=self.every_n_epochs,
            train_time_interval=self._train_time_interval,
        )

    def state_dict(self) -> dict[str, Any]:
        names = ("monitor", "dirpath", "best_model_path", "current_score", *_RANKING)
        return {name: getattr(self, name) for name in names}

    def resume_state(self) -> dict[str, Any]:
        return {"dirpath": self.dirpath} | {name: getattr(self, f"_{name}") for name in _RHYTHM}

    def load_resume_state(self, state: dict[str, Any]) -> None:
        if state["dirpath"] == self.dirpath:
            vars(self).update({f"_{name}": state[name] for name in _RHYTHM})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_model_path = state_dict["best_model_path"]
        if state_dict.get("dirpath") == self.dirpath:  # Files in another run's folder are not ours to rank or delete.
            vars(self).update({name: state_dict[name] for name in _RANKING if name in state_dict})
        elif state_dict.get("best_k_models"):
            self._ranking_left_in = state_dict.get("dirpath")

    def format_checkpoint_name(
        self, metrics: Mapping[str, Any], filename: str | None = None, ver: int | None = None
    ) -> str:
        """The path for those metrics, from `filename` or this callback's own template."""
        join = self.CHECKPOINT_JOIN_CHAR
        equals = self.CHECKPOINT_EQUALS_CHAR if self.auto_insert_metric_name else None
        name = fill_template(filename or self.filename or join.join(("{epoch}", "{step}")), metrics, equals)
        return os.path.join(self.dirpath or "", name + ("" if ver is None else f"{join}v{ver}") + self.FILE_EXTENSION)

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self.dirpath = session_of(trainer).ranks.from_first(
            "choosing `dirpath`", self.dirpath or self._default_dir(trainer)
        )

    def _default_dir(self, trainer: Trainer) -> str:
        folders = [trainer.default_root_dir]
        if (logger := trainer.logger) is not None:
            version = "" if logger.version is None else version_folder(logger.version)
            folders = [logger.save_dir or trainer.default_root_dir, logger.name or "", version]
        return os.path.join(*folders, "checkpoints")

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._timer_started = time.monotonic()
        if self.save_last == "link" and not self.last_model_path and Path(trainer.ckpt_path or "").is_symlink():
            # The file that it leads to was saved before the link existed, and so does not name it.
            self.last_model_path = next(
                (str(each) for each in self.last_checkpoints() if str(each) == trainer.ckpt_path), ""
            )
        earlier, self._ranking_left_in = self._ranking_left_in, None
        if earlier is not None and trainer.ckpt_path is not None and trainer.is_global_zero:
            warnings.warn(
                f"`ModelCheckpoint` ranks {self.monitor!r} afresh in {self.dirpath}. To go on from the best so far, "
                f"pass `dirpath={earlier!r}`.",
                stacklevel=1,
            )
        if self.every_n_epochs and not (self._saves_at_epoch_end(trainer) or trainer.enable_validation):
            warnings.warn(
                "`ModelCheckpoint` saves after validation, but there is none. Pass `save_on_train_epoch_end=True`.",
                stacklevel=1,
            )

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._train_time_interval is not None:
            due = time.monotonic() - self._timer_started >= self._train_time_interval.total_seconds()
            due = session_of(trainer).ranks.on_any("a look at the clock", due)
        else:
            step, every = trainer.global_step, self._every_n_train_steps
            due = every > 0 and step % every == 0 and step != self._triggered_at
        if due and self._may_save(trainer):
            self._triggered_at = trainer.global_step
            if self._lacks_current_score(trainer) and session_of(trainer).validation_schedule.is_due():
                self._wait_for_score(trainer)
            else:
                self._save_ranked(trainer, monitor_may_be_missing=True)
                self._save_last(trainer)
            self._timer_started = time.monotonic()

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._has_validated |= not trainer.sanity_checking
        self._save_if_due(trainer, for_epoch=not self._saves_at_epoch_end(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._save_if_due(trainer, for_epoch=self._saves_at_epoch_end(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if not monitoring.is_real_fit(trainer):
            return
        if not self._last_saved:
            self._save_last(trainer)
        if self._waiting_since is not None and self.monitor not in self._metrics(trainer):
            warnings.warn(monitoring.not_logged(self, self.monitor, trainer), stacklevel=1)
        elif self._waiting_since is not None:
            self._warn_of_stale_score("The latest weights are not ranked")
        self._waiting_since = None

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        if self.save_on_exception and self._may_save(trainer):
            self._save_checkpoint(trainer, self._free_path(trainer))
            self._save_last(trainer)

    def _may_save(self, trainer: Trainer) -> bool:
        return monitoring.is_real_fit(trainer) and not self._has_saved_these_weights(trainer)

    def _has_saved_these_weights(self, trainer: Trainer) -> bool:
        if trainer.lightning_module is not None and not trainer.lightning_module.automatic_optimization:
            return (
                session_of(trainer).position.total_batches == self._saved_after
            )  # It may step in ways that are not counted.
        return trainer.global_step == self._last_global_step_saved

    def _saves_at_epoch_end(self, trainer: Trainer) -> bool:
        if self._save_on_train_epoch_end is not None:
            return self._save_on_train_epoch_end
        if trainer.enable_validation and any(trainer.num_val_batches or [1]):
            return monitoring.validates_once_an_epoch(trainer)
        return trainer.check_val_every_n_epoch == 1

    def _is_logged(self, trainer: Trainer) -> bool:
        return session_of(trainer).ranks.from_first(
            f"a search for {self.monitor!r}", self.monitor in self._metrics(trainer)
        )

    def _lacks_current_score(self, trainer: Trainer) -> bool:
        if self.monitor is None:
            return False
        lacks = self.monitor not in self._metrics(trainer) or monitoring.is_stale(trainer, self.monitor)
        return session_of(trainer).ranks.from_first(f"a search for {self.monitor!r}", lacks)

    def _wait_for_score(self, trainer: Trainer) -> None:
        if self._waiting_since is None:
            self._waiting_since = session_of(trainer).position.total_batches

    def _warn_of_stale_score(self, consequence: str) -> None:
        warnings.warn(
            f"`ModelCheckpoint` was due to save while {self.monitor!r} was stale: it had been measured before the "
            f"latest training steps. {consequence}. Save as often as you validate (see `val_check_interval`).",
            stacklevel=1,
        )

    def _save_if_due(self, trainer: Trainer, *, for_epoch: bool) -> None:
        """After a validation or an epoch, which may have brought the value that an earlier save waits for."""
        if not monitoring.is_real_fit(trainer):
            return
        if self._waiting_since is not None and not self._lacks_current_score(trainer):
            if self._waiting_since < session_of(trainer).position.total_batches:
                self._warn_of_stale_score("The weights were ranked later, once it was current")
            self._save_ranked(trainer)
            self._save_last(trainer)
        elif (
            self._waiting_since == session_of(trainer).position.total_batches
            and trainer.validating
            and not self.every_n_epochs
        ):
            self._save_ranked(trainer, monitor_may_be_missing=True)  # The validation has not brought it.
            self._save_last(trainer)
        elif for_epoch and self._may_save(trainer):
            if self.every_n_epochs and (trainer.current_epoch + 1) % self.every_n_epochs == 0:
                self._save_ranked(trainer)
            is_unranked = self._waiting_since == session_of(trainer).position.total_batches
            if is_unranked or self._has_saved_these_weights(trainer) or (self.save_last == "link" and self._last_saved):
                self._save_last(trainer)

    def _save_ranked(self, trainer: Trainer, *, monitor_may_be_missing: bool = False) -> None:
        if self.save_top_k == 0:
            self._waiting_since = None
            return
        if self.monitor is None:
            previous = self.best_model_path
            path = self._free_path(trainer, reusable=previous)
            self._replace(trainer, path, previous if self.save_top_k == 1 else "", best_model_path=path)
        elif monitor_may_be_missing and not self._is_logged(trainer):
            self._wait_for_score(trainer)
        elif (score := self._score(trainer, self.monitor)) is not None:
            is_full = 0 < self.save_top_k <= len(self.best_k_models)
            worst = self._ranked(self.best_k_models)[1] if is_full else ""
            is_kept = not is_full or monitoring.beats(self.mode, score, self.best_k_models[worst])
            if not self._lacks_current_score(trainer):
                self._waiting_since = None
            elif self.save_top_k == -1:  # Every file is wanted, but this one must not pass for the best.
                self._warn_of_stale_score("The file is kept, and ranked last")
                score = monitoring.worst_score(self.mode)
            else:
                if is_kept or not self.every_n_epochs:
                    self._wait_for_score(trainer)
                return
            monitoring.warn_if_from_earlier_step(self, self.monitor, trainer)
            if is_kept:
                self._save_among_best(trainer, score, worst)
            if self.verbose:
                outcome = f"saved as {self._last_saved}" if is_kept else f"not in the top {self.save_top_k}"
                trainer.print(f"Step {trainer.global_step}: {self.monitor} is {score:.5g}, {outcome}.")

    def _score(self, trainer: Trainer, monitor: str) -> Tensor | None:
        score = monitoring.read_score(trainer, monitor)
        if score is None and monitor in ("epoch", "step"):
            return torch.tensor(self._metrics(trainer)[monitor])
        if score is None and self._has_validated:
            raise MisconfigurationException(monitoring.not_logged(self, monitor, trainer))
        if score is None:
            warnings.warn(monitoring.not_logged(self, monitor, trainer), stacklevel=1)
        return monitoring.worst_score(self.mode) if score is not None and score.isnan() else score

    def _ranked(self, scores: dict[str, Tensor]) -> tuple[str, str]:
        """The best path and the worst. Among equals, each is the oldest."""
        lowest, highest = (choose(scores, key=lambda path: float(scores[path])) for choose in (min, max))
        return (lowest, highest) if self.mode == "min" else (highest, lowest)

    def _save_among_best(self, trainer: Trainer, score: Tensor, displaced: str) -> None:
        path = self._free_path(trainer, reusable=displaced)
        scores = {kept: value for kept, value in self.best_k_models.items() if kept != displaced} | {path: score}
        best, worst = self._ranked(scores)
        state: dict[str, Any] = {"best_k_models": scores, "best_model_path": best, "best_model_score": scores[best]}
        if len(scores) == (len(self.best_k_models) + 1 if self.save_top_k == -1 else self.save_top_k):
            state |= {"kth_best_model_path": worst, "kth_value": scores[worst]}
        self._replace(trainer, path, displaced, current_score=score, **state)

    def _save_last(self, trainer: Trainer) -> None:
        if not self.save_last:
            return
        previous = self.last_model_path
        path = self._free_path(trainer, self.CHECKPOINT_NAME_LAST, reusable=previous)
        if self.save_last == "link" and self._last_saved not in ("", previous):
            if trainer.is_global_zero:
                link_checkpoint(Path(self._last_saved), Path(path))
            self.last_model_path = path
            self._remove_if_ours(trainer, previous, path)
        else:
            self._replace(trainer, path, previous, last_model_path=path)

    def mark_job_done(self, trainer: Trainer) -> None:
        """Bring `last.ckpt` up to the end of `fit`, or a job that is started again would repeat the steps since."""
        is_current = self.save_last and self.every_n_epochs and self._has_saved_these_weights(trainer)
        if self.last_model_path and not is_current:
            self.save_for_resuming(trainer)

    def save_for_resuming(self, trainer: Trainer) -> str:
        """Write a full `last.ckpt`, whatever the settings say, and return its path."""
        previous, weights_only = self.last_model_path, self.save_weights_only
        path = self._free_path(trainer, self.CHECKPOINT_NAME_LAST, reusable=previous)
        self.save_weights_only = False
        try:  # The file does not count as a save, since an uninterrupted run would not have made it.
            self._replace(trainer, path, previous, counts=False, last_model_path=path)
        finally:
            self.save_weights_only = weights_only
        return path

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
            self._save_last(trainer)  # The link may lead to the file that is about to go.
        self._remove_if_ours(trainer, displaced, path)

    def _just_saved(self, trainer: Trainer, path: str) -> dict[str, Any]:
        batches = session_of(trainer).position.total_batches
        return {"_last_global_step_saved": trainer.global_step, "_saved_after": batches, "_last_saved": path}

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        trainer.save_checkpoint(filepath, self.save_weights_only)
        vars(self).update(self._just_saved(trainer, filepath))
        for logger in trainer.loggers:
            session_of(trainer).loggers.call(logger, "after_save_checkpoint", self)

    def _remove_if_ours(self, trainer: Trainer, path: str, successor: str) -> None:
        """Never the file that the run resumed from, nor one outside `dirpath`: a checkpoint can name any path."""
        if not path or path == successor or not Path(path).parent.resolve().is_relative_to(self._folder().resolve()):
            return
        if trainer.ckpt_path is None or Path(path).resolve() != Path(trainer.ckpt_path).resolve():
            self._remove_checkpoint(trainer, path)

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        if trainer.is_global_zero:
            Path(filepath).unlink(missing_ok=True)

    def _metrics(self, trainer: Trainer) -> dict[str, Any]:
        metrics: dict[str, Any] = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        metrics |= trainer.callback_metrics
        return metrics | {name: int(metrics[name]) for name in ("epoch", "step")}

    def _free_path(self, trainer: Trainer, template: str | None = None, reusable: str = "") -> str:
        metrics = self._metrics(trainer)
        versions = itertools.chain([None], itertools.count(self.STARTING_VERSION))
        paths = (self.format_checkpoint_name(metrics, template, version) for version in versions)
        free = next(
            path
            for path in paths
            if path == reusable
            or not (self._enable_version_counter and os.path.exists(path))
            or (template is None and _was_saved_by_lost_run(trainer, path))
        )
        return session_of(trainer).ranks.from_first("naming a checkpoint", free)

    def _folder(self) -> Path:
        return Path(self.dirpath or "")

    def last_checkpoints(self) -> list[Path]:
        """Every `last.ckpt`, with or without a version, that this or an earlier run left in `dirpath`."""
        parts = re.split(r"\{.*?\}", self.CHECKPOINT_NAME_LAST)
        version = rf"({re.escape(self.CHECKPOINT_JOIN_CHAR)}v\d+)?"
        pattern = ".*".join(map(re.escape, parts)) + version + re.escape(self.FILE_EXTENSION)
        return [path for path in self._folder().glob("*") if re.fullmatch(pattern, path.name) and path.is_file()]


def _was_saved_by_lost_run(trainer: Trainer, path: str) -> bool:
    """A job that was killed does the steps after `last.ckpt` again, and should not end with two files for each."""
    if trainer.ckpt_path is None or trainer.lightning_module is None or not trainer.is_global_zero:
        return False
    try:
        earlier = read_checkpoint(Path(path), weights_only=True)
    except (CheckpointError, OSError):
        return False
    then, now = earlier["state_dict"], trainer.lightning_module.state_dict()
    if earlier.get("global_step") != trainer.global_step or then.keys() != now.keys():
        return False
    return all(torch.equal(then[name], each.cpu()) for name, each in now.items() if type(each) is Tensor)

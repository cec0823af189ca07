"""Decides when `fit` saves a checkpoint."""

from __future__ import annotations

import os
import time
import warnings
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from reference_trainer._base import paths
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.paths import PathLike, location
from reference_trainer._base.position import Phase
from reference_trainer._checkpoint_io.folders import is_checkpoint
from reference_trainer.callbacks import monitoring
from reference_trainer.callbacks.callback import KeepsResumeState
from reference_trainer.callbacks.checkpoint_files import Candidates, moment_of
from reference_trainer.callbacks.checkpoint_names import fill_template, moved_to
from reference_trainer.callbacks.checkpoint_ranking import CheckpointRanking
from reference_trainer.loggers.folder import version_folder
from reference_trainer.module import Module, session_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

_RANKING = ("best_model_score", "best_k_models", "kth_best_model_path", "kth_value", "last_model_path")
_RHYTHM = {
    "last_saved": "_last_checkpoint_saved",
    "last_global_step_saved": "_last_global_step_saved",
    "saved_after": "_saved_after",
    "triggered_at": "_triggered_at",
    "waiting_since": "_waiting_since",
    "has_validated": "_has_validated",
    "last_written_at": "_last_written_at",
}
"""The attributes that tell a resumed run which saves have been made and which are to come, by their key in a file."""
_MOST_TENSOR_SCORES = 10
"""A longer ranking is saved as numbers. Every file holds all of it, and each tensor would be a record of its own."""


class ModelCheckpoint(CheckpointRanking, KeepsResumeState):
    """Keeps the `save_top_k` checkpoints with the best `monitor` or, without one, the latest.

    Args:
        dirpath: A path or a URL. By default `checkpoints` in the first logger's folder, or in `default_root_dir`.
        filename: A template over `epoch`, `step` and logged names, as in `"{epoch}-{val_loss:.2f}"`.
        save_last: Write `last.ckpt` too, whenever a save is due, also if the score is too poor for a file of its own.
            With `"link"`, it is a link to that file where there is one. By default, only under `ckpt_path="last"`.
        save_top_k: -1 keeps all, and 0 none.
        save_on_exception: Also save when an exception ends `fit`.
        auto_insert_metric_name: Write `epoch=3` for `{epoch}`, not just `3`.
        every_n_train_steps, train_time_interval, every_n_epochs: When to save. Give at most one.
        save_on_train_epoch_end: Save there, or after each validation. By default, the former unless validation has a
            rhythm of its own.
        enable_version_counter: Add `-v1`, `-v2` and so on to a name that is taken, instead of replacing the file.
    """

    _timer_started = 0.0
    _triggered_at = 0
    """The latest step at which `every_n_train_steps` was due. Under accumulation, a step lasts several batches."""
    _has_default_dirpath = False
    _state_from_elsewhere: dict[str, Any] | None = None
    """A checkpoint's state that is about another folder, until it is known what to make of it."""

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
        super().__init__()
        folder = location(dirpath, "dirpath") if dirpath else None
        self.dirpath = os.path.realpath(folder) if isinstance(folder, Path) else folder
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
        self.best_k_models = {}
        self.kth_value = monitoring.worst_score(mode)

    @property
    def every_n_epochs(self) -> int:
        return self._every_n_epochs

    @every_n_epochs.setter
    def every_n_epochs(self, epochs: int) -> None:
        self._every_n_epochs = epochs

    def _check_settings(self) -> None:
        interval = self._train_time_interval
        triggers = (self.every_n_epochs, self._every_n_train_steps, interval is not None)
        if not isinstance(self.save_top_k, int) or self.save_top_k < -1:
            problem = f"`save_top_k` must be a whole number from -1 up, not {self.save_top_k!r}"
        elif self.monitor is None and self.save_top_k > 1:
            problem = f"`save_top_k={self.save_top_k}` needs a `monitor` to rank by"
        elif self.save_last not in (None, False, True, "link"):
            problem = f'`save_last` must be `True`, `False` or "link", not {self.save_last!r}'
        elif not all(isinstance(trigger, int) and trigger >= 0 for trigger in triggers):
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
        state = {name: getattr(self, name) for name in names}
        if len(self.best_k_models) > _MOST_TENSOR_SCORES:
            state["best_k_models"] = self._as_numbers(self.best_k_models)
        return state

    def resume_state(self) -> dict[str, Any]:
        return {"dirpath": self.dirpath} | {key: getattr(self, name) for key, name in _RHYTHM.items()}

    def load_resume_state(self, state: dict[str, Any]) -> None:
        rhythm = {name: state[key] for key, name in _RHYTHM.items() if key in state}
        if state["dirpath"] == self.dirpath:
            vars(self).update(rhythm)
        elif self._state_from_elsewhere is not None:
            self._state_from_elsewhere |= rhythm

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_model_path = state_dict["best_model_path"]
        ranking = {name: state_dict[name] for name in _RANKING if name in state_dict}
        dtype = getattr(ranking.get("best_model_score"), "dtype", None)
        if scores := ranking.get("best_k_models"):
            ranking["best_k_models"] = {
                path: score if isinstance(score, Tensor) else torch.tensor(score, dtype=dtype)
                for path, score in scores.items()
            }
        if state_dict.get("dirpath") == self.dirpath:
            vars(self).update(ranking)
        elif state_dict.get("dirpath"):
            self._state_from_elsewhere = {name: state_dict[name] for name in ("dirpath", "best_model_path")} | ranking

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._has_default_dirpath |= not self.dirpath
        self.dirpath = session_of(trainer).ranks.from_first(
            "choosing `dirpath`", self.dirpath or self._default_dir(trainer)
        )
        self._has_validated = False  # What an earlier call logged is gone.
        self._state_from_elsewhere = None

    def _default_dir(self, trainer: Trainer) -> str:
        folders = [trainer.default_root_dir]
        if (logger := trainer.logger) is not None:
            version = "" if logger.version is None else version_folder(logger.version)
            folders = [logger.save_dir or trainer.default_root_dir, logger.name or "", version]
        return os.path.join(*folders, "checkpoints")

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if self._state_from_elsewhere is not None:
            state = self._state_from_elsewhere
            self._state_from_elsewhere = None
            usable = self._usable_part(state, trainer) if trainer.is_global_zero else {}
            vars(self).update(session_of(trainer).ranks.from_first("taking up a ranking", usable))
        if self.save_last == "link" and not self.last_model_path and Path(trainer.ckpt_path or "").is_symlink():
            # The file that it leads to was saved before the link existed, and so does not name it.
            self.last_model_path = next(
                (str(path) for path in self.last_checkpoints() if str(path) == trainer.ckpt_path), ""
            )

    def _usable_part(self, state: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
        """Return the attributes to take on from a checkpoint that was saved under another `dirpath`."""
        earlier = state.pop("dirpath")
        ranked = state.get("best_k_models", {})
        if paths.is_inside(trainer.ckpt_path or "", self.dirpath or ""):
            moved = moved_to(self.dirpath or "", earlier, state)
            if all(map(is_checkpoint, moved.get("best_k_models", ()))):
                return moved
        if not ranked:
            return {}
        if self._has_default_dirpath and all(map(is_checkpoint, ranked)):
            # The run goes on in a new version's folder. Its earlier files stay in the ranking, and are never deleted.
            return {name: state[name] for name in _RANKING if name in state and name != "last_model_path"}
        warnings.warn(
            f"`ModelCheckpoint` ranks {self.monitor!r} afresh in {self.dirpath}. To go on from the best so far, "
            f"pass `dirpath={earlier!r}`.",
            stacklevel=1,
        )
        return {}

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._timer_started = time.monotonic()
        if self.every_n_epochs and not (self._should_save_on_train_epoch_end(trainer) or trainer.enable_validation):
            warnings.warn(
                "`ModelCheckpoint` saves after validation, but there is none. Pass `save_on_train_epoch_end=True`.",
                stacklevel=1,
            )

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._train_time_interval is not None:
            due = time.monotonic() - self._timer_started >= self._train_time_interval.total_seconds()
            due = session_of(trainer).ranks.on_any("a look at the clock", due)
        else:
            due = self._is_step_due(trainer)
        if due and not self._should_skip_saving_checkpoint(trainer):
            candidates = self._monitor_candidates(trainer)
            self._triggered_at = trainer.global_step
            if self._lacks_current_score(trainer, candidates) and session_of(trainer).validation_schedule.is_due():
                self._wait_for_score(trainer)
            else:
                self._save_or_wait(trainer, candidates)
            self._timer_started = time.monotonic()

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._has_validated |= not trainer.sanity_checking
        self._save_if_due(trainer, for_epoch=not self._should_save_on_train_epoch_end(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        # A window that the data cuts short is stepped after its last batch's hooks.
        if (
            trainer.accumulate_grad_batches > 1
            and self._is_step_due(trainer)
            and not self._should_skip_saving_checkpoint(trainer)
        ):
            self._triggered_at = trainer.global_step
            self._save_or_wait(trainer, self._monitor_candidates(trainer))
        self._save_if_due(trainer, for_epoch=self._should_save_on_train_epoch_end(trainer))

    def _is_step_due(self, trainer: Trainer) -> bool:
        step = trainer.global_step
        every = self._every_n_train_steps
        return every > 0 and step % every == 0 and step != self._triggered_at

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if not monitoring.is_real_fit(trainer):
            return
        candidates = self._monitor_candidates(trainer)
        if self._last_written_at is None or self._last_written_at[:2] != moment_of(trainer)[:2]:
            self._save_last_checkpoint(trainer, candidates)
        has_ranked_nothing = self.monitor is not None and self.save_top_k != 0 and not self._last_checkpoint_saved
        if has_ranked_nothing and not (self.last_model_path or self.save_last is False) and trainer.global_step:
            self._write_full_last(trainer)  # Or the run would end without a file.
        if self._waiting_since is not None and self.monitor not in candidates:
            warnings.warn(monitoring.not_logged(self, self.monitor, trainer), stacklevel=1)
        elif self._waiting_since is not None:
            self._warn_of_stale_score("The latest weights are not ranked")
        self._waiting_since = None

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        if self._should_save_on_exception(trainer):
            candidates = self._monitor_candidates(trainer)
            self._save_checkpoint(trainer, self._get_metric_interpolated_filepath_name(candidates, trainer))
            self._save_last_checkpoint(trainer, candidates)

    def save_final_weights(self, trainer: Trainer, *, needs_file: bool = False) -> bool:
        """Write the files that stand for the latest weights, which a callback has replaced after the last step.

        Ranked files keep the weights that were measured. With `needs_file`, `last.ckpt` is written unasked.
        Returns whether anything was written.
        """
        if not monitoring.is_real_fit(trainer):
            return False
        candidates = self._monitor_candidates(trainer)
        keeps_latest = self.monitor is None and self.save_top_k != 0
        if keeps_latest and self.best_model_path and self._has_saved_these_weights(trainer):
            self._save_checkpoint(trainer, self.best_model_path)
        elif keeps_latest:
            self._save_topk_checkpoint(trainer, candidates)
        if keeps_latest:
            self._save_last_checkpoint(trainer, candidates)
        elif self.save_last:  # There is no file to link to.
            self._write_last(trainer, self._last_path(trainer, candidates))
        elif needs_file or self._keeps_last_unasked:
            self._write_full_last(trainer)
        else:
            return False
        return True

    def mark_job_done(self, trainer: Trainer) -> None:
        """Bring `last.ckpt` up to the end of `fit`, or a job that is started again would repeat the steps since."""
        has_trained = session_of(trainer).position.phase is Phase.EPOCH_ENDED
        is_current = self._last_written_at == moment_of(trainer) and not (self.save_last and self.save_weights_only)
        if self.last_model_path and has_trained and not is_current:
            self.save_for_resuming(trainer)
        elif not self.last_model_path and (self.save_last or self._keeps_last_unasked) and trainer.global_step:
            self.save_for_resuming(trainer)  # An earlier attempt died between its only ranked file and this one.

    def _should_skip_saving_checkpoint(self, trainer: Trainer) -> bool:
        return not monitoring.is_real_fit(trainer) or self._has_saved_these_weights(trainer)

    def _should_save_on_exception(self, trainer: Trainer) -> bool:
        return self.save_on_exception and monitoring.is_real_fit(trainer) and not self._has_saved_these_weights(trainer)

    def _should_save_on_train_epoch_end(self, trainer: Trainer) -> bool:
        if self._save_on_train_epoch_end is not None:
            return self._save_on_train_epoch_end
        has_validation = trainer.enable_validation and any(trainer.num_val_batches or [1])
        return not has_validation or monitoring.validates_once_an_epoch(trainer)

    def _has_saved_these_weights(self, trainer: Trainer) -> bool:
        if trainer.lightning_module is not None and not trainer.lightning_module.automatic_optimization:
            # It may step in ways that are not counted.
            return session_of(trainer).position.total_batches == self._saved_after
        return trainer.global_step == self._last_global_step_saved

    def _save_or_wait(self, trainer: Trainer, candidates: Candidates) -> None:
        """Save now, unless the file is to be ranked and `monitor` has not been logged.

        Between epochs' ends, a `monitor` that has not been logged may be still to come.
        """
        ranks = session_of(trainer).ranks
        is_ranked = self.monitor is not None and self.save_top_k != 0
        if is_ranked and not ranks.from_first(f"a search for {self.monitor!r}", self.monitor in candidates):
            self._wait_for_score(trainer)
        else:
            self._save_topk_checkpoint(trainer, candidates)
        self._save_last_checkpoint(trainer, candidates)

    def _save_if_due(self, trainer: Trainer, *, for_epoch: bool) -> None:
        """Make the save that has waited for a current score, or else the epoch's own if `for_epoch` allows it.

        This follows a validation or an epoch, which may have brought that score.
        """
        if not monitoring.is_real_fit(trainer):
            return
        candidates = self._monitor_candidates(trainer)
        batches = session_of(trainer).position.total_batches
        if self._waiting_since is not None and not self._lacks_current_score(trainer, candidates):
            if self._waiting_since < batches:
                self._warn_of_stale_score("The weights were ranked later, once it was current")
            self._waiting_since = None
            self._save_topk_checkpoint(trainer, candidates)
            self._save_last_checkpoint(trainer, candidates)
        elif self._waiting_since == batches and trainer.validating and not self.every_n_epochs:
            self._save_or_wait(trainer, candidates)  # The validation has not brought it.
        elif for_epoch and not self._should_skip_saving_checkpoint(trainer):
            is_due = self.every_n_epochs > 0 and (trainer.current_epoch + 1) % self.every_n_epochs == 0
            if is_due:
                self._save_topk_checkpoint(trainer, candidates)
            has_no_trigger = not (self.every_n_epochs or self._every_n_train_steps or self._train_time_interval)
            if is_due or has_no_trigger:
                self._save_last_checkpoint(trainer, candidates)

    def __getstate__(self) -> dict[str, Any]:
        """Libraries pickle their callbacks, and Lightning's class may be the one that is given this state."""
        names = ("_last_global_step_saved", "_last_checkpoint_saved")
        lightnings = {"_defer_save_until_validation": False, **{name: getattr(self, name) for name in names}}
        return super().__getstate__() | lightnings

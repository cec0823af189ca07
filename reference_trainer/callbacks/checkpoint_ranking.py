"""The part of `ModelCheckpoint` that decides which files are the best, by values measured on their own weights."""

from __future__ import annotations

import operator
import os
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from reference_trainer._base import paths, urls
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._checkpoint_io.hparams_file import write_hparams
from reference_trainer.callbacks import monitoring
from reference_trainer.callbacks.checkpoint_files import Candidates, CheckpointFiles
from reference_trainer.module import session_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


class CheckpointRanking(CheckpointFiles):
    """Keeps the `save_top_k` best files."""

    monitor: str | None
    mode: str
    verbose: bool
    best_model_path: str
    best_k_models: dict[str, Tensor]
    _every_n_epochs: int
    _waiting_since: int | None = None
    """Set, to the number of training batches so far, while a save waits for a current value of `monitor`."""
    _has_validated = False
    _scores_read: tuple[list[Tensor], list[float]] = ([], [])

    def check_monitor_top_k(self, trainer: Trainer, current: Tensor | None = None) -> bool:
        """Whether a file with that score would be kept."""
        if current is None:
            return False
        worst = self._displaced()
        return not worst or monitoring.beats(self.mode, current, self.best_k_models[worst])

    def to_yaml(self, filepath: paths.PathLike | None = None) -> None:
        """Write the kept files' scores, by default to `best_k_models.yaml` in `dirpath`."""
        target = paths.location(filepath or os.path.join(self.dirpath or "", "best_k_models.yaml"), "filepath")
        scores = {path: float(score) for path, score in self.best_k_models.items()}
        if isinstance(target, Path):
            write_hparams(scores, target)
            return
        with tempfile.TemporaryDirectory() as folder:
            write_hparams(scores, staged := Path(folder, "scores.yaml"))
            urls.upload(staged, target)

    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: Candidates) -> None:
        if self.save_top_k == 0:
            self._waiting_since = None
        elif self.monitor is None:
            self._save_none_monitor_checkpoint(trainer, monitor_candidates)
        else:
            self._save_monitor_checkpoint(trainer, monitor_candidates)

    def _save_none_monitor_checkpoint(self, trainer: Trainer, monitor_candidates: Candidates) -> None:
        previous = self.best_model_path
        path = self._get_metric_interpolated_filepath_name(monitor_candidates, trainer, previous)
        self._replace(trainer, path, previous if self.save_top_k == 1 else "", best_model_path=path)

    def _save_monitor_checkpoint(self, trainer: Trainer, monitor_candidates: Candidates) -> None:
        """Save if the score earns a place. With a stale score, wait for a current one, unless all files are kept."""
        assert self.monitor is not None
        if (score := self._score(trainer, monitor_candidates.get(self.monitor))) is None:
            return
        is_kept = self.check_monitor_top_k(trainer, score)
        if not self._lacks_current_score(trainer, monitor_candidates):
            self._waiting_since = None
        elif self.save_top_k == -1:  # Every file is wanted, but this one must not pass for the best.
            self._warn_of_stale_score("The file is kept, and ranked last")
            score = monitoring.worst_score(self.mode)
        else:
            if is_kept or not self._every_n_epochs:
                self._wait_for_score(trainer)
            return
        monitoring.warn_if_from_earlier_step(self, self.monitor, trainer)
        if is_kept:
            self._update_best_and_save(score, trainer, monitor_candidates)
        if self.verbose:
            outcome = f"saved as {self._last_checkpoint_saved}" if is_kept else f"not in the top {self.save_top_k}"
            trainer.print(f"Step {trainer.global_step}: {self.monitor} is {score:.5g}, {outcome}.")

    def _update_best_and_save(self, current: Tensor, trainer: Trainer, monitor_candidates: Candidates) -> None:
        """Save with the new file in the ranking. If that is full, the file takes the worst one's place."""
        displaced = self._displaced()
        path = self._get_metric_interpolated_filepath_name(monitor_candidates, trainer, displaced or None)
        scores = dict(self.best_k_models)
        scores.pop(displaced, None)
        scores[path] = current
        best, worst = self._ranked(scores)
        state: dict[str, Any] = {"best_k_models": scores, "best_model_path": best, "best_model_score": scores[best]}
        capacity = len(self.best_k_models) + 1 if self.save_top_k == -1 else self.save_top_k
        if len(scores) == capacity:
            state |= {"kth_best_model_path": worst, "kth_value": scores[worst]}
        self._replace(trainer, path, displaced, current_score=current, **state)

    def _score(self, trainer: Trainer, value: Tensor | None) -> Tensor | None:
        """Return the score to rank by, with the worst possible in place of a NaN, or `None` if it was not logged.

        It is the first rank's, so that all act alike on a value that was logged without `sync_dist`.
        """
        own = None if value is None else torch.as_tensor(value).detach().squeeze().to("cpu", copy=True)
        score = session_of(trainer).ranks.from_first(f"a check of {self.monitor!r}", own)
        if score is None and self._has_validated:
            raise MisconfigurationException(monitoring.not_logged(self, self.monitor, trainer))
        if score is None:
            warnings.warn(monitoring.not_logged(self, self.monitor, trainer), stacklevel=1)
        return monitoring.worst_score(self.mode) if score is not None and score.isnan() else score

    def _displaced(self) -> str:
        """The file that one more would push out, if any."""
        return self._ranked(self.best_k_models)[1] if 0 < self.save_top_k <= len(self.best_k_models) else ""

    def _ranked(self, scores: dict[str, Tensor]) -> tuple[str, str]:
        """The best path and the worst. Among equals, each is the oldest."""
        numbers = self._as_numbers(scores)
        lowest = min(numbers, key=numbers.__getitem__)
        highest = max(numbers, key=numbers.__getitem__)
        return (lowest, highest) if self.mode == "min" else (highest, lowest)

    def _as_numbers(self, scores: dict[str, Tensor]) -> dict[str, float]:
        """Return the scores as floats.

        Reading a tensor is slow, and each save needs every score twice. So those that are still there are kept.
        """
        read, numbers = self._scores_read
        values = list(scores.values())
        if len(read) > len(values) or not all(map(operator.is_, read, values)):
            numbers = []
        numbers = numbers + [float(score) for score in values[len(numbers) :]]
        self._scores_read = (values, numbers)
        return dict(zip(scores, numbers, strict=True))

    def _lacks_current_score(self, trainer: Trainer, candidates: Candidates) -> bool:
        """Whether `monitor` is missing on the first rank, or was measured before the latest training steps."""
        if self.monitor is None:
            return False
        lacks = self.monitor not in candidates or monitoring.is_stale(trainer, self.monitor)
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

"""The training loader across epochs: when it is loaded, started and caught up with a checkpoint."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING

from reference_trainer.data.combined import END, CombinedLoader
from reference_trainer.data.feed import Feed
from reference_trainer.data.fetcher import DataFetcher
from reference_trainer.errors import MisconfigurationException
from reference_trainer.signatures import takes_dataloader_iter

if TYPE_CHECKING:
    from reference_trainer.run import Run


class TrainingData:
    def __init__(self, run: Run) -> None:
        self.fetcher: DataFetcher | None = None
        """Set while a pass is under way."""
        self.count: float = math.inf
        self.validation_interval: float = math.inf
        """In batches; infinite for once, at the end of the epoch."""
        self._run = run
        self._trainer = run.trainer
        self._feed: Feed | None = None
        self._loaded_at: int | None = None

    @property
    def self_fed(self) -> bool:
        return takes_dataloader_iter(self._run.module.training_step)

    def load_once(self) -> None:
        if self._feed is None:
            self.load()

    def load(self) -> None:
        """Get the loader if it is missing or due a reload, and plan this epoch."""
        trainer = self._trainer
        if self._feed is None or self._run.reload_due(self._loaded_at):
            loader = self._run.request_loader("train", "max_size_cycle")
            if isinstance(loader, CombinedLoader) and loader.mode == "sequential":
                raise MisconfigurationException(
                    'Training does not support `CombinedLoader(mode="sequential")`. Use another mode.'
                )
            self._feed = Feed(trainer, loader, "limit_train_batches", self_fed=self.self_fed)
            self._loaded_at = trainer.current_epoch
        self._feed.set_epoch(trainer.current_epoch)
        self.count = self._feed.count()
        trainer._batch_counts["train"] = [self.count]
        if self.count == 0:
            raise self._no_batches()
        self.validation_interval = self._validation_interval()

    def start(self) -> None:
        assert self._feed is not None
        self.fetcher = self._feed.start(
            self.count, "[TrainingEpochLoop].train_dataloader_iter", "[TrainingEpochLoop].train_dataloader_next"
        )

    def catch_up(self) -> None:
        """Pass over the batches that a resumed epoch has had, and keep the lookahead short of `max_steps`."""
        trainer, progress, fetcher = self._trainer, self._trainer._progress, self.fetcher
        assert fetcher is not None
        into_window = progress.batches % trainer.accumulate_grad_batches
        if trainer.max_steps >= 0 and self._run.module.automatic_optimization:
            steps_left = trainer.max_steps - progress.global_step
            fetcher._horizon = progress.batches - into_window + steps_left * trainer.accumulate_grad_batches
        if progress.last_batch or not progress.pulled:
            return
        lost = f" The gradients of the last {into_window} were not saved." if into_window else ""
        warnings.warn(
            f"Resuming inside an epoch skips the loader's first {progress.pulled} batches. If the loader shuffles, "
            f"they are not the ones that were trained on.{lost}",
            stacklevel=1,
        )
        for _ in range(progress.pulled):
            if fetcher._next_or_end() is END:
                break

    def stop(self) -> None:
        if self.fetcher is not None:
            self.fetcher._release()
            self.fetcher = None

    def require_batches(self) -> None:
        """Refuse an epoch whose loader ended without giving anything."""
        if self.fetcher is not None and self.fetcher.done and not self.fetcher.fetched:
            raise self._no_batches()

    def _no_batches(self) -> MisconfigurationException:
        return MisconfigurationException(
            f"The training loader gave no batches in epoch {self._trainer.current_epoch}. It is empty (see "
            "`drop_last`), or it is a generator that is spent: pass something that can be iterated again."
        )

    def _validation_interval(self) -> float:
        trainer = self._trainer
        interval = trainer.val_check_interval
        if not trainer.enable_validation or (isinstance(interval, float) and interval == 1):
            return math.inf
        if isinstance(interval, int):
            if interval > self.count and trainer.check_val_every_n_epoch is not None:
                raise MisconfigurationException(
                    f"`val_check_interval={interval}` is more than the {self.count} batches of an epoch. Lower it, "
                    "or set `check_val_every_n_epoch=None` to count batches across epochs."
                )
            return interval
        if self.count == math.inf:
            raise MisconfigurationException(
                f"`val_check_interval={interval}` is a fraction, but the training loader has no length. "
                "Give a number of batches."
            )
        return max(1, int(self.count * interval))

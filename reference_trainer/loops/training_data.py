"""The training loader across epochs: when it is loaded, started and caught up with a checkpoint."""

from __future__ import annotations

import math
import warnings
from datetime import timedelta
from typing import TYPE_CHECKING

from reference_trainer.data.combined import END, CombinedLoader, CombinedPass, length_of
from reference_trainer.data.feed import Feed
from reference_trainer.data.fetcher import DataFetcher
from reference_trainer.data.loader_state import is_stateful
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
        self.sized = False
        self._run = run
        self._trainer = run.trainer
        self._feed: Feed | None = None

    @property
    def self_fed(self) -> bool:
        return takes_dataloader_iter(self._run.module.training_step)

    def load_once(self) -> None:
        if self._feed is None:
            self.load()

    def forget(self) -> None:
        """Make the next `load` ask for the loader again."""
        self._feed = None

    def load(self) -> None:
        """Get the loader if it is missing or due a reload, and plan this epoch."""
        trainer = self._trainer
        reload_due = self._run.reload_due("train")
        if self._feed is None or reload_due:
            loader = self._run.request_loader("train", "max_size_cycle")
            if isinstance(loader, CombinedLoader) and loader.mode == "sequential":
                raise MisconfigurationException(
                    'Training does not support `CombinedLoader(mode="sequential")`. Use another mode.'
                )
            if is_stateful(loader) and not isinstance(loader, CombinedLoader):
                loader = CombinedLoader(loader)  # Gives the same batches, and state is then handled in one way.
            self.sized = length_of(loader) is not None
            self._feed = Feed(trainer, loader, "limit_train_batches", self_fed=self.self_fed)
        if reload_due:
            trainer._progress.loaded_at["train"] = trainer.current_epoch
        self._feed.set_epoch(trainer.current_epoch)
        self.count = self._feed.count()
        trainer._batch_counts["train"] = [self.count]
        if self.count == 0:
            raise self._no_batches()
        self.validation_interval = self._validation_interval()

    def start(self) -> None:
        assert self._feed is not None
        state = self._trainer._loader_state
        state.begin_pass(self._feed.loader)
        row = "[TrainingEpochLoop].train_dataloader"
        self.fetcher = self._feed.start(
            self.count, f"{row}_iter", f"{row}_next", state.pull if state.stateful else next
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
        if into_window:
            warnings.warn(
                f"Resuming inside an accumulation window loses the gradients of its first {into_window} batches.",
                stacklevel=1,
            )
        restored = trainer._loader_state.restored or ()
        if len(restored) < len(fetcher.loader_iters):
            warnings.warn(
                f"Resuming inside an epoch skips the loader's first {progress.pulled} batches. If the loader "
                "shuffles, they are not the ones that were trained on. Give it `state_dict` and `load_state_dict`.",
                stacklevel=1,
            )
        if restored:
            assert isinstance(fetcher._iterator, CombinedPass)
            trainer._loader_state.catch_up(fetcher._iterator)
            fetcher.fetched = progress.pulled
            return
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
        if not trainer.enable_validation or isinstance(interval, timedelta):
            return math.inf
        if isinstance(interval, float) and interval == 1:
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

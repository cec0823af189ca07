"""The training loader across epochs: when it is loaded, started and caught up with a checkpoint."""

from __future__ import annotations

import math
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

from torch.utils.data import DataLoader, IterableDataset

from reference_trainer._base.errors import MisconfigurationException, warn_inexact
from reference_trainer._data.combined import CombinedLoader, CombinedPass, length_of
from reference_trainer._data.feed import Feed
from reference_trainer._data.fetcher import DataFetcher
from reference_trainer._dispatch.signatures import takes_dataloader_iter
from reference_trainer._resume.loader_state import is_stateful
from reference_trainer._resume.shuffle_state import members_of
from reference_trainer._resume.streaming_libraries import starts_each_pass_afresh

if TYPE_CHECKING:
    from reference_trainer.trainer.entry_point import Run

_GIVE_STATE = "Give it `state_dict` and `load_state_dict`"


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
        reload_due = self._run.sources.reload_due("train")
        if self._feed is None or reload_due:
            loader = self._run.sources.request("train", "max_size_cycle")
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
        if self._run.agreement is not None:
            self.count = self._run.agreement.common_count(self.count)
        trainer._batch_counts["train"] = [self.count]
        if self.count == 0:
            raise self._no_batches()
        self.validation_interval = self._validation_interval()

    def start(self) -> None:
        assert self._feed is not None
        state, bookmarks = self._trainer._loader_state, self._trainer._bookmarks
        with bookmarks.aside():
            state.begin_pass(self._feed.loader)
        if bookmarks.saved is not None:
            self._recall_earlier_passes()
        row, pull = "[TrainingEpochLoop].train_dataloader", state.pull if state.stateful else next
        with bookmarks.at("iter"):
            self.fetcher = self._feed.start(self.count, f"{row}_iter", f"{row}_next", pull)
        bookmarks.follow(self.fetcher, self._trainer._progress)

    def _recall_earlier_passes(self) -> None:
        """Put each loader where the passes before the checkpoint had left it, or say why that cannot be done."""
        assert self._feed is not None
        trainer, bookmarks = self._trainer, self._trainer._bookmarks
        between_passes, live = not bookmarks.owes("iter"), bookmarks.had_live_workers("train")
        for index, loader in enumerate(members_of(self._feed.loader)):
            has_state = index in (trainer._loader_state.restored or ())
            was_live = any(loader is each for each in live)
            if (between_passes and starts_each_pass_afresh(loader)) if has_state else was_live:
                bookmarks.start_again([loader])
                trainer._loader_state.before_restart(index)
            elif has_state and between_passes and (length := length_of(loader)) and self.count % length:
                warn_inexact("the last epoch ended partway through a loader, which goes on from its `state_dict`")
            if was_live or (has_state and not between_passes and getattr(loader, "num_workers", 0) > 0):
                warn_inexact(
                    "the random state inside persistent workers, and those of a loader with `state_dict`, is not "
                    "saved. That matters only if the dataset draws random numbers"
                )
            if not has_state and isinstance(loader, Iterator) and trainer.current_epoch:
                warn_inexact(f"a training loader is an iterator, which earlier epochs had moved on. {_GIVE_STATE}")
            may_hide_state = isinstance(loader, DataLoader) and not has_state and trainer.current_epoch
            if may_hide_state and not trainer._progress.pulled and bookmarks.has_hidden_state(loader):
                warn_inexact(
                    "a sampler shuffles with state that is not saved. Keep its generator as an attribute, or seed "
                    "it in `set_epoch`"
                )

    def catch_up(self) -> None:
        """Pass over the batches that a resumed epoch has had, and keep the lookahead short of `max_steps`."""
        trainer, progress, fetcher = self._trainer, self._trainer._progress, self.fetcher
        assert fetcher is not None
        if trainer.max_steps >= 0 and self._run.module.automatic_optimization:
            window_start = progress.batches - progress.batches % trainer.accumulate_grad_batches
            steps_left = trainer.max_steps - progress.global_step
            fetcher._horizon = window_start + steps_left * trainer.accumulate_grad_batches
        if progress.pulled and not progress.last_batch:
            self._replay(fetcher)
        trainer._bookmarks.caught_up(replayed=progress.batches > 0)
        if self._run.agreement is not None and not self.self_fed and self._may_end_early():
            self._run.agreement.fetch_together(fetcher)

    def _may_end_early(self) -> bool:
        """A stream's length is at best a claim, and a signal can kill workers."""
        assert self._feed is not None
        return not self.sized or any(
            getattr(each, "num_workers", 0) or isinstance(getattr(each, "dataset", each), IterableDataset)
            for each in members_of(self._feed.loader)
        )

    def _replay(self, fetcher: DataFetcher) -> None:
        state, bookmarks, pulled = self._trainer._loader_state, self._trainer._bookmarks, self._trainer._progress.pulled
        if state.restored:
            assert isinstance(fetcher._iterator, CombinedPass)
            if len(state.restored) < len(fetcher.loader_iters):
                warn_inexact(f"only some of the loaders have state, and the others skip {pulled} batches")
            bookmarks.visit("pull.0")
            state.catch_up(fetcher._iterator, self._run._stop_if_signalled)
            fetcher.fetched = pulled
        else:
            for _ in range(pulled):
                self._run._stop_if_signalled()  # A replay can take hours.
                fetcher._next_or_end()
        if bookmarks.saved is None:
            return
        fetcher._look_ahead(len(bookmarks.saved["in_hand"]))
        if not bookmarks.replayed_alike():
            advice = "Its `state_dict` lacks something, such as a shuffle buffer" if state.restored else _GIVE_STATE
            warn_inexact(f"the training loader does not give the batches that it gave before. {advice}")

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

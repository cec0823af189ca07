"""The training loader across epochs: when it is loaded, and the pass that is under way."""

import math
from collections.abc import Callable

from torch.utils.data import IterableDataset

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.position import Position
from reference_trainer._base.ranks import OneRank
from reference_trainer._base.settings import Settings
from reference_trainer._data.combined import CombinedLoader, is_stateful, length_of, members_of
from reference_trainer._data.feed import Feed
from reference_trainer._data.fetch_chain import FetchChain
from reference_trainer._data.loader_pass import Pull, PullObserver
from reference_trainer._data.sources import LoaderSources, Request

_ROWS = ("[TrainingEpochLoop].train_dataloader_iter", "[TrainingEpochLoop].train_dataloader_next")


class TrainingData:
    """Holds the training loader, the number of batches in its epoch, and the open pass."""

    def __init__(
        self,
        sources: LoaderSources,
        settings: Settings,
        position: Position,
        ranks: OneRank,
        step_takes_iterator: Callable[[], bool],
    ) -> None:
        self.feed: Feed | None = None
        self.chain: FetchChain | None = None
        """Set while a pass is under way."""
        self.count = math.inf
        self.sized = False
        self.step_takes_iterator = step_takes_iterator
        self._sources = sources
        self._settings = settings
        self._position = position
        self._ranks = ranks

    def forget(self) -> None:
        """Make the next `load` ask for the loader again."""
        self.feed = None

    def load(self, request: Request) -> None:
        """Get the loader if it is missing or due a reload, and count this epoch's batches."""
        reload_due = self._sources.reload_due("train")
        if self.feed is None or reload_due or self._sources.is_outdated("train"):
            loader = request("train", "max_size_cycle")
            if isinstance(loader, CombinedLoader) and loader.mode == "sequential":
                raise MisconfigurationException(
                    'Training does not support `CombinedLoader(mode="sequential")`. Use another mode.'
                )
            if is_stateful(loader) and not isinstance(loader, CombinedLoader):
                loader = CombinedLoader(loader)  # Gives the same batches, and state is then handled in one way.
            self.sized = length_of(loader) is not None
            self.feed = Feed(self._settings, loader, "limit_train_batches", takes_iterator=self.step_takes_iterator())
        if reload_due:
            self._sources.note_reload("train")
        self.feed.set_epoch(self._position.epoch)
        self.count = self._ranks.common_count(self.feed.count())
        self._sources.note_counts("train", [self.count])
        if self.count == 0:
            raise self._no_batches()

    def start(self, pull: Pull, observer: PullObserver) -> FetchChain:
        assert self.feed is not None
        # A stream's length is at best a claim, and a signal can kill workers.
        may_end_early = not self.sized or any(
            getattr(loader, "num_workers", 0) or isinstance(getattr(loader, "dataset", loader), IterableDataset)
            for loader in members_of(self.feed.loader)
        )
        self.chain = self._sources.start(
            self.feed, self.count, _ROWS, pull=pull, observer=observer, ends_together=may_end_early
        )
        return self.chain

    def stop(self) -> None:
        if self.chain is not None:
            self._sources.stop(self.chain)
            self.chain = None

    def require_batches(self) -> None:
        """Refuse an epoch whose loader ended without giving anything."""
        if self.chain is not None and self.chain.batches.done and not self.chain.batches.fetched:
            raise self._no_batches()

    def _no_batches(self) -> MisconfigurationException:
        return MisconfigurationException(
            f"The training loader gave no batches in epoch {self._position.epoch}. It is empty (see "
            "`drop_last`), or it is a generator that is spent: pass something that can be iterated again."
        )

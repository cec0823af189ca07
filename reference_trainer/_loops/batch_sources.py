"""The two ways in which a training step gets its data: handed a batch, or pulling from `dataloader_iter`."""

import warnings
from typing import Any, Final

from reference_trainer._base.errors import EndOfData
from reference_trainer._data.combined import END
from reference_trainer._data.feed import StepIterator
from reference_trainer._data.fetch_chain import FetchChain
from reference_trainer._loops.optimization import AutomaticOptimization, ManualOptimization
from reference_trainer._session import Session

ABANDONED: Final = object()
"""In place of a step's outputs: `on_train_batch_start` has returned -1, which ends the epoch."""


class _Source:
    """Gives the fit loop one batch after another, and trains on each.

    `fetch` gives what `train_on` takes, or `END`. After `train_on`, the attributes describe that step.
    """

    def __init__(self, session: Session, chain: FetchChain, optimization: AutomaticOptimization | ManualOptimization):
        self.batches = chain.batches
        self.batch: Any = None
        self.index = 0
        self.pulled = 0
        """How many of the loader's batches the epoch's steps have used."""
        self.updated: bool | None = None
        """Whether the trainer's optimizer step has moved the weights, and `None` if there was no such step."""
        self._hooks = session.hooks
        self._position = session.position
        self._logged = session.training_log
        self._optimization = optimization


class FetchedBatches(_Source):
    """The usual way: the trainer fetches and transfers each batch, and hands it to the step."""

    sees_end = True
    """Whether a batch is known to be the last before it is trained on."""

    def __init__(self, session: Session, chain: FetchChain, optimization: AutomaticOptimization | ManualOptimization):
        super().__init__(session, chain, optimization)
        self.fetch = chain.fetch
        self._transfer = chain.transfer

    def is_spent(self) -> bool:
        """Whether it is known, without a fetch, that the last batch has been trained on."""
        return False

    def train_on(self, batch: Any) -> Any:
        """Transfer the batch and train on it. Return the outputs for `on_train_batch_end`, or `ABANDONED`."""
        hooks = self._hooks
        optimization = self._optimization
        batch = self._transfer(batch, 0)
        index = self._position.batches
        self.batch = batch
        self._logged.batch = batch
        self.index = index
        self.pulled = index + 1
        if batch is None:
            warnings.warn("The training loader gave `None`, which is skipped.", stacklevel=1)
            self.updated = optimization.skip_batch(index)
            return None
        if hooks.on_train_batch_start(batch, index) == -1:
            return ABANDONED
        outputs = optimization.run_batch(hooks.strategy_training_step, batch, index)
        self.updated = optimization.updated
        return outputs


class StepPulledBatches(_Source):
    """For a step that takes `dataloader_iter`, and pulls as many batches from it as it wants."""

    sees_end = False

    def __init__(self, session: Session, chain: FetchChain, optimization: AutomaticOptimization | ManualOptimization):
        super().__init__(session, chain, optimization)
        self._count = session.training_data.count
        self._iterator = StepIterator(chain.batches, self._count, 0, indexed=session.settings.indexed_dataloader_iter)

    def is_spent(self) -> bool:
        return self._iterator.is_spent or self._position.batches >= self._count

    def fetch(self) -> Any:
        if self.is_spent():
            return END
        return self._iterator

    def train_on(self, iterator: StepIterator) -> Any:
        """Run one step. Return the outputs for `on_train_batch_end`, or `END` if it has let a `StopIteration` out."""
        self._logged.batch = iterator
        self.index = iterator.fetched
        self._hooks.on_train_batch_start(iterator.latest, self.index)
        try:
            outputs = self._optimization.run_batch(self._step, iterator, self.index)
        except EndOfData:
            return END
        self.batch = iterator.latest
        self.pulled = iterator.fetched
        self.updated = self._optimization.updated
        return outputs

    def _step(self, iterator: StepIterator, batch_idx: int) -> Any:
        return iterator.feed(self._hooks.strategy_training_step, batch_idx)

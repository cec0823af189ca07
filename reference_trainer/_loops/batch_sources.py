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
    """`fetch` gives what `train_on` takes, or `END`. After `train_on`, the attributes describe that step."""

    def __init__(self, session: Session, chain: FetchChain, optimization: AutomaticOptimization | ManualOptimization):
        self.batches = chain.batches
        self.batch: Any = None
        self.index = 0
        self.pulled = 0
        """How many of the loader's batches the epoch's steps have used."""
        self.updated: bool | None = None
        """Whether the trainer's optimizer step has moved the weights, and `None` if there was no such step."""
        self._hooks, self._position, self._logged = session.hooks, session.position, session.training_log
        self._optimization = optimization


class FetchedBatches(_Source):
    sees_end = True
    """Whether a batch is known to be the last before it is trained on."""

    def __init__(self, session: Session, chain: FetchChain, optimization: AutomaticOptimization | ManualOptimization):
        super().__init__(session, chain, optimization)
        self.fetch, self._transfer = chain.fetch, chain.transfer

    def is_spent(self) -> bool:
        """Whether it is known, without a fetch, that the last batch has been trained on."""
        return False

    def train_on(self, batch: Any) -> Any:
        """The outputs for `on_train_batch_end`, or `ABANDONED`."""
        hooks, optimization = self._hooks, self._optimization
        batch = self.batch = self._logged.batch = self._transfer(batch, 0)
        index = self.index = self._position.batches
        self.pulled, self.updated = index + 1, None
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
    sees_end = False

    def __init__(self, session: Session, chain: FetchChain, optimization: AutomaticOptimization | ManualOptimization):
        super().__init__(session, chain, optimization)
        self._count = session.training_data.count
        self._iterator = StepIterator(chain.batches, self._count, 0, indexed=session.settings.indexed_dataloader_iter)

    def is_spent(self) -> bool:
        return self._iterator.is_spent or self._position.batches >= self._count

    def fetch(self) -> Any:
        return END if self.is_spent() else self._iterator

    def train_on(self, iterator: StepIterator) -> Any:
        """The outputs for `on_train_batch_end`, or `END` if the step has let a `StopIteration` out."""
        self._logged.batch, self.index = iterator, iterator.fetched
        self._hooks.on_train_batch_start(iterator.latest, self.index)
        try:
            outputs = self._optimization.run_batch(self._step, iterator, self.index)
        except EndOfData:
            return END
        self.batch, self.pulled, self.updated = iterator.latest, iterator.fetched, self._optimization.updated
        return outputs

    def _step(self, iterator: StepIterator, batch_idx: int) -> Any:
        return iterator.feed(self._hooks.strategy_training_step, batch_idx)

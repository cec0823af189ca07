"""The state of training loaders that have `state_dict` and `load_state_dict`, kept in step with training."""

from __future__ import annotations

import copy
import warnings
from typing import TYPE_CHECKING, Any

from reference_trainer.data.combined import CombinedLoader, CombinedPass

if TYPE_CHECKING:
    from reference_trainer.progress import Progress

Snapshot = dict[str, Any]
"""`states` maps a loader's place in its collection to its state; `ended` lists those that ran out in this pass."""


def is_stateful(loader: Any) -> bool:
    return callable(getattr(loader, "state_dict", None)) and callable(getattr(loader, "load_state_dict", None))


class LoaderState:
    """Follows the passes of one `fit`.

    A loader runs ahead of training, by the lookahead and by the batch in use. So its state is noted before each pull,
    and a checkpoint gets the note from before the first batch that is not done.
    """

    def __init__(self, progress: Progress, saved: Snapshot | None = None) -> None:
        self.restored: set[int] | None = None
        """The places of the loaders that got their state back, once the first pass has begun."""
        self.stateful: dict[int, Any] = {}
        self._progress = progress
        self._saved = saved
        self._ended: set[int] = set()
        self._epoch = progress.epoch
        self._pulled = 0
        self._before_pull: dict[int, Snapshot] = {}

    def begin_pass(self, loader: Any) -> None:
        """Call this ahead of `iter(loader)`. The first call hands the checkpoint's state back."""
        members = loader.flattened if isinstance(loader, CombinedLoader) else []
        self.stateful = {index: member for index, member in enumerate(members) if is_stateful(member)}
        self._pulled, self._before_pull, self._ended, self._epoch = 0, {}, set(), self._progress.epoch
        if self.restored is not None:
            return
        states = self._saved["states"] if self._saved else {}
        self.restored = states.keys() & self.stateful.keys()
        if unclaimed := sorted(states.keys() - self.restored):
            warnings.warn(
                f"The checkpoint has state for the training loaders {unclaimed}, which have no `load_state_dict` now.",
                stacklevel=1,
            )
        for index in sorted(self.restored):
            self.stateful[index].load_state_dict(copy.deepcopy(states[index]))
        if not self.restored:
            self._saved = None

    def catch_up(self, batches: CombinedPass) -> None:
        """Bring the loaders that got no state level with those that did."""
        assert self._saved is not None
        self._pulled = self._progress.pulled
        batches.fast_forward(self._pulled, already_there=self.stateful.keys() & self._saved["states"].keys())
        batches.mark_ended(self._saved["ended"])

    def pull(self, batches: CombinedPass, default: Any) -> Any:
        """`next`, noting the state first."""
        self._ended = batches.ended
        notes = self._before_pull = {at: each for at, each in self._before_pull.items() if at >= self._progress.pulled}
        notes[self._pulled] = self._saved or self._capture()
        if self._saved and not self._pulled:
            # State from the end of an epoch may put a loader at the end of its pass, with nothing to give.
            batches.restart_if_spent(self.stateful.keys() & self._saved["states"].keys())
        self._saved = None
        self._pulled += 1
        return next(batches, default)

    def snapshot(self) -> Snapshot | None:
        """The state from which the next batch to train on comes, or `None` if no loader has state."""
        progress = self._progress
        if self._saved or not self.stateful:
            return self._saved
        epoch_complete = progress.last_batch and not progress.last_batch_pending
        between_passes = not progress.pulled and progress.epoch > self._epoch
        noted = None if epoch_complete or between_passes else self._before_pull.get(progress.pulled)
        return noted or self._capture()

    def _capture(self) -> Snapshot:
        states = {index: copy.deepcopy(member.state_dict()) for index, member in self.stateful.items()}
        return {"states": states, "ended": sorted(self._ended)}

"""The state of training loaders that have `state_dict` and `load_state_dict`, kept in step with training."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypedDict

from reference_trainer._base.errors import warn_inexact
from reference_trainer._base.position import Position
from reference_trainer._data.combined import END, CombinedLoader, CombinedPass, is_stateful
from reference_trainer._resume.fingerprint import fingerprint
from reference_trainer._resume.streaming_libraries import forget_loaded_state, is_only_a_count, late_start

_COMPARED_PULLS = 3


class _LoaderSnapshot(TypedDict):
    """Where the training loaders stand. Each is known by its place in the collection. Checkpoints store these keys."""

    states: dict[int, Any]
    ended: list[int]
    """The loaders that have run out in this pass."""


class LoaderState:
    """Follows the passes of one `fit`.

    A loader runs ahead of training, by the lookahead and by the batch in use. So its state is noted before each pull,
    and a checkpoint gets the note from before the first batch that is not done.
    """

    def __init__(self, position: Position) -> None:
        self.restored: set[int] | None = None
        """The places of the loaders that got their state back, once the first pass has begun."""
        self.stateful: dict[int, Any] = {}
        self._position = position
        self._saved: _LoaderSnapshot | None = None
        self._ended: set[int] = set()
        self._epoch = position.epoch
        self._pulled = 0
        self._before_pull: dict[int, _LoaderSnapshot] = {}
        self._loaded: dict[int, Any] = {}
        """The loaders that have not been started again since they got their state back."""
        self._late_starts: list[AbstractContextManager[None]] = []
        self._first_pulls: list[list[int | None]] = []
        """Fingerprints from the start of the pass that was resumed partway, and of the one after it."""

    def begin_pass(self, loader: Any) -> None:
        """Prepare for a pass, ahead of `iter(loader)`. The first call hands the checkpoint's state back."""
        members = loader.flattened if isinstance(loader, CombinedLoader) else []
        self.stateful = {index: member for index, member in enumerate(members) if is_stateful(member)}
        self._pulled = 0
        self._before_pull = {}
        self._ended = set()
        self._epoch = self._position.epoch
        if self.restored is not None:
            for index in list(self._loaded):
                self.before_restart(index)
            if len(self._first_pulls) == 1:  # This is the pass after the resumed one, which is compared with that.
                self._first_pulls = [*self._first_pulls, []]
            else:
                self._first_pulls = []
            return
        states = self._saved["states"] if self._saved else {}
        self._loaded = {
            index: member
            for index, member in self.stateful.items()
            if index in states and not is_only_a_count(member, states[index])
        }
        self.restored = set(self._loaded)
        if unclaimed := sorted(states.keys() - self.stateful.keys()):
            warnings.warn(
                f"The checkpoint has state for the training loaders {unclaimed}, which have no `load_state_dict` now.",
                stacklevel=1,
            )
        for index in sorted(self.restored):
            self.stateful[index].load_state_dict(copy.deepcopy(states[index]))
        if not self.restored:
            self._saved = None

    def before_restart(self, index: int) -> None:
        """Have the loader at `index` begin its next pass at the start, if it still has the checkpoint's state."""
        if index in self._loaded:
            forget_loaded_state(self._loaded.pop(index))

    def catch_up(self, batches: CombinedPass, rounds: Iterable[int]) -> None:
        """Bring the loaders that got no state level with those that did."""
        assert self._saved is not None
        self._pulled = self._position.pulled
        self._first_pulls = [[]]
        self._late_starts = [late_start(loader) for loader in self._loaded.values()]
        batches.fast_forward(rounds, self.restored or ())
        batches.mark_ended(self._saved["ended"])

    def pull(self, batches: CombinedPass, default: Any) -> Any:
        """Note the loaders' state, and then do what `next` does."""
        self._ended = batches.ended
        # No checkpoint needs the notes from before batches that have been trained on.
        notes = {pull: note for pull, note in self._before_pull.items() if pull >= self._position.pulled}
        self._before_pull = notes
        notes[self._pulled] = self._saved or self._capture()
        if self._saved and not self._pulled:
            # State from the end of an epoch may put a loader at the end of its pass, with nothing to give.
            batches.restart_if_spent(list(self._loaded), self.before_restart)
        self._saved = None
        self._pulled += 1
        with ExitStack() as starting:
            while self._late_starts:
                starting.enter_context(self._late_starts.pop())
            batch = next(batches, default)
        if self._first_pulls and len(self._first_pulls[-1]) < _COMPARED_PULLS:
            self._compare_passes(None if batch is END else fingerprint(batch))
        return batch

    def _compare_passes(self, pulled: int | None) -> None:
        """Warn if the pass after the resumed one begins with the same batches. `pulled` is a batch's fingerprint."""
        resumed = self._first_pulls[0]
        latest = self._first_pulls[-1]
        latest.append(pulled)
        is_informative = len(set(resumed)) > 1 or (len(resumed) == 1 and resumed[0] != fingerprint(None))
        if latest is not resumed and latest == resumed and is_informative:
            warn_inexact(
                "the training loader has started another pass where the checkpoint was, so each epoch now leaves out "
                "its first batches. Have it forget the state from `load_state_dict` once a pass has begun"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"train_loader_state": self._snapshot()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._saved = saved.get("train_loader_state")

    def _snapshot(self) -> _LoaderSnapshot | None:
        """Return the state from which the next batch to train on comes, or `None` if no loader has state."""
        position = self._position
        if self._saved or not self.stateful:
            return self._saved
        between_passes = not position.pulled and position.epoch > self._epoch
        if position.is_past_last_batch or between_passes:
            return self._capture()
        return self._before_pull.get(position.pulled) or self._capture()

    def _capture(self) -> _LoaderSnapshot:
        states = {index: copy.deepcopy(member.state_dict()) for index, member in self.stateful.items()}
        return {"states": states, "ended": sorted(self._ended)}

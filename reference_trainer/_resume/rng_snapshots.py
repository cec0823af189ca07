"""The random state at each point of a `fit` that a resumed run has to go through again.

To get back into an epoch, a resumed run asks for the loader, starts it and passes over batches. Each of those drew
random numbers the first time, so each is redone from its bookmark, and then the run jumps to the checkpoint's state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from reference_trainer._base import randomness
from reference_trainer._data.combined import CombinedPass
from reference_trainer._resume.fingerprint import checksum, fingerprint, sample
from reference_trainer._resume.shuffle_state import (
    ShuffleState,
    has_hidden_state,
    has_live_workers,
    members_of,
    own_generators,
)

if TYPE_CHECKING:
    from reference_trainer._base.position import Progress
    from reference_trainer._data.fetcher import DataFetcher

State = dict[str, Any]


def _no_checksum() -> None:
    return None


class Bookmarks:
    """Follows one `fit`.

    The marks are `load.train` and `load.val` and, within an epoch, `epoch`, `iter`, `pull.N` and `restart.N`.
    """

    def __init__(self, device: torch.device) -> None:
        self.saved: State | None = None
        """The checkpoint's bookmarks, until the resumed run has caught up with them."""
        self._device = device
        self._loaders: dict[str, list[Any]] = {}
        self._shuffling: dict[str, ShuffleState] = {}
        self._marks: dict[str, State] = {}
        self._owed: dict[str, State] = {}
        self._resumed_at: State = {}
        self._fetcher: DataFetcher | None = None
        self._first_batch: Callable[[], int | None] = _no_checksum
        """Put off, since most epochs end without a checkpoint inside them."""
        self._held: State | None = None
        self._before_validation: State | None = None

    def snapshot(self, point: Progress) -> State:
        """What a run needs in order to go on from `point`."""
        if self.saved is not None:
            return self.saved
        position = self._held or (self._before_validation if point.validation_pending else None) or self._position()
        if point.batch_open:  # That batch has left the hand, and will be pulled again.
            position = {**position, "in_hand": []}
        return {**position, "marks": dict(self._marks), "first_batch": self._first_batch()}

    def resume(self, saved: State) -> None:
        self.saved, self._resumed_at, self._first_batch = saved, saved["random"], partial(saved.get, "first_batch")
        self._marks, self._owed = dict(saved["marks"]), dict(saved["marks"])

    def hold(self) -> None:
        """Training stops here. What is drawn from now on, an uninterrupted run would not have drawn."""
        self._held = self._held or self._position()

    @contextmanager
    def validating(self) -> Iterator[None]:
        """A validation that a checkpoint interrupts is run again from its start."""
        self._before_validation = self._position()
        yield
        self._before_validation = None

    def end_pass(self) -> None:
        for marks in (self._marks, self._owed):
            for name in [name for name in marks if not name.startswith("load.")]:
                del marks[name]
        self._fetcher, self._held, self._first_batch = None, None, _no_checksum

    def owes(self, name: str) -> bool:
        return name in self._owed

    def visit(self, name: str) -> None:
        """Go back to the checkpoint's bookmark of this name, or else set one."""
        if name in self._owed:
            self._restore(self._owed.pop(name))
        else:
            self._marks[name] = self._capture()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Until a resumed run has caught up, undo what the block draws."""
        before = None if self.saved is None else self._capture()
        yield
        if before is not None:
            self._restore(before)

    @contextmanager
    def at(self, name: str) -> Iterator[None]:
        """`visit`, but come back afterwards if the block is being done for the second time."""
        before = self._capture() if self.owes(name) else None
        self.visit(name)
        yield
        if before is not None:
            self._restore(before)

    def load(self, name: str, request: Callable[[], Any], *, is_new: bool) -> Any:
        """Get a loader. Unless it `is_new`, a resumed run makes it the one that the checkpoint's run had."""
        mark = f"load.{name}"
        if is_new:
            self._owed.pop(mark, None)
        again = self.owes(mark)
        with self.at(mark):
            loader = request()
        self._loaders[name] = members_of(loader)
        taken = self._shuffling["train"].parts if name != "train" and "train" in self._shuffling else ()
        self._shuffling[name] = ShuffleState(self._loaders[name], taken)
        if again:
            self._restore_loader(name, self._resumed_at)
            if name != "train":  # Those depend on how far the epoch had come.
                self.start_again(self.had_live_workers(name))
        return loader

    def had_live_workers(self, name: str) -> list[Any]:
        """The loaders whose workers were up when the checkpoint's run began the pass that comes next."""
        state = self._owed.get("iter", self._resumed_at) if name == "train" else self._resumed_at
        live = state["loaders"].get(name, {}).get("live_workers", [])
        return [loader for loader, was_live in zip(self._loaders[name], live, strict=False) if was_live]

    def start_again(self, loaders: list[Any]) -> None:
        """Stand in for a pass that the checkpoint's run had made, so that the next `iter` is not the first."""
        before = self._capture()
        for loader in loaders:
            iter(loader)
        self._restore(before)

    def has_hidden_state(self, loader: Any) -> bool:
        return has_hidden_state(loader, partial(self._restore, self._capture()))

    def follow(self, fetcher: DataFetcher, progress: Progress) -> None:
        """Mark the first pull, where a sampler shuffles, and go on only if a lookahead draws random numbers."""
        self._fetcher, pull, draws = fetcher, fetcher._pull, False

        def marking(iterator: Any, default: Any) -> Any:
            nonlocal draws
            number = fetcher.fetched
            self.visit(f"pull.{number}")
            batch = pull(iterator, default)
            if not number:
                self._first_batch = partial(checksum, sample(batch))
            elif (trained := min(number, progress.pulled) - 1) > 0:
                self._marks.pop(f"pull.{trained}", None)
            draws = draws or (number > 0 and self._capture() != self._marks[f"pull.{number}"])
            if not fetcher.prefetch_batches or (number and not draws):
                fetcher._pull = pull
            return batch

        fetcher._pull = marking
        if isinstance(fetcher._iterator, CombinedPass):
            fetcher._iterator.before_restart.append(self._visit_restart)

    def _visit_restart(self, index: int) -> None:
        name = f"restart.{index}"
        if self.saved is not None and name in self.saved["marks"]:  # Only the latest restart's order still matters.
            self._owed[name] = self.saved["marks"][name]
        self.visit(name)

    def replayed_alike(self) -> bool:
        """Whether the epoch's first batch, and those in hand, are the ones that the checkpoint's run had."""
        assert self.saved is not None
        in_hand = zip(self.saved["in_hand"], self._position()["in_hand"], strict=False)
        return self._first_batch() == self.saved["first_batch"] and all(then == now for then, now in in_hand)

    def jump_to_checkpoint(self) -> None:
        if self.saved is not None:
            self._restore(self._resumed_at)

    def caught_up(self, *, replayed: bool) -> None:
        if replayed:
            self.jump_to_checkpoint()
        still_ahead = ("load.",) if replayed else ("load.", "pull.")
        self._owed = {name: state for name, state in self._owed.items() if name.startswith(still_ahead)}
        self.saved = None

    def _position(self) -> State:
        in_hand = () if self._fetcher is None else self._fetcher._in_hand
        return {"random": self._capture(), "in_hand": [fingerprint(batch) for batch in in_hand]}

    def _capture(self) -> State:
        loaders = {
            name: {
                "generators": [randomness.as_bytes(each.get_state()) for each in own_generators(members)],
                "live_workers": [has_live_workers(each) for each in members],
                "attributes": self._shuffling[name].capture(),
            }
            for name, members in self._loaders.items()
        }
        return {**randomness.capture(self._device), "loaders": loaders}

    def _restore(self, state: State) -> None:
        randomness.restore(state, self._device)
        for name in self._loaders:
            self._restore_loader(name, state)

    def _restore_loader(self, name: str, state: State) -> None:
        saved = state["loaders"].get(name, {}).get("generators", [])
        for generator, raw in zip(own_generators(self._loaders[name]), saved, strict=False):
            generator.set_state(randomness.from_bytes(raw))
        self._shuffling[name].restore(state["loaders"].get(name, {}).get("attributes", {}))

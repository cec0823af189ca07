"""Follows a `fit`, so that a checkpoint from any moment of it can be gone on from exactly."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol

from reference_trainer._base.errors import warn_inexact
from reference_trainer._base.position import Phase
from reference_trainer._data.fetch_chain import FetchChain
from reference_trainer._resume.epoch_start_changes import EpochStartChanges
from reference_trainer._resume.loader_state import LoaderState
from reference_trainer._resume.partial_metrics import PartialMetrics
from reference_trainer._resume.replay import Replay
from reference_trainer._resume.rng_snapshots import RngSnapshots
from reference_trainer._resume.small_parts import Gradients, InterruptedStop
from reference_trainer._session import Session

State = dict[str, Any]


class Part(Protocol):
    """Owns some keys of a checkpoint's `loops["hookspec"]`. Any of them may be missing from a file."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, saved: State) -> None: ...


class Resume:
    """The fit loop calls it in the same way whether or not there was a checkpoint.

    To checkpoint a new piece of state, give its owner the methods of `Part`, and add it to one of the tables here.
    """

    def __init__(self, session: Session, earlier: Resume | None) -> None:
        s = self.session = session
        self.changes: EpochStartChanges = EpochStartChanges(
            s.module, s.settings, s.eval_modes, earlier.changes.values if earlier else {}
        )
        self._rng, loader_state = RngSnapshots(s.device, s.position), LoaderState(s.position)
        self._partial_metrics = PartialMetrics(s)
        self._same_on_all_ranks: list[Part] = [s.metrics, s.loggers, InterruptedStop(s.stop_requests, s.signals)]
        self._of_each_rank: list[Part] = [
            loader_state,
            self._rng,
            self.changes,
            self._partial_metrics,
            Gradients(s.module, s.settings, s.position),
        ]
        self._replay = Replay(s, self._rng, loader_state)
        self._restore_again: Callable[[], None] = lambda: None
        self.is_past_sanity_check = False

    def state_dict(self) -> State:
        s = self.session
        own = {key: value for part in self._of_each_rank for key, value in part.state_dict().items()}
        shared = {key: value for part in self._same_on_all_ranks for key, value in part.state_dict().items()}
        position = s.position.state_dict()
        position["progress"] |= s.loaders.state_dict()
        return position | own | s.ranks.gather_state(own) | shared

    def load_state_dict(self, saved: State) -> None:
        s, progress = self.session, saved["progress"]
        s.position.load_state_dict(saved)
        seeds = {s.loaders.state_dict()["sampler_seed"], progress.get("sampler_seed")} - {None}
        s.loaders.load_state_dict(progress)
        if len(seeds) > 1 or s.settings.reload_dataloaders_every_n_epochs:
            s.training_data.forget()  # `estimated_stepping_batches` has got it for epoch 0, or with another seed.
        for part in self._same_on_all_ranks:
            part.load_state_dict(saved)
        if (earlier := saved.get("world_size", 1)) != s.ranks.size and "bookmarks" in saved:
            self._change_world_size(saved, earlier)
        else:
            self._restore_this_rank(saved)
        has_begun = s.position.phase is not Phase.BEFORE_EPOCH or s.position.batches > 0
        self.is_past_sanity_check = has_begun or s.settings.max_steps != -1

    def _restore_this_rank(self, saved: State) -> None:
        s = self.session
        own = saved
        if "bookmarks" not in saved:
            warn_inexact("the checkpoint has no random state, so shuffling and dropout will differ")
        elif "world_size" in saved and "other_ranks" not in saved:
            warn_inexact("the checkpoint was saved after a failure, when only rank 0's state could be had")
            own = {key: saved[key] for key in ("switches", "gradients") if key in saved} if s.ranks.rank else saved
        elif s.ranks.rank:
            own = saved | saved["other_ranks"][s.ranks.rank - 1]
        self._load_parts(own)
        s.ranks.restore_state(own)
        if s.position.is_inside_window(s.settings.accumulate_grad_batches) and not own.get("gradients"):
            warn_inexact("the checkpoint lacks the gradients of the accumulation window that it is in")
        if saved["progress"]["batch_open"]:
            warn_inexact(
                "the checkpoint was saved in the middle of a batch. That batch is trained again, and what it had "
                "drawn, logged or added to the gradients is not undone"
            )

    def _change_world_size(self, saved: State, earlier: int) -> None:
        """No rank's state fits another's shard."""
        s = self.session
        self._load_parts({"switches": saved.get("switches", {})})
        warn_inexact(
            f"the checkpoint's world size is {earlier}, and this run's is {s.ranks.size}. The random state, the "
            "loaders' state and an unfinished epoch's metrics are left out, and it goes on after about as many samples"
        )
        s.position.rescale(earlier, s.ranks.size, s.settings.accumulate_grad_batches)

    def _load_parts(self, own: State) -> None:
        for part in self._of_each_rank:
            part.load_state_dict(own)
        self._restore_again = partial(self._undo_train_start, own, list(self.session.settings.optimizers))

    def _undo_train_start(self, own: State, optimizers: list[Any]) -> None:
        """`on_train_start` may take a resumed run for a fresh one, and reset what the checkpoint has restored."""
        self.changes.load_state_dict(own)
        self._partial_metrics.load_state_dict(own)
        if self.session.settings.optimizers != optimizers:
            warn_inexact("`on_train_start` has replaced an optimizer that held the checkpoint's state")

    # What the fit loop calls, in the order that it does.

    def restore_random_state(self) -> None:
        self._rng.jump_to_checkpoint()

    def request_loader(self, name: str, mode: str) -> Any:
        loaders = self.session.loaders
        is_new = loaders.reload_due(name) and f"{name}_dataloader" not in loaders.given
        return self._rng.load(name, partial(loaders.request, name, mode), is_new=is_new)

    @contextmanager
    def train_start(self) -> Iterator[None]:
        if self._rng.saved is None:  # A resumed run starts its loader where the uninterrupted one would.
            self._replay.start_pass(ahead_of_hooks=True)
        with self._rng.undoing_draws():
            yield
            restore, self._restore_again = self._restore_again, lambda: None
            restore()

    def next_epoch(self) -> None:
        self._rng.end_pass()
        self._partial_metrics.release()

    @contextmanager
    def epoch_start(self) -> Iterator[None]:
        if not self.session.hooks.is_replaced("on_train_epoch_start"):  # Nothing can draw, save or freeze in it.
            yield
            return
        self._rng.restore_or_snapshot("epoch")
        with self.changes.noted():
            yield

    def open_pass(self, lookahead_limit: float) -> FetchChain:
        """The epoch's batches, from the first that has not been trained on."""
        chain = self.session.training_data.chain or self._replay.start_pass()
        chain.batches.look_no_further_than(lookahead_limit)
        self._replay.catch_up(chain.batches)
        return chain

    def validating(self) -> AbstractContextManager[None]:
        return self._rng.validating()

    def end_pass(self) -> None:
        if self.session.position.last_batch:
            self._rng.end_pass()
        else:  # A limit cut the epoch short, and a resumed run will go on from here.
            self._rng.freeze()
            self._partial_metrics.freeze()

    def end_training(self) -> None:
        self._rng.freeze()

"""Follows a `fit`, so that a checkpoint from any moment of it can be gone on from exactly."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol

from reference_trainer._base.errors import warn_inexact
from reference_trainer._base.position import Phase
from reference_trainer._base.states import TrainerStatus
from reference_trainer._data.fetch_chain import FetchChain
from reference_trainer._resume.added_parameters import AddedParameters
from reference_trainer._resume.hook_changes import HookChanges
from reference_trainer._resume.job import Job
from reference_trainer._resume.loader_state import LoaderState
from reference_trainer._resume.log_marks import LogMarks
from reference_trainer._resume.partial_metrics import PartialMetrics
from reference_trainer._resume.program_pieces import program_pieces
from reference_trainer._resume.replay import Replay
from reference_trainer._resume.rng_snapshots import RngSnapshots
from reference_trainer._resume.small_parts import Gradients, InterruptedStop, ReplacedOptimizers
from reference_trainer._session import Session

State = dict[str, Any]
_KEYS_FOR_ANY_RANK = ("switches", "switches_at_train_start")
"""The keys of `HookChanges`. A rank whose own state is missing can take these from the first rank's."""


class Part(Protocol):
    """Owns some keys of a checkpoint's `loops["hookspec"]`. Any of them may be missing from a file."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, saved: State) -> None: ...


class Resume:
    """Keeps what a checkpoint needs of a running `fit`, and brings a resumed run back to that point.

    The fit loop calls it in the same way whether or not there was a checkpoint.

    To checkpoint a new piece of state, give its owner the methods of `Part`, and add it to `_same_on_all_ranks` or to
    `_of_each_rank`.
    """

    def __init__(self, session: Session, earlier: Resume | None) -> None:
        """`earlier` is that of the same trainer's previous `fit`, if there was one."""
        self.session = session
        self.changes: HookChanges = HookChanges(session, earlier.changes.current() if earlier else {})
        self.added_parameters = AddedParameters(session)
        self.logs = LogMarks(session)
        self._job = Job()
        self._rng = RngSnapshots(session.device, session.position)
        loader_state = LoaderState(session.position)
        self._partial_metrics = PartialMetrics(session)
        self._replaced_optimizers = ReplacedOptimizers(session.settings)
        self._gradients = Gradients(session.module, session.settings, session.position, session.ranks)
        self._same_on_all_ranks: list[Part] = [
            session.metrics,
            session.loggers,
            self.logs,
            self._replaced_optimizers,
            InterruptedStop(session.stop_requests, session.signals),
        ]
        self._of_each_rank: list[Part] = [
            loader_state,
            self._rng,
            self.changes,
            self._partial_metrics,
            self._gradients,
        ]
        self._replay = Replay(session, self._rng, loader_state)
        self._loaded: State | None = None
        """This rank's part of the checkpoint, until `on_train_start` has run."""
        self._reloads_before_validation: State | None = None
        self.is_past_sanity_check = False
        self.had_validation_loaders: bool | None = None
        """Whether the checkpoint's run had asked for them, and `None` if that is unknown or there is no checkpoint."""
        self.made_validation_loaders_early = False
        """Whether a resumed run has drawn random numbers for loaders that the next validation is to make."""

    def begin(self, job: Job) -> None:
        """Start to follow the run. Call this after `on_fit_start`, and before a checkpoint's state is loaded."""
        self._job = job
        self.changes.begin()
        self._rng.follow_program(program_pieces(self.session))

    def as_it_is_now(self) -> AbstractContextManager[None]:
        """Have checkpoints from this block hold the current random state, and not that from the end of training."""
        return self._rng.thawed()

    def random_state(self) -> State:
        return self._rng.capture()

    def state_dict(self) -> State:
        """Return this trainer's own entry in a checkpoint's `loops`. All ranks have to call this together."""
        session = self.session
        own = {key: value for part in self._of_each_rank for key, value in part.state_dict().items()}
        shared = {key: value for part in self._same_on_all_ranks for key, value in part.state_dict().items()}
        position = session.position.state_dict()
        is_validated_again = self._reloads_before_validation is not None and session.position.validation_pending
        if is_validated_again:
            position["progress"] |= self._reloads_before_validation
        else:
            position["progress"] |= session.loaders.state_dict()
        has_failed = session.settings.state.status is TrainerStatus.INTERRUPTED
        shared |= {
            "job": self._job.record(session),
            "added_parameters": self.added_parameters.additions(),
            "hook_failed": session.closing.open.key if session.closing.open and has_failed else None,
        }
        return position | own | session.ranks.gather_state(own) | shared

    def load_state_dict(self, saved: State) -> None:
        """Hand that entry back to the position, the loaders and each part."""
        session = self.session
        progress = saved["progress"]
        session.position.load_state_dict(saved)
        seeds = {session.loaders.state_dict()["sampler_seed"], progress.get("sampler_seed")} - {None}
        session.loaders.load_state_dict(progress)
        if len(seeds) > 1 or session.settings.reload_dataloaders_every_n_epochs:
            session.training_data.forget()  # `estimated_stepping_batches` has got it for epoch 0, or with another seed.
        for part in self._same_on_all_ranks:
            part.load_state_dict(saved)
        data_size: int = saved.get("data_size") or saved.get("world_size", 1)
        if data_size != session.ranks.data_size and "bookmarks" in saved:
            self._change_data_size(saved, data_size)
        else:
            self._restore_this_rank(saved)
        has_begun = session.position.phase is not Phase.BEFORE_EPOCH or session.position.batches > 0
        self.is_past_sanity_check = has_begun or session.settings.max_steps != -1

    def _restore_this_rank(self, saved: State) -> None:
        """Load the state that is this rank's, and warn of whatever keeps the run from being exact."""
        session = self.session
        own = saved
        if "bookmarks" not in saved:  # That is the key of `RngSnapshots`, which a file from Lightning lacks.
            warn_inexact("the checkpoint has no random state, so shuffling and dropout will differ")
        elif "world_size" in saved and "other_ranks" not in saved:
            warn_inexact("the checkpoint was saved after a failure, when only rank 0's state could be had")
            if session.ranks.rank > 0:
                own = {key: saved[key] for key in (*_KEYS_FOR_ANY_RANK, "gradients") if key in saved}
        elif earlier_rank := self._counterpart_in(saved):
            # The first rank's state is at the top level, so this list begins with the second's.
            own = saved | saved["other_ranks"][earlier_rank - 1]
        self._load_parts(own)
        session.ranks.restore_state(own)
        if (
            session.position.is_inside_window(session.settings.accumulate_grad_batches)
            and not self._gradients.are_restored
        ):
            warn_inexact("the checkpoint lacks the gradients of the accumulation window that it is in")
        if saved["progress"]["batch_open"]:
            warn_inexact(
                "the checkpoint was saved in the middle of a batch. That batch is trained again, and what it had "
                "drawn, logged or added to the gradients is not undone"
            )
        if hook := saved.get("hook_failed"):
            warn_inexact(f"the checkpoint was saved after a failure in `{hook}`, which not every owner has run")

    def _counterpart_in(self, saved: State) -> int:
        """Return the rank of the checkpoint's run that had this one's share of the data."""
        ranks = self.session.ranks
        earlier_size: int = saved.get("world_size", 1)
        if earlier_size == ranks.size:
            return ranks.rank
        ranks_per_share = earlier_size // ranks.data_size
        return ranks.data_rank * ranks_per_share

    def _change_data_size(self, saved: State, earlier: int) -> None:
        """Go on with another number of shares of the data. No rank's state fits then, so most of it is left out."""
        session = self.session
        self._load_parts({key: saved[key] for key in _KEYS_FOR_ANY_RANK if key in saved})
        is_plain = earlier == saved.get("world_size", 1) and session.ranks.data_size == session.ranks.size
        size = "world size" if is_plain else "data-parallel size"
        warn_inexact(
            f"the checkpoint's {size} is {earlier}, and this run's is {session.ranks.data_size}. The random state, the "
            "loaders' state and an unfinished epoch's metrics are left out, and it goes on after about as many samples"
        )
        session.position.rescale(earlier, session.ranks.data_size, session.settings.accumulate_grad_batches)

    def _load_parts(self, own: State) -> None:
        for part in self._of_each_rank:
            part.load_state_dict(own)
        self._loaded = own
        if "bookmarks" in own:
            self.had_validation_loaders = "load.val" in own["bookmarks"]["marks"]

    # What the fit loop calls, in the order that it does.

    def restore_random_state(self) -> None:
        """Go to the checkpoint's random state, whatever the setup and the sanity check have drawn."""
        self._rng.jump_to_checkpoint()
        self._rng.undo_sanity_check()

    def request_loader(self, name: str, mode: str) -> Any:
        """Do what `LoaderSources.request` does, from the random state in which the checkpoint's run had asked."""
        loaders = self.session.loaders
        is_new = loaders.reload_due(name) and f"{name}_dataloader" not in loaders.given
        request = partial(loaders.request, name, mode)
        if name == "val" and self.had_validation_loaders is not None and (is_new or not self.had_validation_loaders):
            request = partial(self._request_early, request)
        return self._rng.load(name, request, is_new=is_new)

    def _request_early(self, request: Callable[[], Any]) -> Any:
        """Ask for validation loaders that the checkpoint's run had not made yet, and note whether that draws."""
        before = self._rng.capture()
        loader = request()
        self.made_validation_loaders_early |= self._rng.capture() != before
        return loader

    @contextmanager
    def train_start(self) -> Iterator[None]:
        """Surround `on_train_start`, which may take a resumed run for a fresh one and reset what has been restored."""
        self.logs.start_afresh()
        if self._rng.saved is None:  # A resumed run starts its loader where the uninterrupted one would.
            self._replay.start_pass(ahead_of_hooks=True)
        with self._rng.train_start(), self.changes.train_start(), self._replaced_optimizers.train_start():
            yield
        if self._loaded is not None:
            self._partial_metrics.load_state_dict(self._loaded)
            if self.made_validation_loaders_early:
                self.session.loaders.undo_reload("val", self._loaded["progress"])
                self._rng.forget_load("val")
        self._loaded = None
        self.had_validation_loaders = None
        self.logs.rewind()

    def next_epoch(self) -> None:
        self._rng.end_pass()
        self._partial_metrics.release()

    def before_epoch_start(self) -> None:
        if "on_train_epoch_start" in self.session.hooks.replaced:  # Otherwise nothing draws or saves in it.
            self._rng.restore_or_snapshot("epoch")

    def open_pass(self, lookahead_limit: float) -> FetchChain:
        """Return the epoch's batches, from the first that has not been trained on."""
        chain = self.session.training_data.chain or self._replay.start_pass()
        chain.batches.look_no_further_than(lookahead_limit)
        self._replay.catch_up(chain.batches)
        return chain

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Surround a validation.

        A validation that a checkpoint interrupts is run again, so that checkpoint gets the state from before it.
        """
        self._reloads_before_validation = self.session.loaders.state_dict()
        with (
            self._rng.validating(),
            self._partial_metrics.validating(),
            self.changes.validating(),
            self.logs.validating(),
        ):
            yield
        self._reloads_before_validation = None

    def end_pass(self) -> None:
        if self.session.position.last_batch:
            self._rng.end_pass()
        else:  # A limit cut the epoch short, and a resumed run will go on from here.
            self._rng.freeze()
            self._partial_metrics.freeze()

    def end_training(self) -> None:
        """Fix what later checkpoints hold, so that nothing that happens after training gets into them."""
        self._rng.freeze()
        self._partial_metrics.freeze()
        self.changes.freeze()

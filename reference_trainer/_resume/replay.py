"""Starts each pass over the training loader, and brings a resumed one to where the checkpoint's run was."""

import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader
from tqdm import tqdm

from reference_trainer._base.errors import warn_inexact
from reference_trainer._data.combined import CombinedPass, length_of, members_of
from reference_trainer._data.fetch_chain import FetchChain
from reference_trainer._data.loader_pass import LoaderPass
from reference_trainer._resume import skipping
from reference_trainer._resume.loader_parts import users_samplers
from reference_trainer._resume.loader_state import LoaderState
from reference_trainer._resume.rng_snapshots import RngSnapshots
from reference_trainer._resume.streaming_libraries import starts_each_pass_afresh
from reference_trainer._session import Session

_GIVE_STATE = "Give it `state_dict` and `load_state_dict`"
_SILENT_SECONDS = 2


class Replay:
    """Gets past the batches that have been trained on: by a loader's state, by index, or by loading them again."""

    def __init__(self, session: Session, rng: RngSnapshots, state: LoaderState) -> None:
        self._data = session.training_data
        self._position = session.position
        self._ranks = session.ranks
        self._settings = session.settings
        self._rng = rng
        self._state = state

    def start_pass(self, *, ahead_of_hooks: bool = False) -> FetchChain:
        """Start the training loader. `ahead_of_hooks` says that hooks will run before its first pull."""
        rng = self._rng
        state = self._state
        data = self._data
        assert data.feed is not None
        with rng.undoing_draws():
            state.begin_pass(data.feed.loader)
        if rng.saved is not None:
            for index, loader in enumerate(members_of(data.feed.loader)):
                self._recall_earlier_passes(index, loader)
        with rng.redoing("iter"):
            chain = data.start(state.pull if state.stateful else next, rng)
            rng.note_started_pass()
        rng.follow(chain.batches, pulls_at_once=not (ahead_of_hooks or data.feed.takes_iterator or state.stateful))
        if isinstance(chain.batches.iterator, CombinedPass):
            chain.batches.iterator.before_restart += [rng.before_restart, state.before_restart]
        return chain

    def catch_up(self, batches: LoaderPass) -> None:
        """Pass over the batches that a resumed epoch has had."""
        if self._position.pulled and not self._position.last_batch:
            self._pass_over(batches, self._position.pulled)
        self._rng.caught_up(replayed=self._position.batches > 0)

    def _pass_over(self, batches: LoaderPass, count: int) -> None:
        """Get past `count` batches in the cheapest exact way, and warn if the loader gives other batches now."""
        state = self._state
        if state.restored:  # Loaders with state are there already.
            assert isinstance(batches.iterator, CombinedPass)
            if len(state.restored) < len(batches.iterator.iterators):
                warn_inexact(f"only some of the loaders have state, and the others skip {count} batches")
            self._rng.restore_or_snapshot("pull.0")
            state.catch_up(batches.iterator, self._progress(count))
            batches.go_on_after(count)
        elif self._ranks.on_any("a resumed epoch", not skipping.can_skip_exactly(batches.loader)):
            # On some rank, only loading the batches again is exact.
            if not self._settings.replay_on_resume:
                self._skip_inexactly(batches, count)
                return
            fetch = self._ranks.fetching_alone(batches.next_or_end)
            # A stream is about to get its saved cursor back, so it has to stand just where it stood then.
            with batches.pulling_exactly(self._rng.pulls_at_checkpoint()):
                for _ in self._progress(count):
                    fetch()
        else:  # Drawing the batches' indices is enough.
            self._rng.restore_or_snapshot("pull.0")
            if users_samplers(batches.loader):  # Its first batch shows whether it shuffles as it did.
                batches.next_or_end(lookahead=0)
            skipping.skip(batches.iterator, count - batches.fetched)
            batches.go_on_after(count)
        if not self._rng.replayed_alike(batches):
            advice = "Its `state_dict` lacks something, such as a shuffle buffer" if state.restored else _GIVE_STATE
            warn_inexact(f"the training loader does not give the batches that it gave before. {advice}")

    def _skip_inexactly(self, batches: LoaderPass, count: int) -> None:
        """Get past `count` batches without loading them, as `replay_on_resume=False` asks."""
        loader = batches.loader
        cause = "under `replay_on_resume=False`"
        if skipping.is_read_by_index(loader):
            if loader.num_workers:  # Its sampler shuffles as the pass starts, and otherwise at the first pull.
                self._rng.go_back_to("iter")
                batches.replace_iterator(skipping.starting_after(loader, count))
            else:
                self._rng.restore_or_snapshot("pull.0")
                skipping.skip(batches.iterator, count)
            warn_inexact(f"{cause}, the epoch goes on with the right samples, but other random augmentations")
        else:
            warn_inexact(f"{cause}, a loader that is not read by index gives the rest of the epoch from its start")
        batches.go_on_after(count)

    def _progress(self, count: int) -> Iterator[int]:
        """Count the batches that are loaded and dropped.

        That can take hours, so it shows a progress bar, and a signal cuts it short.
        """
        is_hidden = self._ranks.rank > 0 or self._settings.progress_bar_callback is None or sys.stdout is None
        seconds = 1 if not is_hidden and sys.stdout.isatty() else 30
        options: dict[str, Any] = {
            "delay": _SILENT_SECONDS,
            "mininterval": seconds,
            "file": sys.stdout,
            "disable": is_hidden,
        }
        with tqdm(range(count), "Replaying the resumed epoch", unit="batch", **options) as numbers:
            for number in numbers:
                yield number
                self._ranks.stop_if_signalled()

    def _recall_earlier_passes(self, index: int, loader: object) -> None:
        """Put a loader where the passes before the checkpoint had left it, or say why that cannot be done."""
        rng = self._rng
        position = self._position
        between_passes = not rng.must_redo("iter")
        has_state = index in (self._state.restored or ())
        had_live_workers = any(loader is live for live in rng.had_live_workers("train"))
        still_has_workers = (
            had_live_workers and not rng.is_reloaded["train"]
        )  # A reload brings a loader that starts its own.
        needs_earlier_pass = still_has_workers
        if has_state:
            needs_earlier_pass = between_passes and starts_each_pass_afresh(loader)
        if needs_earlier_pass:
            rng.start_again([loader])
            self._state.before_restart(index)
        elif has_state and between_passes and (length := length_of(loader)) and self._data.count % length:
            warn_inexact("the last epoch ended partway through a loader, which goes on from its `state_dict`")
        elif has_state and between_passes and rng.shuffles_outside_state(index):
            warn_inexact("a loader with state shuffles with a generator that is not part of it. Seed it in `set_epoch`")
        if had_live_workers or (has_state and not between_passes and getattr(loader, "num_workers", 0) > 0):
            warn_inexact(
                "the random state inside persistent workers, and those of a loader with `state_dict`, is not "
                "saved. That matters only if the dataset draws random numbers"
            )
        if has_state:
            return
        is_new_pass_next = position.last_batch or (position.epoch and not position.pulled)
        if (isinstance(loader, Iterator) or rng.holds_iterator(index)) and position.epoch:
            warn_inexact(f"a training loader reads from an iterator, which earlier epochs had moved on. {_GIVE_STATE}")
        elif rng.had_buffered_samples(index):
            warn_inexact(
                f"a stream carries samples from one pass to the next, and no checkpoint holds those. {_GIVE_STATE}"
            )
        elif isinstance(loader, DataLoader) and is_new_pass_next and rng.has_hidden_state(loader):
            warn_inexact(
                "a sampler shuffles with state that is not saved. Keep its generator as an attribute, or seed it in "
                "`set_epoch`"
            )

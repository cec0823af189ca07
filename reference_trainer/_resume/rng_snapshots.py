"""The random state at each point of a `fit` that a resumed run has to go through again.

To get back into an epoch, a resumed run asks for the loader, starts it and passes over batches. Each of those drew
random numbers the first time, so each is redone from its snapshot, and then the run jumps to the checkpoint's state.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from reference_trainer._base import randomness
from reference_trainer._base.errors import warn_inexact
from reference_trainer._base.position import Phase, Position
from reference_trainer._data.combined import is_stateful, members_of
from reference_trainer._data.loader_pass import LoaderPass, PullObserver
from reference_trainer._data.workers import has_live_workers
from reference_trainer._resume.fingerprint import deferred_fingerprint, fingerprint
from reference_trainer._resume.part_state import BUFFERS
from reference_trainer._resume.shuffle_state import Followed, ShuffleState, has_hidden_state, own_generators
from reference_trainer._resume.streaming_libraries import starts_each_pass_afresh

State = dict[str, Any]
_NOTHING = nullcontext()
_LOADS = ("load.train", "load.val")


def _no_checksum() -> None:
    return None


class RngSnapshots(PullObserver):
    """Takes a snapshot at each of these points, or goes back to the checkpoint's snapshot of it.

    | Point | Just before |
    |---|---|
    | `load.train`, `load.val` | That loader is asked for |
    | `epoch` | `on_train_epoch_start` |
    | `iter` | The pass over the training loader starts |
    | `pull.N` | Batch N is pulled from it |
    | `restart.N` | Member N of a `CombinedLoader` starts again within the pass |
    | `transfer` | The next batch is transferred ahead, under `overlap_transfer` |

    A checkpoint has them under `bookmarks`. There, `marks` are the snapshots, `random` is the state at the save, and
    `in_hand` has a fingerprint of each batch that was pulled ahead.
    """

    def __init__(self, device: torch.device, position: Position) -> None:
        self.saved: State | None = None
        """The checkpoint's `bookmarks`, until the resumed run has caught up with it."""
        self._device = device
        self._position = position
        self._loaders: dict[str, list[Any]] = {}
        self.is_reloaded: dict[str, bool] = {}
        """Whether each stage's latest loaders came of a reload that was due, and not in place of a checkpoint's."""
        self._shuffling: dict[str, ShuffleState] = {}
        self._of_program = ShuffleState({}, {}, set(), set())
        self._pieces: dict[str, Any] = {}
        self._snapshots: dict[str, State] = {}
        self._to_redo: dict[str, State] = {}
        """The checkpoint's snapshots of the points that the resumed run has not come to yet."""
        self._resumed_at: State = {}
        self._batches: LoaderPass | None = None
        self._lookahead_draws = False
        """Whether pulling a batch after the first has been seen to draw random numbers."""
        self._skips_first_snapshot = False
        """Whether the first pull goes without a snapshot, since the one at `iter` serves for it too."""
        self._first_checksum: Callable[[], int | None] = _no_checksum
        """Gives the checksum of the epoch's first batch. It is put off, since most epochs have no checkpoint inside."""
        self._frozen: State | None = None
        """What a checkpoint gets after `freeze`, in place of the current state."""
        self._before_validation: State | None = None

    def state_dict(self) -> State:
        if self.saved is not None:
            return {"bookmarks": self.saved}
        point = self._position.resume_point()
        if self._frozen:
            now = self._frozen
        elif point.validation_pending and self._before_validation:
            now = self._before_validation
        else:
            now = self._now()
        if point.phase is Phase.IN_BATCH:  # That batch will be pulled again, and is not among those that wait.
            now = {**now, "in_hand": []}
        return {"bookmarks": {"marks": dict(self._snapshots), **now, "first_batch": self._first_checksum()}}

    def load_state_dict(self, saved: State) -> None:
        if (own := saved.get("bookmarks")) is not None:
            self.saved = own
            self._resumed_at = own["random"]
            self._first_checksum = partial(own.get, "first_batch")
            self._snapshots = dict(own["marks"])
            self._to_redo = dict(own["marks"])

    def follow_program(self, pieces: dict[str, Any]) -> None:
        """Also keep the state of these generators and datasets, which the module or another owner has."""
        self._pieces = pieces
        self._of_program = ShuffleState(pieces, self._followed(), set(), set())

    @contextmanager
    def train_start(self) -> Iterator[None]:
        """Surround `on_train_start`. In a resumed run, what that hook draws is undone."""
        with self.undoing_draws(), ExitStack() as parts:
            for part in self._followed().values():
                parts.enter_context(part.train_start())
            yield

    def forget_load(self, name: str) -> None:
        """Drop a loader that the checkpoint's run had not asked for yet."""
        for known in (self._loaders, self._shuffling):
            known.pop(name, None)
        self._snapshots.pop(f"load.{name}", None)

    def freeze(self) -> None:
        """Keep the current state for later checkpoints.

        Training stops here. What is drawn from now on, an uninterrupted run would not have drawn.
        """
        self._frozen = self._frozen or self._now()

    @contextmanager
    def thawed(self) -> Iterator[None]:
        """Undo `freeze` for the block."""
        frozen = self._frozen
        self._frozen = None
        try:
            yield
        finally:
            self._frozen = frozen

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Keep the state from before a validation. One that a checkpoint interrupts is run again from its start."""
        self._before_validation = self._now() | {"marks": dict(self._snapshots)}
        yield
        self._before_validation = None

    def end_pass(self) -> None:
        """Drop the snapshots of the epoch's points, and keep those of the loaders' requests."""
        for snapshots in (self._snapshots, self._to_redo):
            for name in snapshots.keys() - _LOADS:
                del snapshots[name]
        self._batches = None
        self._frozen = None
        self._first_checksum = _no_checksum

    def must_redo(self, name: str) -> bool:
        """Whether the checkpoint has a snapshot of this point that the resumed run has not come to yet."""
        return name in self._to_redo

    def restore_or_snapshot(self, name: str, *, with_orders: bool = True) -> None:
        """Go back to the checkpoint's snapshot of this point, or else take one."""
        if name in self._to_redo:
            self._restore(self._to_redo.pop(name))
        else:
            self._snapshots[name] = self.capture(with_orders=with_orders)

    def undoing_draws(self) -> AbstractContextManager[None]:
        """Until a resumed run has caught up, undo what the block draws."""
        if self.saved is None:
            return _NOTHING
        return self._returning_to(self.capture())

    def redoing(self, name: str) -> AbstractContextManager[None]:
        """Run the block after `restore_or_snapshot`. If that has gone back, return to the present afterwards."""
        around: AbstractContextManager[None] = _NOTHING
        if self.must_redo(name):
            around = self._returning_to(self.capture())
        self.restore_or_snapshot(name)
        return around

    @contextmanager
    def _returning_to(self, state: State) -> Iterator[None]:
        yield
        self._restore(state)

    def load(self, name: str, request: Callable[[], Any], *, is_new: bool) -> Any:
        """Get a loader. Unless it `is_new`, a resumed run makes it the one that the checkpoint's run had."""
        point = f"load.{name}"
        if is_new and self._to_redo.pop(point, None) is not None:
            # The hook may return a loader that the program has kept, whose workers had been up since an earlier pass.
            kept = self._resumed_at["loaders"].get(name, {}).get("kept_with_workers", ())
            self.start_again([self._pieces[path] for path in kept if path in self._pieces])
        is_redone = self.must_redo(point)
        with self.redoing(point):
            loader = request()
        self._loaders[name] = members_of(loader)
        self.is_reloaded[name] = is_new
        taken: set[int] = set()
        if name != "train" and "train" in self._shuffling:  # The training loader looks after what the two share.
            taken = set(self._shuffling["train"].followed)
        members = {str(index): member for index, member in enumerate(self._loaders[name])}
        known = set(map(id, own_generators(self._loaders[name])))
        self._shuffling[name] = ShuffleState(
            members, self._followed(), taken, known, loaders_keep_state=name == "train"
        )
        if is_redone:
            self._restore_loader(name, self._resumed_at)
            if name != "train":  # For the training loader, these depend on how far the epoch had come.
                self._restore_validation_states()
                self.start_again(self.had_live_workers(name))
        return loader

    def had_live_workers(self, name: str) -> list[Any]:
        """Return the loaders whose workers were up when the checkpoint's run began the pass that comes next."""
        state = self._to_redo.get("iter", self._resumed_at) if name == "train" else self._resumed_at
        live = state["loaders"].get(name, {}).get("live_workers", [])
        return [loader for loader, was_live in zip(self._loaders[name], live, strict=False) if was_live]

    def start_again(self, loaders: list[Any]) -> None:
        """Stand in for a pass that the checkpoint's run had made, so that the next `iter` is not the first."""
        before = self.capture()
        for loader in loaders:
            iter(loader)
        self._restore(before)

    def shuffles_outside_state(self, index: int) -> bool:
        return self._shuffling["train"].shuffles_outside_state(index)

    def holds_iterator(self, index: int) -> bool:
        return self._shuffling["train"].holds_iterator(index)

    def had_buffered_samples(self, index: int) -> bool:
        """Whether a stream of that training loader held any when the checkpoint's run began its pass."""
        parts = self._to_redo.get("iter", self._resumed_at)["loaders"].get("train", {}).get("attributes", {})
        return any(BUFFERS in state for path, state in parts.items() if f"{path}.".startswith(f"{index}."))

    def has_hidden_state(self, loader: Any) -> bool:
        return has_hidden_state(loader, partial(self._restore, self.capture()))

    def note_started_pass(self) -> None:
        """Call this at the end of the block of `redoing("iter")`."""
        if self.saved is None or self.must_redo("pull.0"):
            return
        if self._position.pulled or self.pulls_at_checkpoint():
            self._to_redo["pull.0"] = self._snapshots["pull.0"] = self.capture()  # It followed at once.

    def follow(self, batches: LoaderPass, *, pulls_at_once: bool) -> None:
        """Observe the first pull, where a sampler shuffles, and go on only if a lookahead draws random numbers.

        If it `pulls_at_once`, that pull needs no snapshot besides the one from the start of the pass.
        """
        self._batches = batches
        self.is_observing = True
        self._lookahead_draws = False
        self._skips_first_snapshot = pulls_at_once and self.saved is None and not self.must_redo("pull.0")

    def before_pull(self, batches: LoaderPass) -> None:
        if batches.fetched or not self._skips_first_snapshot:
            self.restore_or_snapshot(f"pull.{batches.fetched}", with_orders=not batches.fetched)

    def after_pull(self, batches: LoaderPass, batch: Any) -> None:
        number = batches.fetched
        if not number:
            self._first_checksum = deferred_fingerprint(batch)
        elif (trained := min(number, self._position.pulled) - 1) > 0:
            # No checkpoint goes back to a batch that has been trained on. `pull.0` stays, for the shuffle.
            self._snapshots.pop(f"pull.{trained}", None)
        if number and not self._lookahead_draws:
            self._lookahead_draws = self.capture(with_orders=False) != self._snapshots[f"pull.{number}"]
        self.is_observing = bool(batches.lookahead) and (not number or self._lookahead_draws)

    def before_transfer_ahead(self, *, has_batch: bool) -> None:
        self._snapshots.pop("transfer", None)
        if has_batch:
            self._snapshots["transfer"] = self.capture(with_orders=False)

    def transferring_first(self) -> AbstractContextManager[None]:
        """Redo a transfer that the checkpoint's run had made ahead, from the random state before its latest step."""
        return self.redoing("transfer") if self.must_redo("transfer") else _NOTHING

    def before_restart(self, index: int) -> None:
        name = f"restart.{index}"
        if self.saved is not None and name in self.saved["marks"]:  # Only the latest restart's order still matters.
            self._to_redo[name] = self.saved["marks"][name]
        self.restore_or_snapshot(name)

    def pulls_at_checkpoint(self) -> int | None:
        """Return how often the checkpoint's run had pulled in its pass, if that is known."""
        return None if self.saved is None else self.saved.get("pulls")

    def replayed_alike(self, batches: LoaderPass) -> bool:
        """Look as far ahead as the checkpoint's run had, and compare those batches and the epoch's first with its."""
        if self.saved is None:
            return True
        if not batches.look_ahead(len(self.saved["in_hand"])):
            return False
        waiting = zip(self.saved["in_hand"], self._now()["in_hand"], strict=False)
        return self._first_checksum() == self.saved["first_batch"] and all(then == now for then, now in waiting)

    def go_back_to(self, name: str) -> None:
        """Restore the checkpoint's snapshot of this point, even if the resumed run has passed it."""
        if self.saved is not None and name in self.saved["marks"]:
            self._restore(self.saved["marks"][name])

    def jump_to_checkpoint(self) -> None:
        if self.saved is not None:
            self._restore(self._resumed_at)

    def undo_sanity_check(self) -> None:
        """Put the validation loaders back where the checkpoint has them."""
        if self.saved is not None and "val" in self._loaders and "load.val" in self.saved["marks"]:
            self._restore_validation_states()

    def caught_up(self, *, replayed: bool) -> None:
        """End the resuming, and keep only the snapshots of points that are still ahead.

        `replayed` says that the epoch had had batches.
        """
        if replayed:
            self.jump_to_checkpoint()
        still_ahead = ("load.", "transfer") if replayed else ("load.", "pull.")
        self._to_redo = {name: state for name, state in self._to_redo.items() if name.startswith(still_ahead)}
        self.saved = None

    def capture(self, *, with_orders: bool = True) -> State:
        """Return the state of the global generators, and of all that the loaders and the program shuffle with."""
        loaders = {
            name: {
                "generators": [randomness.as_bytes(generator.get_state()) for generator in own_generators(members)],
                "live_workers": [has_live_workers(loader) for loader in members],
                "kept_with_workers": self._kept_with_workers(members),
                "attributes": self._shuffling[name].capture(with_orders=with_orders),
            }
            for name, members in self._loaders.items()
        }
        program = self._of_program.capture(with_orders=with_orders)
        return {**randomness.capture(self._device), "loaders": loaders, "program": program, "with_orders": with_orders}

    def _kept_with_workers(self, loaders: list[Any]) -> list[str]:
        """Return where the program has those of the loaders whose persistent workers are up."""
        if not self._pieces:
            return []
        live = {id(loader) for loader in loaders if has_live_workers(loader) and not is_stateful(loader)}
        return [path for path, piece in self._pieces.items() if id(piece) in live]

    def _now(self) -> State:
        """Return what a checkpoint holds of this moment."""
        waiting = () if self._batches is None else self._batches.waiting
        states = {index: copy.deepcopy(loader.state_dict()) for index, loader in self._validation_loaders_with_state()}
        return {
            "random": self.capture() | {"validation_states": states},
            "in_hand": [fingerprint(batch) for batch in waiting],
            "pulls": 0 if self._batches is None else self._batches.pulls,
        }

    def _followed(self) -> Followed:
        groups = (self._of_program, *self._shuffling.values())
        return {key: part for group in groups for key, part in group.followed.items()}

    def _restore(self, state: State) -> None:
        if "program" in state:
            self._of_program.restore(state["program"], with_orders=state["with_orders"])
        for name in self._loaders:
            self._restore_loader(name, state)
        randomness.restore(state, self._device)  # Last, since a dataset's `set_epoch` may draw.

    def _restore_loader(self, name: str, state: State) -> None:
        if (saved := state["loaders"].get(name)) is None:
            return
        for generator, raw in zip(own_generators(self._loaders[name]), saved["generators"], strict=False):
            generator.set_state(randomness.from_bytes(raw))
        self._shuffling[name].restore(saved.get("attributes", {}), with_orders=state.get("with_orders", True))

    def _validation_loaders_with_state(self) -> list[tuple[int, Any]]:
        """Return the loaders that may go on where the previous validation has left them, each with its index."""
        loaders = enumerate(self._loaders.get("val", ()))
        return [
            (index, loader) for index, loader in loaders if is_stateful(loader) and not starts_each_pass_afresh(loader)
        ]

    def _restore_validation_states(self) -> None:
        """Give the validation loaders their `state_dict` back.

        Load a state only where the attributes fall short: it can make a loader take a finished pass up again.
        """
        saved = self._resumed_at.get("validation_states", {})
        for index, loader in self._validation_loaders_with_state():
            if index in saved and repr(loader.state_dict()) != repr(saved[index]):
                loader.load_state_dict(copy.deepcopy(saved[index]))
        for index, loader in enumerate(self._loaders["val"]):
            if index not in saved and (isinstance(loader, Iterator) or self._shuffling["val"].holds_iterator(index)):
                warn_inexact("a validation loader reads from an iterator, which earlier validations had moved on")

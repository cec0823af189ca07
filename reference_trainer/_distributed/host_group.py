"""The trainer's own collectives.

They run on the host, in a process group of their own, so they never wait for a device or pair up with a user's.

Each is a *meeting*: every rank sends a few numbers to all the others, and waits for theirs. One of the numbers stands
for the *occasion*, the words with which the caller says what the meeting is for. The others count what the rank has
done since the previous meeting. So ranks that have gone different ways get an error, and not each other's data.

A *unit* is a sharded layer. A rank that needs one whole asks at a meeting, and the others *lend* their parts of it from
whichever meeting they are waiting at.
"""

from __future__ import annotations

import threading
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._distributed import process_groups, watch
from reference_trainer._distributed.mail import Mail
from reference_trainer.profilers import PassThroughProfiler, Profiler
from spec.profiling.phases import WAITING_ROW

_Value = TypeVar("_Value")

_SAME_ON_ALL = (
    "Every rank has to make the same collective calls, in the same order: `save_checkpoint`, `all_gather`, "
    "`self.log(sync_dist=True)` and the backward pass are among them."
)
_UNEVEN = (
    "Evaluation does not pad, so a rank may have a batch fewer, and its steps cannot run collectives. Run them when "
    "the epoch ends, or give the loader a `DistributedSampler`, which pads."
)
_UNUSED = (
    "A backward pass waits like this if `training_step` returns `None` on only some ranks, or if a parameter gets no "
    "gradient, which needs `DDPStrategy(find_unused_parameters=True)`."
)
_OTHER_LAYERS = (
    "run different sharded layers. Have them run the same ones in the same order, or keep the layers that they choose "
    "between in one unit."
)
_NO_UNIT = -1


class _Statement(NamedTuple):
    """What one rank says at a meeting. The counts are since the previous meeting."""

    occasion: int
    """A checksum of its words."""
    exchanges: int
    """The backward passes that have exchanged gradients."""
    collectives: int
    """Those that it has begun in the program's own groups."""
    gathers: int
    """A checksum of the order in which it has gathered sharded layers."""
    number: int
    """What the caller wants the other ranks to know."""
    unit: int
    """The sharded layer that it asks for, or `_NO_UNIT`."""


class _Answers(NamedTuple):
    """What one round of a meeting has brought."""

    numbers: list[int]
    """Each rank's `_Statement.number`."""
    wanted: int
    """The sharded layer that all ranks are to gather now for one that has asked, or `_NO_UNIT`."""


class HostGroup:
    """All ranks of the job, as a group that holds meetings and passes on a failure."""

    def __init__(self, store: dist.Store, timeout: timedelta, *, owns_default_group: bool) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.failed = False
        """From then on, nothing here communicates."""
        self.agreed_exit: BaseException | None = None
        """What all ranks raise when they stop for a signal. It is no failure."""
        self.has_exited = False
        """Whether this rank's failure was a `SystemExit` with a status, as from a signal that could not wait."""
        self.uneven = False
        """Set while some ranks evaluate batches that the others have no counterpart of."""
        self._profiler: Profiler = PassThroughProfiler()
        self._before_closing: Callable[[], None] | None = None
        self._owns_default_group = owns_default_group
        self._group: Any = dist.new_group(backend="gloo", timeout=timeout)
        self._aborting = threading.Lock()
        self._exchanges = 0
        """How many backward passes have exchanged gradients since the latest meeting."""
        self._gathers = 0
        """A checksum of the order in which sharded layers have been gathered since the latest meeting."""
        self._lend: Callable[[int], None] | None = None
        self._hangs_up = False
        self._latest = (0, self._collectives())
        """How many meetings this rank has come to, and its collectives up to the latest.

        They are one value because the watch's thread reads them, and must not find one changed without the other.
        """
        self.watch = watch.Watch(store, self.rank, self.size, self._position, self._interrupt)
        self.mail = Mail(store, timeout, lambda: self.failed or self.watch.failure is not None)

    def is_open(self) -> bool:
        return process_groups.is_registered(self._group)

    def expect_exit(self, stop: BaseException | None) -> None:
        self.agreed_exit = stop

    def set_uneven(self, uneven: bool) -> None:
        self.uneven = uneven

    def call_before_closing(self, release: Callable[[], None] | None) -> None:
        self._before_closing = release

    @contextmanager
    def timed_by(self, profiler: Profiler) -> Iterator[None]:
        """In this block, waiting for the other ranks has a row in the profile."""
        outer = self._profiler
        self._profiler = profiler
        try:
            yield
        finally:
            self._profiler = outer

    def count_exchange(self) -> None:
        """Note a backward pass that exchanges gradients. The next meeting checks that every rank has had it."""
        self._exchanges += 1

    def note_gather(self, unit: int) -> None:
        """Note that a sharded layer is gathered. The next meeting checks that every rank has gathered the same ones."""
        self._gathers = zlib.crc32(unit.to_bytes(4), self._gathers)

    @contextmanager
    def lending(self, lend: Callable[[int], None]) -> Iterator[None]:
        """In this block, `lend` takes part in the gathers that other ranks ask for, while this one is at a meeting."""
        outer = self._lend
        self._lend = lend
        try:
            yield
        finally:
            self._lend = outer

    def ask_for(self, unit: int) -> None:
        """Wait until all ranks are about to gather that sharded layer, wherever the others are."""
        occasion = "the weights of a sharded layer"
        self._guarded(occasion, lambda: self._meet(occasion, 0, unit))

    def hang_up_on_failure(self) -> None:
        """Have a failure close this rank's sockets.

        Sharded tensors keep their process groups alive, so destroying those would free no rank that waits in one.
        """
        self._hangs_up = True

    @contextmanager
    def watched(self) -> Iterator[None]:
        """In this block, an error is the whole job's failure, and that of another rank is noticed."""
        outer = self.watch.active
        self.watch.active = True
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise
        finally:
            self.watch.active = outer

    @contextmanager
    def together(self, occasion: str) -> Iterator[None]:
        """Every rank waits for the others at the end of the block, and learns of an error in theirs."""
        with self.watched():
            yield
            self.meet(f"the end of {occasion}")

    def meet(self, occasion: str, number: int = 0) -> list[int]:
        """Wait for every rank to come to the same occasion, and return each one's number."""
        return self._guarded(occasion, lambda: self._meet(occasion, number))

    def gather(self, occasion: str, value: _Value) -> list[_Value]:
        """Return every rank's `value`. They travel by way of pickle."""
        found: list[Any] = [None] * self.size
        self._then(occasion, lambda: dist.all_gather_object(found, value, self._group))
        return found

    def gather_on_first(self, occasion: str, value: _Value) -> list[_Value]:
        """`gather`, for large values: the other ranks get an empty list."""
        found: list[Any] | None = None if self.rank else [None] * self.size
        self._then(occasion, lambda: dist.gather_object(value, found, 0, self._group))
        return found or []

    def broadcast(self, occasion: str, value: _Value, source: int = 0) -> _Value:
        """Return the `value` of the rank `source`."""
        box = [value]
        self._then(occasion, lambda: dist.broadcast_object_list(box, source, self._group))
        return box[0]

    def fail(self, error: BaseException) -> None:
        """Tell the others without a collective, note on `error` which rank failed first, and hang up."""
        if self.failed or error is self.agreed_exit:
            return
        self.failed = True
        self.has_exited = isinstance(error, SystemExit) and bool(error.code)
        text = "".join(traceback.format_exception(error)).rstrip()[-20_000:].encode(errors="replace").decode()
        own = f"Rank {self.rank} of {self.size} failed first:\n{text}"
        first = self.watch.report(own)
        if first != own:
            error.add_note(f"This is rank {self.rank}. {first}")
        elif "gloo/transport" in str(error) or isinstance(error, dist.DistError):
            error.add_note(f"Rank {self.rank} has lost another rank, which was killed, has exited or hangs.")
        else:
            error.add_note(f"Raised on rank {self.rank} of {self.size}.")
        self._release()
        # On NCCL, destroying a group or copying from the device would wait for collectives that can no longer end.
        with self._aborting:
            if self._owns_default_group:
                if self._hangs_up:
                    process_groups.close_sockets()
                process_groups.abort_groups()
            else:
                process_groups.abort_collectives()
        self.close()

    def close(self) -> None:
        """Leave the group, and stop the watch.

        A group's sockets close with the last reference to it, which frees any rank that waits on them.
        """
        self._release()
        if self.is_open():
            dist.destroy_process_group(None if self._owns_default_group else self._group)
        self._group = None
        self.watch.stop()  # Last, since any of those steps can get stuck.

    def _release(self) -> None:
        """Have the wrapper of the module let go of its process group.

        That has to happen while the group is registered. If DDP held the last reference, it would wait for gloo under
        the GIL.
        """
        if self._before_closing is not None:
            self._before_closing()

    def _interrupt(self) -> None:
        """Abort the collectives on the device. The watch's thread calls this.

        Another rank has failed, and this one may be waiting for a device that waits for that rank.
        """
        with self._aborting:
            if not self.failed:
                process_groups.abort_collectives()

    def _then(self, occasion: str, exchange: Callable[[], Any]) -> None:
        """Meet, and so make sure that all ranks are here for the same exchange, before running it."""
        self.meet(occasion)
        self._guarded(occasion, exchange)

    def _guarded(self, occasion: str, work: Callable[[], _Value]) -> _Value:
        """Run a collective, unless the job is over. An error in it is the whole job's failure."""
        if self.failed or not self.is_open():
            raise RuntimeError(f"There is no collective for {occasion}: the job has failed, or its group is closed.")
        with self.watched(), torch.inference_mode(False):  # Gloo's threads could not write to tensors made in it.
            return work()

    def _meet(self, occasion: str, number: int, unit: int = _NO_UNIT) -> list[int]:
        """Hold rounds of a meeting until no other rank's request for a sharded layer stands before this rank's own."""
        while (answers := self._compare(occasion, number, unit)).wanted != unit:
            assert self._lend is not None
            self._lend(answers.wanted)
        return answers.numbers

    def _compare(self, occasion: str, number: int, unit: int) -> _Answers:
        """Hold one round of a meeting, and raise if the ranks have gone different ways."""
        statements = self._exchange_statements(occasion, number, unit)
        # If ranks ask for different layers, all serve the lowest first. The others ask again in the next round.
        wanted = min({said.unit for said in statements} - {_NO_UNIT}, default=_NO_UNIT)
        # A rank that asks for a layer is on its way to the others' occasion, so it may name another.
        if wanted == _NO_UNIT and len({said.occasion for said in statements}) > 1:
            raise self._at_different_occasions(statements, occasion)
        for counts in ([said.exchanges for said in statements], [said.collectives for said in statements]):
            if len(set(counts)) > 1:
                raise self._left_alone(counts.index(max(counts)), occasion)
        if len({said.gathers for said in statements}) > 1:
            raise MisconfigurationException(f"On their way to {occasion}, the ranks have {_OTHER_LAYERS}")
        return _Answers([said.number for said in statements], wanted)

    def _exchange_statements(self, occasion: str, number: int, unit: int) -> list[_Statement]:
        """Send this rank's statement, start its counts afresh, and return every rank's statement."""
        meetings, before = self._latest
        now = self._collectives()
        all_begun = now.total - before.total
        # A rank that is alone in a collective on the host never gets here. One that has only queued it does.
        begun = all_begun if self.uneven else now.on_device - before.on_device
        checksum = zlib.crc32(occasion.encode(errors="replace"))
        own = torch.tensor(_Statement(checksum, self._exchanges, begun, self._gathers, number, unit), device="cpu")
        received = [torch.empty_like(own) for _ in range(self.size)]
        self._latest = (meetings + 1, now)
        self._exchanges = 0
        self._gathers = 0
        wait = self._profiler.timed(WAITING_ROW, self._wait)
        wait(self._group.allgather([received], [own]), occasion, (meetings, all_begun))
        return [_Statement(*numbers.tolist()) for numbers in received]

    def _at_different_occasions(self, statements: list[_Statement], occasion: str) -> MisconfigurationException:
        """Return the error that says where two ranks are. All ranks call this, to exchange their occasions' words."""
        places: list[Any] = [None] * self.size
        dist.all_gather_object(places, (occasion, self.uneven), self._group)
        words = [place for place, _ in places]
        other = next(rank for rank, said in enumerate(statements) if said.occasion != statements[0].occasion)
        advice = _UNEVEN if any(is_uneven for _, is_uneven in places) else _SAME_ON_ALL
        if len({said.exchanges for said in statements}) > 1:
            advice += f" {_UNUSED}"
        return MisconfigurationException(f"Rank 0 has come to {words[0]}, but rank {other} to {words[other]}. {advice}")

    def _wait(self, work: Any, occasion: str, position: watch.Position) -> None:
        """Wait for the other ranks' statements, and raise if one of them has failed or can no longer come."""
        suspect = None
        while True:
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=watch.INTERVAL))
            if work.is_completed():
                work.wait()  # Raises the collective's own error, if it has one.
                return
            if self.watch.failure is not None:
                raise RuntimeError("Another rank has failed.")
            earlier = suspect
            suspect = self.watch.rank_ahead_of(position)
            # Only a rank that is found there twice in a row is taken to be stuck.
            if suspect is not None and suspect == earlier:
                raise self._left_alone(suspect, occasion)

    def _left_alone(self, rank: int, occasion: str) -> MisconfigurationException:
        """Return the error for a rank that is in a collective which no other rank will join."""
        return MisconfigurationException(
            f"Rank {rank} has begun a collective that the others passed on their way to {occasion}. "
            + (_UNEVEN if self.uneven else f"{_SAME_ON_ALL} {_UNUSED}")
        )

    def _position(self) -> watch.Position:
        meetings, before = self._latest
        return meetings, self._collectives().total - before.total

    def _collectives(self) -> process_groups.Collectives:
        """Count the collectives that this rank has begun in the program's groups of all ranks."""
        return process_groups.count_collectives(self.size, but_for=self._group)

"""Times the spans of any thread, and keeps those of one thread in a call tree."""

import inspect
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from threading import RLock, get_ident
from time import perf_counter
from typing import Any

from spec.profiling.call_tree import CallTree, OpenSpan
from spec.profiling.cuda_clock import CudaClock
from spec.profiling.garbage import Collections
from spec.profiling.groups import NO_GROUP, GroupRows
from spec.profiling.loaders import Meter
from spec.profiling.node import Node, SoFar
from spec.profiling.phases import is_trainers
from spec.profiling.places import users_frame
from spec.profiling.profile import Profile
from spec.profiling.record import Clock, Stall
from spec.profiling.rows import EVALUATION_SPAN, RowPath, as_shown
from spec.profiling.sampler import NOTED_SECONDS, STALL_SECONDS, Sampler, Standing
from spec.profiling.trace import Trace

_ENTRY_POINT = "[Trainer]."
_SAVING = "[Trainer].save_checkpoint"
_WAITING = "[Trainer].wait_for_"
_FETCHES_AT_ONCE = 256
MOST_OWN_NAMES = 1000
FURTHER_SPANS = "(further spans)"
"""The row of all the user's spans whose names come after the first `MOST_OWN_NAMES`."""
_lock = RLock()
if hasattr(os, "register_at_fork"):  # A loader's worker may be forked while another thread holds the lock.
    os.register_at_fork(after_in_child=lambda: globals().update(_lock=RLock()))


class Recorder:
    """The tree follows the thread that runs an entry point, and between entry points the one that made the recorder.

    A span of any other thread is counted beside the tree, without self time, since the tree covers that time already.
    """

    def __init__(
        self, clock: Callable[[], float] = perf_counter, trace_window: int = 0, stall_seconds: float = STALL_SECONDS
    ) -> None:
        self.trace = Trace(trace_window) if trace_window else None
        self.tree = CallTree(self.trace)
        self.phases: dict[str, str] = {}
        """See `phases.added_phases`."""
        self.timed_on: Clock = "host"
        self.thread = self._maker = get_ident()
        self.cuda: CudaClock | None = None
        self.evaluating = False
        self._clock = clock
        self._prepare_sampling(stall_seconds)
        self._entry_points: list[str] = []
        self._own_names: set[str] = set()
        self._beside: dict[tuple[int, str], list[OpenSpan]] = {}

    def _prepare_sampling(self, stall_seconds: float) -> None:
        self._uncounted_fetches: deque[tuple[tuple[str, str], float, float]] = deque()
        self.callers_of_trainers: dict[str, int] = {}
        """For each running entry point, the id of the user's frame that has called it."""
        self.collections = Collections(self._clock, self._top_of_tree(), _path_of)
        self.sampler = Sampler(self, stall_seconds)

    def _top_of_tree(self) -> Callable[[], Node]:
        return partial(attrgetter("tree.top"), self)

    def start(self, name: str) -> None:
        thread = get_ident()
        is_entry_point = name.startswith(_ENTRY_POINT)
        with _lock:
            if len(self._own_names) < MOST_OWN_NAMES and name not in self._own_names and _is_own(name):
                self._own_names.add(name)
            name = self._row_of(name)
            if is_entry_point and thread != self.thread and self._gives_way_to(name):
                self._follow(thread)
            if thread != self.thread:
                self._beside.setdefault((thread, name), []).append(OpenSpan(self.tree.root.child(name), self._clock()))
                return
            if is_entry_point:
                if not name.startswith(_WAITING):  # Those come at every step, and are no call of the user's.
                    self.callers_of_trainers[name] = id(users_frame(inspect.currentframe()))
                self._entry_points.append(name)
            if self.cuda is None:
                self.tree.start(name, self._clock())
            else:
                self.cuda.start(name)

    def stop(self, name: str) -> None:
        now = self._clock()
        thread = get_ident()
        with _lock:
            name = self._row_of(name)
            key = self._started_beside(thread, name) if self._beside else None
            if key is not None:
                self.tree.record_outside(self._beside[key].pop(), now)
                if not self._beside[key]:
                    del self._beside[key]
                return
            if self.evaluating and self._entry_points[:1] == [name]:
                self.set_evaluating(False)
                now = self._clock()
            if self.cuda is None:
                self.tree.stop(name, now)
            else:
                self.cuda.stop(name)
            if name in self._entry_points:
                self._entry_points.remove(name)
                self.callers_of_trainers.pop(name, None)
                self.thread = self.thread if self._entry_points else self._maker

    def _row_of(self, name: str) -> str:
        """Return a span's row. Many share the last, since a step number in a name would cost memory at every step."""
        has_row = len(self._own_names) < MOST_OWN_NAMES or name in self._own_names
        return name if has_row or not _is_own(name) else FURTHER_SPANS

    def stop_at(self, name: str, then: float) -> None:
        """Stop an outermost span as of an earlier time. A device's clock cannot be turned back."""
        with _lock:
            if self.cuda is None:
                self.collections.forget_after(then)
                self.sampler.samples.forget_after(then)
            if self.cuda is None and self.evaluating:
                self.evaluating = False
                self.tree.stop(EVALUATION_SPAN, max(then, self.tree.top.started))
            if self.cuda is None:
                self.tree.stop(name, then)
            else:
                self.set_evaluating(False)
                self.cuda.stop(name)

    def follow_this_thread(self) -> None:
        with _lock:
            self._maker = get_ident()
            self._follow(self._maker)

    def set_evaluating(self, evaluating: bool) -> None:
        """Mark where a pass of validation begins or ends. Both belong directly inside one span."""
        if evaluating != self.evaluating and get_ident() == self.thread:
            self.evaluating = evaluating
            (self.start if evaluating else self.stop)(EVALUATION_SPAN)

    def listen_to(self, meter: Meter) -> None:
        """Count a dataset's and a `collate_fn`'s time beside the tree, which has the wait for them already."""
        rows = meter.rows
        waiting = self._uncounted_fetches
        # Counting many at once takes a fraction of the time, which shows if the step itself has to fetch.
        at_once = 1 if meter.in_workers else _FETCHES_AT_ONCE

        def note(in_dataset: float, in_collate: float, stack: tuple[str, ...]) -> None:
            waiting.append((rows, in_dataset, in_collate))
            if len(waiting) >= at_once:
                self._count_fetches()
            if stack:
                self.sampler.note(Stall(rows[in_collate > in_dataset], max(in_dataset, in_collate), stack))

        meter.stall_seconds = self.sampler.stall_seconds
        meter.timers.append(note)

    def _count_fetches(self) -> None:
        with _lock:
            while self._uncounted_fetches:
                rows, in_dataset, in_collate = self._uncounted_fetches.popleft()
                self.tree.count_beside(rows[0], in_dataset)
                self.tree.count_beside(rows[1], in_collate)

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Put `function` in a span on the host's clock."""
        return self.timed_together([(name,)], (name,), function)

    def timed_together(
        self, rows: Sequence[RowPath], working: RowPath, function: Callable[..., Any]
    ) -> Callable[..., Any]:
        """Put `function` in the nested spans of `working`, which share one timing. Other rows count, with no time.

        The usual case of `start` and `stop` is written out, since every step runs it several times.
        """
        if not rows:
            return function
        tree = self.tree
        clock = self._clock
        paths = GroupRows(tuple(rows), working)
        latest = NO_GROUP

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal latest
            if get_ident() != self.thread:
                return self._in_spans(working, function, args, kwargs)
            group = latest
            if group.parent is not tree.top:
                group = latest = tree.groups.under(tree.top, paths)
            started = clock()
            for node in group.open:
                node.started = started
            tree.top = group.innermost
            try:
                result = function(*args, **kwargs)
            except BaseException:
                self._stop_all(working)  # The idle rows do not count, since most of them have not been reached.
                raise
            if tree.top is group.innermost and not tree.stopped_early:
                tree.top = group.parent
                group.durations.append(clock() - started)
            else:
                self._stop_all(working)
                group.untimed += 1
            if len(group.durations) >= group.room:
                with _lock:
                    tree.groups.make_room(group)
            return result

        return call

    def counter(self, rows: Sequence[RowPath]) -> Callable[..., None]:
        """Return a function that does nothing but count in those rows. It reads no clock."""
        tree = self.tree
        paths = GroupRows(tuple(rows), ())
        latest = NO_GROUP

        def count(*args: Any) -> None:
            nonlocal latest
            if get_ident() == self.thread:
                group = latest
                if group.parent is not tree.top:
                    group = latest = tree.groups.under(tree.top, paths)
                group.untimed += 1
                if not group.room:
                    with _lock:
                        tree.groups.make_room(group)

        return count

    def recent_durations(self) -> dict[str, list[float]]:
        """Return the latest durations of each span name."""
        self.now()
        with _lock:
            self.tree.groups.settle()
            return {name: list(durations) for name, durations in list(self.tree.recent.items()) if durations}

    def open_spans(self) -> dict[str, float]:
        """Return the start of each open span, on any thread."""
        beside = {name: span.started for (_, name), spans in list(self._beside.items()) for span in spans}
        return {name: start for name, start in (self._open_in_tree() | beside).items() if name != EVALUATION_SPAN}

    def now(self) -> float:
        """Return the time, once the tree holds everything up to it."""
        return self._clock() if self.cuda is None else self.cuda.catch_up()

    def snapshot(self, now: float | None = None, rename: Callable[[str], str] = str) -> Profile:
        """Return the profile. With `now`, the open spans count up to then, and the device is not waited for."""
        self._count_fetches()
        if now is None:
            now = self.now()
        with _lock:
            measured = self.tree.rows(now)
        shares = self.sampler.samples.shares(list(self.collections.moved_out_of(measured)), rename)
        rows = as_shown(shares.rows, rename)
        stalled = {rename(row) for row in list(self.sampler.longest)}
        usual = {row.name: row.p50 for row in rows if row.name in stalled and row.calls > 1}
        stalls = [
            Stall(rename(row), seconds, stack)
            for row, seconds, stack in sorted(self.sampler.longest.values(), key=lambda stall: -stall.seconds)
            if seconds >= min(self.sampler.stall_seconds, max(NOTED_SECONDS, 10 * usual.get(rename(row), seconds)))
        ]
        return Profile(
            rows,
            self.timed_on,
            phases=self.phases | shares.phases,
            stalls=stalls,
            lines=shares.lines,
            spots=shares.spots,
            growth={rename(row): growth for row, growth in self.sampler.history.growth().items()},
        )

    def standing(self) -> Standing:
        """Return where the followed thread is. Any thread may ask, as for the next two."""
        if (cuda := self.cuda) is not None:
            return Standing(_path_of(tuple(cuda.open_spans)), cuda.marked_at)
        top = self.tree.top
        return Standing(top.path(), max(node.started for node in (top, *top.children.values())))

    def host_time(self) -> float:
        return self._clock()

    def figures_so_far(self) -> list[SoFar]:
        self._count_fetches()
        with _lock:
            return self.tree.figures_so_far(self._clock())

    def enter_cuda(self, event: type, stream: Any, capturing: Callable[[], bool]) -> None:
        """Time with `torch.cuda.Event` on the run's stream. `capturing` tells whether that is being captured."""
        with _lock:
            self.tree.groups.settle()  # The device's clock writes to the tree without the lock.
        self.cuda = self.cuda or CudaClock(self.tree, self._clock, event, stream, capturing)
        self.timed_on = "cuda"
        self.collections.where = partial(tuple, self.cuda.open_spans)

    def leave_cuda(self) -> None:
        self.now()
        self.cuda = None
        self.collections.where = self._top_of_tree()

    def _open_in_tree(self) -> dict[str, float]:
        return dict(self.tree.open_spans() if self.cuda is None else self.cuda.open_spans)

    def _started_beside(self, thread: int, name: str) -> tuple[int, str] | None:
        """Return the key of the span to stop, unless that is the tree's.

        A thread stops its own span of that name if it has one, else the tree's, else another thread's.
        """
        if thread != self.thread and (thread, name) in self._beside:
            return thread, name
        keys = sorted((key for key in self._beside if key[1] == name), key=lambda key: key[0] != thread)
        return keys[0] if keys and name not in self._open_in_tree() else None

    def _gives_way_to(self, entry_point: str) -> bool:
        """Return whether another thread's entry point takes the tree. A run takes it from one that only saves."""
        return not self._entry_points or (self._entry_points == [_SAVING] and entry_point != _SAVING)

    def _follow(self, thread: int) -> None:
        self.leave_cuda()
        for span in self.tree.take_open_spans(self._clock()):
            self._beside.setdefault((self.thread, span.node.name), []).append(span)
        self.thread = thread
        self._entry_points = []
        self.callers_of_trainers.clear()

    def _stop_all(self, names: RowPath) -> None:
        for name in reversed(names):
            self.stop(name)

    def _in_spans(self, names: RowPath, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with ExitStack() as spans:
            for name in names:
                self.start(name)
                spans.callback(self.stop, name)
            return function(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # Modules and datasets hold profilers, and neither events nor threads can be copied.
        self._count_fetches()
        with _lock:
            self.tree.groups.settle()
        in_place = {"cuda": None, "collections": self.collections.saved(), "sampler": self.sampler.stall_seconds}
        return {"saved_at": self.now(), **vars(self), **in_place}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved_at = state.pop("saved_at")
        vars(self).update(state, thread=get_ident(), _maker=get_ident())
        self._prepare_sampling(state["sampler"])
        self.collections.restore(state.get("collections", {}))
        self.continue_from(saved_at)

    def continue_from(self, then: float) -> None:
        """Go on as if no time had passed since `then`: a clock's origin changes with the machine, and at each boot."""
        gap = self._clock() - then
        self.tree.shift(gap)
        self._beside = {key: [span.shifted(gap) for span in spans] for key, spans in self._beside.items()}


def _path_of(where: Node | tuple[tuple[str, float], ...]) -> RowPath:
    """Return the path of the tree's top, or of a device clock's open spans, which are ahead of the tree."""
    if isinstance(where, Node):
        return where.path()
    return tuple(name for name, _ in where)


def _is_own(name: str) -> bool:
    return name != EVALUATION_SPAN and not is_trainers(name)

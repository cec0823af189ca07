"""Looks at the profiled thread from another one, to tell which line is slow and which call has stalled."""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from random import Random
from threading import Event
from time import monotonic
from typing import NamedTuple, Protocol

from spec.profiling.batch_functions import BatchFunctions
from spec.profiling.garbage import Collections, garbage_path
from spec.profiling.growth import History
from spec.profiling.node import SoFar
from spec.profiling.phases import SAMPLED, WATCHER_ROW, is_program, own_phase
from spec.profiling.places import frame_of, stack_of
from spec.profiling.record import Stall
from spec.profiling.rows import EVALUATION_SPAN, RowPath
from spec.profiling.samples import Part, Samples, sight_of
from spec.profiling.stacks import Stack, read_stack
from spec.profiling.threads import HiddenThread
from spec.profiling.waiting import wait_punctually

STALL_SECONDS = 10.0
"""By default, a call that has lasted this long is reported at once."""
NOTED_SECONDS = 1.0
"""The stack of a call is taken once it has lasted this long."""
_SHORTEST_INTERVAL = 0.01
_LONGEST_INTERVAL = 0.5
"""Each look takes the interpreter from the run, and a long run gives enough samples with fewer of them."""
_IDLE_INTERVAL = 0.05
_LOOKS_SO_FAR = 50
"""Between those bounds, the interval is the seconds sampled so far, or from 1 on their square, divided by this."""


class Standing(NamedTuple):
    """Where the profiled thread is."""

    path: RowPath
    """Of its innermost span."""
    latest_start: float
    """When that span or one directly inside it last started."""


class Sampled(Protocol):
    """What the sampler needs of the recorder."""

    thread: int
    callers_of_trainers: dict[str, int]
    phases: dict[str, str]
    collections: Collections

    def standing(self) -> Standing: ...

    def host_time(self) -> float: ...

    def figures_so_far(self) -> Iterable[SoFar]: ...


def announce(stall: Stall) -> None:
    with suppress(OSError, ValueError):  # The stream may be closed.
        print(f"\n{stall.row} has been running for {stall.seconds:.0f}s:", file=sys.stderr)
        print(*(f"  {line}" for line in stall.stack), sep="\n", file=sys.stderr, flush=True)


class Sampler:
    """Samples a recorder's thread from `start` to `stop`, and has its garbage collections timed for as long."""

    def __init__(self, run: Sampled, stall_seconds: float) -> None:
        self.longest: dict[str, Stall] = {}
        """For each row, its longest call, if that was long enough to be noted."""
        self.stall_seconds = stall_seconds
        self.samples = Samples()
        self.history = History()
        self.batch_functions = BatchFunctions()
        self._run = run
        self._sampled_seconds = 0.0
        self._announced: set[str] = set()
        self._latest = Standing((), 0.0)
        self._since = 0.0
        self._stack: tuple[str, ...] = ()
        self._stopping = Event()
        self._thread: HiddenThread | None = None

    def start(self, also: Callable[[], None] = lambda: None) -> None:
        """Start the sampler's thread, which also calls `also` after each look."""

        def run() -> None:
            chance = Random(0)  # Even intervals could fall in with the steps, and always find the same line.
            while not stopping.is_set():
                interval = self._interval()
                seconds = interval * chance.uniform(0.5, 1.5)
                due = self._run.host_time() + seconds
                if self._latest.path:
                    wait_punctually(seconds, stopping)
                else:
                    stopping.wait(_IDLE_INTERVAL)
                if not stopping.is_set():
                    with suppress(RuntimeError):  # The profiled thread has changed a collection that was being read.
                        self._look(interval, due)
                        also()

        self._run.collections.start()
        stopping = self._stopping = Event()
        self._thread = HiddenThread(run)

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join()
        self._run.collections.stop()

    def note(self, stall: Stall) -> None:
        if stall.row not in self.longest or self.longest[stall.row].seconds < stall.seconds:
            self.longest[stall.row] = stall

    def _interval(self) -> float:
        longest = min(_LONGEST_INTERVAL, self.stall_seconds / 4)
        so_far = max(self._sampled_seconds, self._sampled_seconds**2)
        return max(_SHORTEST_INTERVAL, min(longest, so_far / _LOOKS_SO_FAR))

    def _look(self, interval: float, due: float) -> None:
        run = self._run
        standing = run.standing()
        stack = read_stack(frame_of(run.thread), tuple(run.callers_of_trainers.values()))
        is_in_collection = run.collections.was_running_at(due)  # The look has had to wait for its end.
        run.collections.count_until(standing.latest_start)
        if standing != self._latest:
            self._move_on(standing)
        if not standing.path:
            return
        self._sampled_seconds += interval
        if is_in_collection:
            sight = sight_of(stack._replace(layer=None), garbage_path(standing.path), None)
        else:
            sight = sight_of(stack, standing.path, self._part_of(stack, standing.path, run.phases))
        self.samples.add(sight, interval, run.host_time())
        self._look_for_stall(_row_of(standing.path), monotonic() - self._since + interval / 2)

    def _move_on(self, standing: Standing) -> None:
        """Take note that a span has started or stopped since the last look."""
        self.samples.settle()
        self._latest = standing
        self._since = monotonic()
        self._stack = ()
        if standing.path and self.history.is_due(self._sampled_seconds):
            self.history.add(self._run.figures_so_far(), self._sampled_seconds)

    def _part_of(self, stack: Stack, path: RowPath, phases: Mapping[str, str]) -> Part | None:
        """Return any work of another phase that the span is doing, as when a loop makes its own batches."""
        row = _row_of(path)
        if is_program(path[0]):
            self.batch_functions.note_model_call(stack.around_model)
        if stack.layer is not None:
            return Part(f"modules{SAMPLED}", "forward") if own_phase(row, phases) == "transfer" else None
        if is_program(row) and stack.is_in_watcher:
            return Part(WATCHER_ROW)
        if is_program(row) and (phase := stack.entered_phase):
            return Part(f"torch's code around {phase}{SAMPLED}", phase)
        if is_program(row) and (function := self.batch_functions.running(stack.calls)):
            return Part(f"{function}{SAMPLED}", "fetch")
        return None

    def _look_for_stall(self, row: str, seconds: float) -> None:
        if seconds < min(NOTED_SECONDS, self.stall_seconds) or is_program(row):
            return
        frame = frame_of(self._run.thread)
        if frame is None:
            return
        self._stack = self._stack or stack_of(frame)
        if seconds >= self.stall_seconds and row not in self._announced:
            self._announced.add(row)
            self._stack = stack_of(frame)
            announce(Stall(row, seconds, self._stack))
        self.note(Stall(row, seconds, self._stack))


def _row_of(path: RowPath) -> str:
    """Return the innermost span that has a row."""
    return path[-2] if path[-1] == EVALUATION_SPAN and len(path) > 1 else path[-1]

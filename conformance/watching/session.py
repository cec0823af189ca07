"""What the watcher's parts share in one process: the profile, the rules, and where the run stands."""

import inspect
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from conformance.rules.fetching import Pass
from conformance.trace import Event, Kind, When
from conformance.watching.catalogue import Judgement
from conformance.watching.torch_private import never_compile
from spec.profiling.patches import Patches, looking_like
from spec.profiling.places import is_users, place, users_frame
from spec.profiling.profile import Profile
from spec.profiling.recorder import Recorder
from spec.profiling.rows import Row, as_shown

Enter = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Is given a call's arguments. It returns what `Leave` is to get, or `None` to leave the call alone."""
Leave = Callable[[Any, Any, BaseException | None], None]
"""Is given that, the call's result, and its exception."""
LOOP_ROW = "[Program].loop"
BACKWARD_ROW = "[Torch].backward"
_MOST_FAULTS = 5
WATCHER_FOLDER = os.path.dirname(__file__)


class EntryPoint:
    """One call of a trainer. This base class stands for a trainer that says nothing of its stages."""

    stage: str | None = None
    """"train", "val", "sanity", "test" or "predict"."""
    model: torch.nn.Module | None = None
    """The module whose mode counts for all the modules in it."""
    times_forward = True
    backward_row = BACKWARD_ROW
    in_step = False
    in_hook = False
    called_at = ""

    def __init__(self, row: str) -> None:
        self.row = row
        self.patches = Patches()

    def fetch_row(self, loader: Any) -> str | None:
        """Without its ending. `None` leaves the choice to what is done with the batches."""
        return None

    def position(self) -> tuple[int, int] | None:
        """The epoch and the step, if the trainer counts them."""
        return None


class Session:
    def __init__(self, stall_seconds: float) -> None:
        self.recorder = Recorder(stall_seconds=stall_seconds)
        self.tree = self.recorder.tree
        self.judgement = Judgement()
        self.patches = Patches()
        self.faults: list[str] = []
        self.trainer: tuple[str, str] = ("torch", torch.__version__)
        self.thread: int | None = get_ident()
        """The thread that is watched. `None` once watching is over."""
        self.entry: EntryPoint | None = None
        self.loader: Pass | None = None
        """The pass that gave the latest batch, while it lasts."""
        self.epoch = self.step = self.batches = self.backward_passes = self.updates = 0
        self.rank, self.world_size = 0, 1
        self.is_busy = False
        """Inside a fetch, a forward pass or a backward pass, where no further module call counts."""
        self.names: dict[str, Callable[[], str]] = {}
        """Rows whose names depend on what the run does later."""
        self.idle_rows: dict[str, list[str]] = {}
        """For a row, the default hooks that run once with each of its calls and do nothing, so are not wrapped."""
        self.on_first_steps: Callable[[], None] | None = None
        """Is called once, after the next update."""
        self.is_examining = True
        """Whether the present step's gradients are examined. See `routine`."""
        self.examine: Callable[[], None] = lambda: None
        """Has the next few steps examined."""
        self.on_new_pass: Callable[[], None] = lambda: None
        self._outer: list[tuple[EntryPoint | None, int, int, Pass | None]] = []
        self._has_loop = False
        self._active_at = 0.0
        self._events = 0

    def observe(self, function: Any, enter: Enter, leave: Leave) -> Any:
        """`function`, with `enter` before each call and `leave` after it. Compiled code sees the function alone."""
        observer = Observer(self, enter, leave)

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (token := observer.before(args, kwargs)) is None:
                return function(*args, **kwargs)
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                observer.after(token, None, error)
                raise
            observer.after(token, result, None)
            return result

        never_compile(call, nor_what_it_calls=False)
        return looking_like(function, call)

    def ask(self, question: Enter) -> Callable[..., Any]:
        """A function that gives `question`'s answer, or `None` where the watcher is not to act."""
        observer = Observer(self, question)

        def call(*args: Any, **kwargs: Any) -> Any:
            return None if is_dynamo_compiling() else observer.before(args, kwargs)

        never_compile(call, nor_what_it_calls=False)
        return call

    def notice(self, act: Callable[..., None]) -> Callable[..., None]:
        """A callback that is as safe for the program as an observed call."""
        return self.ask(lambda args, _: act(*args))

    def is_watched_thread(self) -> bool:
        return self.thread == get_ident()

    def is_outermost(self, entry: EntryPoint) -> bool:
        return len(self._outer) == 1 and self.entry is entry

    def patch(self, target: Any, name: str, enter: Enter, leave: Leave) -> None:
        self.patches.set(target, name, self.observe(getattr(target, name), enter, leave))

    def timed(self, function: Any, row: str) -> Any:
        """`function` in a span, whenever a trainer or a loop is running."""
        return self.observe(function, lambda *_: self.start(row) if self.entry or self._has_loop else None, self.stop)

    @contextmanager
    def span(self, row: str) -> Iterator[None]:
        observer = Observer(self, lambda *_: self.start(row), self.stop)
        token = observer.before((), {})
        try:
            yield
        finally:
            if token:
                observer.after(token, None, None)

    def start(self, row: str) -> str:
        """Only the watched thread comes here, so this and `stop` can skip the recorder's lock and its rarer cases."""
        if self.entry is None and not self._has_loop:
            self._has_loop = True
            self.recorder.start(LOOP_ROW)
        if self.recorder.cuda is None:
            tree = self.tree
            node = tree.top = tree.top.children.get(row) or tree.top.child(row)
            node.started = perf_counter()
        else:
            self.recorder.cuda.start(row)
        return row

    def stop(self, row: str, *_: object) -> None:
        now = self._active_at = perf_counter()
        tree = self.tree
        node = tree.top
        if self.recorder.cuda is not None:
            self.recorder.cuda.stop(row)
        elif node.name != row or tree.stopped_early or len(node.pending) + 1 >= node.room:
            tree.stop(row, now)
        else:
            tree.top = node.parent
            node.pending.append(now - node.started)

    def set_evaluating(self, evaluating: bool) -> None:
        """For code that has no stages. It holds only directly inside the loop's span."""
        if self._has_loop and evaluating != self.recorder.evaluating and len(self.recorder.open_spans()) == 1:
            self.recorder.set_evaluating(evaluating)

    def begin(self, entry: EntryPoint) -> None:
        if self.entry is None:
            self._end_loop()
        self.examine()
        self._outer.append((self.entry, self.epoch, self.step, self.loader))
        self.entry, self.loader = entry, None
        self.recorder.start(entry.row)

    def end(self, entry: EntryPoint) -> None:
        self.entry, epoch, step, loader = self._outer.pop()
        self.loader = None if loader is None or loader.is_over else loader
        if self.entry is not None:
            self.epoch, self.step = epoch, step
        entry.patches.undo()
        self.recorder.stop(entry.row)
        if self.entry is None:
            self.recorder.leave_cuda()

    def _end_loop(self) -> None:
        """A plain loop has no end to observe, so it ends with the last call that was seen."""
        if self._has_loop:
            self._has_loop = False
            self.recorder.stop_at(LOOP_ROW, self._active_at)

    def adopt_thread(self) -> None:
        """A program may train in another thread than the one that began watching."""
        if self.thread is not None and self.entry is None and self.thread != get_ident():
            self._end_loop()
            self.thread = get_ident()
            self.recorder.follow_this_thread()

    def time_on(self, device: torch.device) -> None:
        if device.type == "cuda" and self.recorder.cuda is None:
            stream = torch.cuda.current_stream(device)
            self.recorder.enter_cuda(torch.cuda.Event, stream, torch.cuda.is_current_stream_capturing)

    def note_ranks(self) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.rank, self.world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def here(self) -> str:
        """The innermost line of the user's that is running."""
        frame = users_frame(inspect.currentframe())
        return "" if frame is None else place(frame.f_code.co_filename, frame.f_lineno)

    def when(self, where: str = "") -> When:
        return When(self.epoch, self.step, where)

    def catch_up(self) -> None:
        """Ask the trainer where it stands."""
        if self.entry is not None and (position := self.entry.position()):
            self.epoch, self.step = position

    def emit(self, kind: Kind, name: str = "", /, **data: Any) -> None:
        self._events += 1
        event = Event(kind, name, 0, self._events, data)
        for rule in self.judgement.listeners[id(kind)]:
            try:
                rule.see(event)
            except Exception:
                self.fault()

    def fault(self) -> None:
        """Keep the exception that is being handled for the report. The run goes on."""
        text = traceback.format_exc(limit=-3)
        if len(self.faults) < _MOST_FAULTS and text not in self.faults:
            self.faults.append(text)

    def profile(self, *, is_over: bool) -> Profile:
        if is_over:
            self._end_loop()
        now = None if is_over else perf_counter()
        profile = self.recorder.snapshot(now, lambda row: self.names[row]() if row in self.names else row)
        tree = profile.tree()
        idle = [
            Row((*row.path[:-1], name), row.calls, 0.0, 0.0, 0.0, 0.0, {})
            for row in tree
            for name in self.idle_rows.get(row.name, ())
        ]
        rows = as_shown([*tree, *idle])
        return Profile(rows, profile.clock, phases=profile.phases, stalls=profile.stalls, lines=profile.lines)


class Observer:
    """Keeps the watcher's faults, and its other threads, away from the program."""

    def __init__(self, session: Session | None = None, enter: Any = None, leave: Any = None) -> None:
        self._session: Any = session or SimpleNamespace(thread=None)
        self._enter, self._leave, self._is_for_any_thread = enter, leave, getattr(enter, "on_any_thread", False)

    def before(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread = self._session.thread
        if thread == get_ident() or (self._is_for_any_thread and thread is not None):
            try:
                return self._enter(args, kwargs)
            except Exception:
                self._session.fault()
        return None

    def after(self, token: Any, result: Any, error: BaseException | None) -> None:
        if self._session.thread is not None:
            try:
                self._leave(token, result, error)
            except Exception:
                self._session.fault()

    def __reduce__(self) -> tuple[Any, ...]:
        return Observer, ()  # A class that is pickled by value takes its wrapped methods along.


never_compile(Observer.before, nor_what_it_calls=True)
never_compile(Observer.after, nor_what_it_calls=True)


def on_any_thread(enter: Any) -> Any:
    enter.on_any_thread = True
    return enter


def defined_at(function: Any) -> str:
    """The line at which the user defined a function. Empty for a library's."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return place(code.co_filename, code.co_firstlineno) if code is not None and is_users(code.co_filename) else ""


def users_call() -> str:
    """The line that made the call being observed, unless a library made it. `Module.eval` only passes a call on."""
    frame, passes_on = inspect.currentframe(), torch.nn.Module.eval.__code__
    while frame is not None and (frame.f_code is passes_on or frame.f_code.co_filename.startswith(WATCHER_FOLDER)):
        frame = frame.f_back
    return place(frame.f_code.co_filename, frame.f_lineno) if frame and is_users(frame.f_code.co_filename) else ""

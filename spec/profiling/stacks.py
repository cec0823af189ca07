"""Reads a thread's stack: which of the user's lines it is at, in which layer, and in which library's function."""

import inspect
from collections.abc import Container
from itertools import takewhile
from types import CodeType, FrameType
from typing import NamedTuple

from spec.profiling.layers import Layer, is_module_call, layer_of
from spec.profiling.places import is_machinery, is_users, is_watchers

_FETCH = "_BaseDataLoaderIter.__next__"
_ENTRIES = {"Tensor.backward": "backward", "Optimizer.profile_hook_step.<locals>.wrapper": "optimizer"}
_IMPORTER = "<frozen importlib"
_GENERATED = "<string>"


class StackEntry(NamedTuple):
    """Where one frame stood. It keeps none of the frame's variables alive."""

    code: CodeType
    offset: int

    @property
    def line(self) -> int:
        lines = (line for start, end, line in self.code.co_lines() if start <= self.offset < end)
        return next(lines, None) or self.code.co_firstlineno

    @property
    def function(self) -> str:
        """The function's name, with its class if it has one."""
        return self.code.co_qualname.rpartition("<locals>.")[2]

    @property
    def is_users(self) -> bool:
        return is_users(self.code.co_filename)

    @property
    def is_named(self) -> bool:
        """False for a comprehension or a lambda."""
        return self.code.co_name == "<module>" or not self.code.co_name.startswith("<")


class Stack(NamedTuple):
    """A stack at one moment. Its lists have the innermost call first."""

    calls: list[StackEntry]
    layer: Layer | None
    """The innermost module that is being called."""
    around_model: list[StackEntry]
    """The calls that have led to the outermost module's, if one is running."""
    inside_work: list[StackEntry]
    """The calls within that module's call, or within a loader's fetch."""

    @property
    def is_in_watcher(self) -> bool:
        """Whether the watcher's or the profiler's own code is running, or what it calls of torch's and Python's."""
        # The watcher waits for the program's imports, and has a frame around some. It makes none of its own in a run.
        files = takewhile(lambda file: not file.startswith(_IMPORTER), (call.code.co_filename for call in self.calls))
        files = takewhile(is_machinery, files)
        return self.layer is None and any(map(is_watchers, files))

    @property
    def entered_phase(self) -> str | None:
        """The phase that the user's line has called into, if torch's own Python around that work is running."""
        inside = takewhile(lambda call: is_machinery(call.code.co_filename), self.calls)
        return next(filter(None, (_ENTRIES.get(call.code.co_qualname) for call in inside)), None)

    def telling_calls(self) -> list[StackEntry]:
        """Return the calls that say most of where the time goes: the user's, or those of a library that runs alone."""
        if self.inside_work:
            return _users(self.inside_work) or _libraries(self.inside_work) or _users(self.calls)
        return _users(self.calls) or _libraries(self.calls)


def _users(calls: list[StackEntry]) -> list[StackEntry]:
    """Return the user's calls. Generated code, such as a dataclass's, counts only in a program that has no file."""
    own = [call for call in calls if is_users(call.code.co_filename) and call.is_named]
    return [call for call in own if call.code.co_filename != _GENERATED] or own


def _libraries(calls: list[StackEntry]) -> list[StackEntry]:
    return [call for call in calls if not is_machinery(call.code.co_filename) and call.is_named]


def read_stack(frame: FrameType | None, callers_of_trainers: Container[int]) -> Stack:
    """Read a stack outwards, up to a frame with one of those ids: the line `trainer.fit()` would say nothing new."""
    calls = []
    module_calls = []
    inside_model = 0
    inside_fetch = 0
    while frame is not None and id(frame) not in callers_of_trainers:
        code = frame.f_code
        calls.append(StackEntry(code, frame.f_lasti))
        if is_module_call(code):
            module_calls.append(frame)
            inside_model = len(calls)
        elif code.co_qualname == _FETCH:
            inside_fetch = len(calls)
        frame = frame.f_back
    if not module_calls or inside_fetch:  # A module in a dataset is a transform, and no layer.
        return Stack(calls, None, [], calls[:inside_fetch])
    return Stack(calls, layer_of(module_calls), calls[inside_model:], calls[:inside_model])


def own_calls() -> list[StackEntry]:
    """Return this thread's calls, the innermost first."""
    frame = inspect.currentframe()
    calls = []
    while frame is not None:
        calls.append(StackEntry(frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return calls

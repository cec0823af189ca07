"""Finds the reference trainer's fetches, its waits, and the work on a sharded module's weights."""

from collections.abc import Callable
from typing import Any

from conformance.watching.integrations._lightning_fetches import FetchingCall, observed_fetch
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.static import defining_class
from spec.profiling.patches import looking_like
from spec.profiling.phases import WAITING_ROW, is_trainers

_JOIN = "_join"
"""The method in which a strategy waits for the other ranks to start."""


def attach(call: FetchingCall, trainer: Any) -> None:
    """Observe these for the length of the call.

    The trainer hands its profiler each of them to wrap, under the row's name, whether or not it profiles. Only the
    wait for the ranks' start comes before its own profile begins.
    """
    context = call.context
    profiler_class = type(trainer.profiler)
    original = profiler_class.timed

    def timed(self: Any, action_name: str, function: Any) -> Any:
        function = original(self, action_name, function)
        if context.position.call is not call or not is_trainers(action_name):
            return function
        if action_name.startswith("[Trainer].wait"):
            return context.timed(function, action_name)
        if action_name.startswith("[Shards]"):
            return _timed_on_any_thread(context, function, action_name)
        if "Loop]" in action_name:
            return observed_fetch(context, function, action_name)
        return function

    call.patcher.set(profiler_class, "timed", looking_like(original, timed))
    if joining := defining_class(type(trainer.strategy), _JOIN):
        context.time(joining, _JOIN, WAITING_ROW, call.patcher)


def _timed_on_any_thread(context: Context, function: Callable[..., Any], row: str) -> Callable[..., Any]:
    """Return `function` in a span. On CUDA, a backward pass gathers and exchanges on a thread of autograd's."""
    recorder = context.spans.recorder

    def start(*_: object) -> str:
        recorder.start(row)
        return row

    return context.patcher.observed(function, start, lambda *_: recorder.stop(row), on_any_thread=True)

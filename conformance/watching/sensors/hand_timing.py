"""Gives updates by hand a row in the profile, although they make no call that could be wrapped.

One that stands in a `with torch.no_grad():` block is timed by that block, once the block has been seen to change the
weights. Any other gets the time from its backward pass to the next observed call.
"""

import inspect
from typing import NamedTuple

import torch

from conformance.watching.runtime.context import Context
from conformance.watching.runtime.tensors import version_of
from conformance.watching.sensors.updaters import Tracked
from spec.profiling.places import users_frame

_ROW = "[Optimizer]by_hand.step"
_MOST_BLOCKS = 16


class _Block(NamedTuple):
    """A `no_grad` block that is running."""

    identity: int
    line: tuple[str, int]
    versions: list[int]
    row: str


class HandTiming:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._fed: Tracked | None = None
        self._updating_lines: set[tuple[str, int]] = set()
        self._block: _Block | None = None
        self._is_attached = False

    def after_backward(self, fed: Tracked | None) -> None:
        """Time the update by hand that may follow.

        `fed` is an updater that this backward pass has fed, and that has never stepped.
        """
        self._fed = fed
        if fed is None:
            return
        if not self._is_attached and (fed.updates or not fed.is_optimizer):
            self._is_attached = True
            self._context.patcher.wrap(torch.no_grad, "__enter__", lambda args, _: self._enter(args[0]))
            self._context.patcher.wrap(torch.no_grad, "__exit__", lambda args, _: self._exit(args[0]))
        if fed.updates and not self._updating_lines:
            self._context.spans.start_open_ended(_ROW)

    def _enter(self, block: object) -> None:
        spans = self._context.spans
        if self._fed is None or self._block is not None or spans.is_busy:
            return
        if frame := users_frame(inspect.currentframe()):
            line = frame.f_code.co_filename, frame.f_lineno
            row = spans.start(_ROW) if line in self._updating_lines and self._fed.updates else ""
            self._block = _Block(id(block), line, _versions(self._fed), row)

    def _exit(self, block: object) -> None:
        if self._block is None or self._block.identity != id(block):
            return
        _, line, versions, row = self._block
        self._block = None
        if row:
            self._context.spans.stop(row)
        elif self._fed is not None and versions != _versions(self._fed) and len(self._updating_lines) < _MOST_BLOCKS:
            self._updating_lines.add(line)


def _versions(tracked: Tracked) -> list[int]:
    return [version_of(tensor) for followed in tracked.followed if (tensor := followed.tensor()) is not None]

"""Gives rows to clipping and to `torch.save`.

Programs keep, compare and pickle these functions, so they stay the very objects that they are. What they call is
wrapped instead.
"""

from functools import partial
from typing import Any, NamedTuple

import torch

from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments, Enter, Keywords
from conformance.watching.runtime.patching import cell_of
from conformance.watching.runtime.torch_private import CLIPPING_VARIABLE, WRITERS
from conformance.watching.sensors.gradients import Gradients
from conformance.watching.sensors.listener import Listener
from conformance.watching.sensors.updaters import Followed

_PHASES = {"forward": "forward", "clip_grad_norm_": "optimizer", "clip_grad_value_": "optimizer", "save": "checkpoints"}


class _Clipping(NamedTuple):
    """A call that is running."""

    row: str
    unchanged: list[Followed]
    args: Arguments
    kwargs: Keywords


class TimedCalls:
    def __init__(self, context: Context, gradients: Gradients) -> None:
        self.listener = Listener()
        self._context = context
        self._gradients = gradients

    def attach(self) -> None:
        context = self._context
        context.spans.add_phases(_PHASES)
        for name in WRITERS:
            context.time(torch.serialization, name, "[Torch].save")
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            if cell := cell_of(getattr(torch.nn.utils.clip_grad, name), CLIPPING_VARIABLE):
                start = partial(self._before_clipping, context.spans.starter(f"[Torch].{name}"))
                context.patcher.set_cell(
                    cell, context.patcher.observed(cell.cell_contents, start, self._after_clipping)
                )

    def _before_clipping(self, start_span: Enter, args: Arguments, kwargs: Keywords) -> _Clipping | None:
        unchanged = self._gradients.find_unchanged()
        row = start_span(args, kwargs)
        return None if row is None else _Clipping(row, unchanged, args, kwargs)

    def _after_clipping(self, clipping: _Clipping, norm: Any, error: BaseException | None) -> None:
        self._context.spans.stop(clipping.row)
        self._gradients.note_clipping(clipping.unchanged)
        if error is None:
            self.listener.after_clipping(clipping.args, clipping.kwargs, norm)

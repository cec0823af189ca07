"""Gives rows to clipping and to `torch.save`.

Programs keep, compare and pickle these functions, so they stay the very objects that they are. What they call is
wrapped instead.
"""

from functools import partial
from typing import Any, NamedTuple

import torch

from conformance.watching.events import Updater
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments, Enter, Keywords
from conformance.watching.runtime.patching import argument, cell_of
from conformance.watching.runtime.tensors import Stamp
from conformance.watching.runtime.torch_private import CLIPPING_VARIABLE, WRITERS
from conformance.watching.sensors.gradients import Gradients
from conformance.watching.sensors.listener import Listener
from conformance.watching.sensors.updaters import Followed

_CLIPPING = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")
"""The first calls the last. Accelerate, and so Transformers, calls the last alone."""
_PHASES = {"forward": "forward", "save": "checkpoints", **dict.fromkeys(_CLIPPING, "optimizer")}


class _Clipping(NamedTuple):
    """A call that is running."""

    row: str
    unchanged: list[Followed]
    stamps: dict[Updater, list[Stamp | None]]
    args: Arguments
    kwargs: Keywords


class TimedCalls:
    def __init__(self, context: Context, gradients: Gradients) -> None:
        self.listener = Listener()
        self._context = context
        self._gradients = gradients
        self._is_clipping = False

    def attach(self) -> None:
        context = self._context
        context.spans.add_phases(_PHASES)
        for name in WRITERS:
            context.time(torch.serialization, name, "[Torch].save")
        for name in _CLIPPING:
            if cell := cell_of(getattr(torch.nn.utils, name), CLIPPING_VARIABLE):
                start = partial(self._before_clipping, context.spans.starter(f"[Torch].{name}"))
                context.patcher.set_cell(
                    cell, context.patcher.observed(cell.cell_contents, start, self._after_clipping)
                )

    def _before_clipping(self, start_span: Enter, args: Arguments, kwargs: Keywords) -> _Clipping | None:
        if self._is_clipping:
            return None
        if self._context.sampling.is_examining:
            self._gradients.look_for_updates_by_hand()  # Clipping that follows one comes too late.
        unchanged = self._gradients.find_unchanged()
        stamps = self._gradients.stamps()
        row = start_span(args, kwargs)
        self._is_clipping = row is not None
        return None if row is None else _Clipping(row, unchanged, stamps, args, kwargs)

    def _after_clipping(self, clipping: _Clipping, result: Any, error: BaseException | None) -> None:
        self._is_clipping = False
        self._context.spans.stop(clipping.row)
        self._gradients.note_clipping(clipping.unchanged)
        if error is None:
            norm = argument(clipping.args, clipping.kwargs, 2, "total_norm") if result is None else result
            now = self._gradients.stamps()
            reached = {updater for updater, before in clipping.stamps.items() if now.get(updater, before) != before}
            is_in_time = any(map(self._gradients.are_unused, reached))
            self.listener.after_clipping(clipping.args, clipping.kwargs, norm, reached, is_in_time=is_in_time)

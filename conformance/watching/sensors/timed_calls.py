"""Gives rows to clipping and to `torch.save`.

Programs keep, compare and pickle these functions, so they stay the very objects that they are. What they call is
wrapped instead.
"""

from functools import partial

import torch

from conformance.watching.runtime.context import Context
from conformance.watching.runtime.patching import cell_of
from conformance.watching.runtime.torch_private import CLIPPING_VARIABLE, WRITERS
from conformance.watching.sensors.gradients import Gradients
from conformance.watching.sensors.updaters import Followed

_PHASES = {"forward": "forward", "clip_grad_norm_": "optimizer", "clip_grad_value_": "optimizer", "save": "checkpoints"}


def time_torch_calls(context: Context, gradients: Gradients) -> None:
    spans = context.spans

    def before_clipping(row: str, *_: object) -> tuple[str, list[Followed]] | None:
        unchanged = gradients.find_unchanged()
        return None if spans.start_if_running(row) is None else (row, unchanged)

    def after_clipping(token: tuple[str, list[Followed]], *_: object) -> None:
        row, unchanged = token
        spans.stop(row)
        gradients.note_clipping(unchanged)

    spans.add_phases(_PHASES)
    for name in WRITERS:
        context.time(torch.serialization, name, "[Torch].save")
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        if cell := cell_of(getattr(torch.nn.utils.clip_grad, name), CLIPPING_VARIABLE):
            start = partial(before_clipping, f"[Torch].{name}")
            context.patcher.set_cell(cell, context.patcher.observed(cell.cell_contents, start, after_clipping))

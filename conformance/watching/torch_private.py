"""Every private name of torch's that the watcher uses, apart from those in `spec.profiling.loaders`."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
"""Rises with each change in place. Reading it does not wait for the device."""
COMPILED_MODULE = "_orig_mod"
RESTART = "_reset"
"""The method with which an iterator of persistent workers begins another pass."""


def never_compile(function: Callable[..., Any], *, nor_what_it_calls: bool) -> None:
    """Unlike `torch.compiler.disable`, this costs nothing at a call, and breaks no graph that inlines the function."""
    frames = attrgetter("_C._dynamo.eval_frame")(torch)
    if hasattr(frames, "set_code_exec_strategy"):
        action, strategy = attrgetter("_FrameAction", "_FrameExecStrategy")(frames)
        inside = action.SKIP if nor_what_it_calls else action.DEFAULT
        frames.set_code_exec_strategy(function.__code__, strategy(action.SKIP, inside))
    else:  # Torch 2.6.
        frames.skip_code(function.__code__)

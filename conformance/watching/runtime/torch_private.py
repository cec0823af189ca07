"""The private names of torch's that the sensors use. `spec.profiling.loaders` and the integrations have their own."""

import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch

VERSION = "_version"
"""A tensor's counter of changes in place. Reading it does not wait for the device."""
LOCAL_TENSOR = "_local_tensor"
"""This rank's part of a `DTensor`."""
CHILDREN = "_modules"
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
COMPILED_MODULE = "_orig_mod"
MODULE_CALL = "_wrapped_call_impl"
"""`Module.__call__`, under the name that it is defined by."""
RUN_BACKWARD = "_engine_run_backward"
"""The function of `torch.autograd` that both `backward` and `grad` end in."""
WRITERS = ("_save", "_legacy_save")
"""The functions of `torch.serialization`, one of which each `torch.save` calls."""
READERS = ("_load", "_legacy_load")
"""Likewise for `torch.load`."""
SEEDERS = ("_manual_seed_impl", "_seed_custom_device")
"""The functions of `torch.random` that `torch.manual_seed` calls. Older releases have only the second."""
SCALE = "_scale"
"""A gradient scaler's factor, as a tensor."""
SAVED = "_saved_"
RAW_SAVED = "_raw_saved_"
"""How the attributes start under which a node of the graph has its settings, and its tensors as they were packed."""
RESULTS = "_input_metadata"
"""What a node knows of its operation's results."""
NODE_NUMBER = "_sequence_nr"
"""The method that numbers a node among those of its thread."""
CLIPPING_VARIABLE = "func"
"""The variable in which each public clipping function, a closure, keeps the one that does the work."""
STEP_HOOKS = "_optimizer_step_post_hooks"
IS_BETTER = ("_is_better", "is_better")
"""The method with which `ReduceLROnPlateau` compares its figure, under its new name and its old one."""
RESTART = "_reset"
"""The method with which an iterator of persistent workers begins another pass."""
DRAW = "_next_index"
"""The method with which a loader's iterator asks its sampler for a batch's indices."""

without_overrides: Callable[[], Any] = attrgetter("_C.DisableTorchFunction")(torch)
"""A context in which no `__torch_function__` of the user's runs, of a mode or of a tensor's class."""
without_dispatch_modes: Callable[[], Any] = attrgetter("_C._DisableTorchDispatch")(torch)
norms_of_all: Callable[..., list[torch.Tensor]] = attrgetter("_foreach_norm")(torch)
is_tracing: Callable[[], bool] = attrgetter("_C._is_tracing")(torch)
"""Whether `torch.jit.trace` is running, which records even a look at a shape."""
is_compiling: Callable[[], Any] = torch.compiler.is_compiling
if "_is_compiling_flag" in vars(torch.compiler):
    # Outside Dynamo and TorchScript this gives the same answer, without two calls of Python at every step.
    is_compiling = partial(vars(torch.compiler).get, "_is_compiling_flag")
_has_forward_gradients: Callable[[], bool] = attrgetter("_C._is_fwd_grad_enabled")(torch)
_graph_task: Callable[[], int] = attrgetter("_C._current_graph_task_id")(torch)


def is_autograd_thread() -> bool:
    """Return whether this thread is running a part of a backward pass."""
    return _graph_task() != -1


def is_in_autograd_function() -> bool:
    """Return whether the `forward` of an `autograd.Function` is running, as that of a reentrant checkpoint."""
    return not (_has_forward_gradients() or torch.is_inference_mode_enabled())


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured."""
    try:
        return bool(torch.cuda.is_current_stream_capturing())
    except RuntimeError:  # Torch was built without CUDA.
        return False


def never_compile(function: Callable[..., Any], *, nor_what_it_calls: bool) -> None:
    """Keep Dynamo out of a function. Unlike `torch.compiler.disable`, this is free at a call, and breaks no graph."""
    frames = attrgetter("_C._dynamo.eval_frame")(torch)
    if hasattr(frames, "set_code_exec_strategy"):
        action, strategy = attrgetter("_FrameAction", "_FrameExecStrategy")(frames)
        inside = action.SKIP if nor_what_it_calls else action.DEFAULT
        frames.set_code_exec_strategy(function.__code__, strategy(action.SKIP, inside))
    else:  # Torch 2.6.
        frames.skip_code(function.__code__)


def order_of(node: Any) -> int:
    """Return a number that rises with the time at which a node of the graph was made."""
    return int(attrgetter("_sequence_nr")(node)())


def has_compiled() -> bool:
    """Return whether Dynamo has compiled any function."""
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))

"""Puts back the state of the process that a trainer has changed, so that no scenario inherits it."""

import logging
import multiprocessing
import os
import random
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch


class _Setting(NamedTuple):
    """One piece of the process's global state, and how to read and write it."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    is_reported: bool = True
    """Whether a trainer has to put it back. It need not if libraries change it as they are imported or used."""


@contextmanager
def restored_state(left_behind: dict[str, str]) -> Iterator[None]:
    """Run the block with gradients on, and undo what it changes. `left_behind` gets the values that it had left."""
    # Leaving this `inference_mode` is the only way to end one that the block has entered and never left.
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.enable_grad():
        before = [_value(setting) for setting in _SETTINGS]
        try:
            yield
        finally:
            after = [_value(setting) for setting in _SETTINGS]
            for setting, old, new in zip(_SETTINGS, before, after, strict=True):
                if new != old and setting.is_reported:
                    left_behind[setting.name] = _in_words(new)
                if new != old and old is not _UNREADABLE:
                    setting.write(old)


_UNREADABLE = "unreadable"


def _value(setting: _Setting) -> Any:
    try:
        return setting.read()
    except (OSError, RuntimeError):  # The folder is gone, or torch's two ways to set a precision have been mixed.
        return _UNREADABLE


def _in_words(value: object) -> str:
    """Describe a value in a way that is the same from run to run."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, signal.Handlers):
        return value.name
    if callable(value) or (isinstance(value, str) and os.path.isabs(value)):
        return "changed"
    return str(value)


def _attribute(name: str, owner: object, attribute: str, *, is_reported: bool = True) -> _Setting:
    return _Setting(name, partial(getattr, owner, attribute), partial(setattr, owner, attribute), is_reported)


def _autocast_settings(device: str) -> Iterator[_Setting]:
    enabled = partial(torch.is_autocast_enabled, device)
    yield _Setting(f"autocast for {device}", enabled, partial(torch.set_autocast_enabled, device))
    dtype = partial(torch.get_autocast_dtype, device)
    yield _Setting(
        f"autocast's dtype for {device}", dtype, partial(torch.set_autocast_dtype, device), is_reported=False
    )


def _autocast_depth() -> int:
    """Return how many `autocast` blocks are open. torch tells that only as it counts one up or down."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(depth: int) -> None:
    """Put the count of open `autocast` blocks back.

    torch drops the weights that it has cast only when the outermost `autocast` ends.
    """
    while _autocast_depth() > depth:
        torch.autocast_decrement_nesting()
    while _autocast_depth() < depth:
        torch.autocast_increment_nesting()
    torch.clear_autocast_cache()


def _determinism() -> str:
    return ("off", "warning", "on")[torch.get_deterministic_debug_mode()]


def _set_determinism(mode: str) -> None:
    torch.use_deterministic_algorithms(mode != "off", warn_only=mode == "warning")


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _numpy_state() -> tuple[Any, ...]:
    """Return the state of NumPy's generator in a form that `==` can compare."""
    kind, keys, *position = numpy.random.get_state()
    return kind, numpy.asarray(keys).tolist(), *position


def _handler_setting(number: signal.Signals) -> _Setting:
    def write(handler: Any) -> None:
        signal.signal(number, signal.SIG_DFL if handler is None else handler)  # `None` was not set from Python.

    # `isolation/sigterm_handler` is about that one.
    return _Setting(
        f"the {number.name} handler", partial(signal.getsignal, number), write, is_reported=number != signal.SIGTERM
    )


_SETTINGS = (
    _Setting("the default dtype", torch.get_default_dtype, torch.set_default_dtype),
    _Setting("the default device", torch.get_default_device, _set_default_device),
    _Setting("grad mode", torch.is_grad_enabled, torch.set_grad_enabled),
    _Setting("inference mode", torch.is_inference_mode_enabled, lambda _: None),
    *_autocast_settings("cpu"),
    *_autocast_settings("cuda"),
    _Setting("autocast's depth", _autocast_depth, _set_autocast_depth, is_reported=False),
    _Setting("autocast's cache", torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled, is_reported=False),
    _Setting("anomaly detection", torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    _Setting("deterministic algorithms", _determinism, _set_determinism),
    _Setting("the matmul precision", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _attribute("cuDNN's benchmark mode", torch.backends.cudnn, "benchmark"),
    _attribute("cuDNN's deterministic mode", torch.backends.cudnn, "deterministic"),
    _attribute("cuDNN's TF32", torch.backends.cudnn, "allow_tf32"),
    _Setting("the number of threads", torch.get_num_threads, torch.set_num_threads),
    _Setting("the working folder", os.getcwd, os.chdir),
    # torch sets that one up once in a process, to notice a loader's worker that dies.
    *(_handler_setting(number) for number in signal.Signals if number.name != "SIGCHLD"),
    _Setting("the environment", lambda: dict(os.environ), _set_environment, is_reported=False),
    _Setting("Python's generator", random.getstate, random.setstate, is_reported=False),
    _Setting("NumPy's generator", _numpy_state, numpy.random.set_state, is_reported=False),
    _Setting("the disabled log level", lambda: logging.root.manager.disable, logging.disable, is_reported=False),
    _Setting(
        "the start method",
        partial(multiprocessing.get_start_method, allow_none=True),
        partial(multiprocessing.set_start_method, force=True),
        is_reported=False,
    ),
    *(_attribute(f"sys.{name}", sys, name, is_reported=False) for name in ("stdout", "stderr", "excepthook")),
)

"""Sees the numbers that a job logs: through a trainer's loggers, Accelerate's `log` or TensorBoard's `add_scalar`."""

import sys
from collections.abc import Callable, Mapping
from itertools import islice
from numbers import Integral, Real
from types import ModuleType
from typing import Any

import torch

from conformance.rehearsing.messages import Logged
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.patching import argument
from conformance.watching.runtime.static import attributes_of
from conformance.watching.startup.imports import AfterImport

_MOST_NAMES = 64
_Reader = Callable[[Arguments, Keywords], tuple[Any, Any]]
"""Returns the values by name, and the step, from the arguments of a method that logs."""


def _of_writer(args: Arguments, kwargs: Keywords) -> tuple[Any, Any]:
    values = {argument(args, kwargs, 1, "tag"): argument(args, kwargs, 2, "scalar_value")}
    return values, argument(args, kwargs, 3, "global_step")


def _of_logger(args: Arguments, kwargs: Keywords) -> tuple[Any, Any]:
    return argument(args, kwargs, 1, "metrics"), argument(args, kwargs, 2, "step")


def _of_transformers(args: Arguments, kwargs: Keywords) -> tuple[Any, Any]:
    return argument(args, kwargs, 1, "logs"), args[0].state.global_step


def _of_accelerate(args: Arguments, kwargs: Keywords) -> tuple[Any, Any]:
    return argument(args, kwargs, 1, "values"), argument(args, kwargs, 2, "step")


_METHODS: dict[str, tuple[str, str, _Reader]] = {
    "torch.utils.tensorboard.writer": ("SummaryWriter", "add_scalar", _of_writer),
    "tensorboardX.writer": ("SummaryWriter", "add_scalar", _of_writer),
    "transformers.trainer": ("Trainer", "log", _of_transformers),
    "accelerate.accelerator": ("Accelerator", "log", _of_accelerate),
}
"""By module: a class, its method, and how to read that."""


class Logs:
    """Wraps the methods that log, and sends their numbers to the command."""

    def __init__(self, context: Context, send: Callable[[Logged], None]) -> None:
        self._context = context
        self._send = send
        self._is_logging = False
        """A logger hands its values on to a writer, and they count once."""

    def attach(self) -> None:
        finder = AfterImport(lambda name: self._attach_library(sys.modules[name]))
        sys.meta_path.insert(0, finder)
        finder.expect(_METHODS)

    def _attach_library(self, module: ModuleType) -> None:
        owner, name, read = _METHODS[module.__name__]
        self._listen(getattr(module, owner), name, read)

    def find_loggers(self) -> None:
        """Listen to the first logger of a running Lightning or reference trainer. Any others get the same values."""
        trainer = attributes_of(self._context.position.call).get("trainer")
        for logger in getattr(trainer, "loggers", [])[:1]:
            if not self._context.patcher.has_wrapped(type(logger), "log_metrics"):
                self._listen(type(logger), "log_metrics", _of_logger)

    def _listen(self, owner: type, name: str, read: _Reader) -> None:
        def before(args: Arguments, kwargs: Keywords) -> bool | None:
            if self._is_logging:
                return None
            values, step = read(args, kwargs)
            if isinstance(values, Mapping):
                self._send(_message(values, step))
            self._is_logging = True
            return True

        self._context.patcher.wrap(owner, name, before, self._after)

    def _after(self, *_: object) -> None:
        self._is_logging = False


def _message(values: Mapping[Any, Any], step: Any) -> Logged:
    read = {str(name): _number(value) for name, value in islice(values.items(), _MOST_NAMES)}
    numbers = {name: number for name, number in read.items() if number is not None}
    return Logged(values=numbers, step=int(step) if isinstance(step, Integral) else None)


def _number(value: Any) -> float | None:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    return float(value) if isinstance(value, Real) else None

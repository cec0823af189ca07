"""Listens to what the program prints and logs, outside the steps of a pass that trains."""

import io
import logging
import re
import sys
from collections.abc import Callable
from itertools import islice
from types import FunctionType, MethodDescriptorType
from typing import Any
from weakref import ref

import torch
from torch.utils.data import get_worker_info

from conformance.watching.gauges.lines import figures_in
from conformance.watching.gauges.stretches import StretchGauge
from conformance.watching.measures.figures import Figure, Reported
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import class_attribute, dict_of, is_a, is_one_of, module_of
from conformance.watching.runtime.tensors import readable
from conformance.watching.runtime.torch_private import never_compile
from conformance.watching.runtime.values import unseen
from conformance.watching.sensors.bundle import Sensors
from conformance.watching.sensors.loaders import OpenPass
from spec.profiling.patches import hidden_from_warnings

_MOST_HEARD = 2048
"""After so many lines with a figure, rows and passes, nothing more is listened to."""
_LONGEST_LINE = 2000
_MOST_IN_A_ROW = 64
_OF_INTEREST = re.compile(r"loss|acc|top|prec|ppl|perpl|ms|mae|val|test|best|f1|auc|iou|err|score", re.IGNORECASE)
_STREAMS = (io.TextIOWrapper, io.StringIO, io.TextIOBase)


class ReportGauge:
    def __init__(self, context: Context, courier: Courier, sensors: Sensors) -> None:
        self.stretches = StretchGauge(context, courier, sensors.loaders, sensors.modules)
        self._context = context
        self._courier = courier
        self._sensors = sensors
        self._left = _MOST_HEARD
        self._line = ""
        """What has been written since the last line's end."""
        self._optimizers = 0
        self._stream: Callable[[], Any] = type(None)
        self._write: Any = None
        """What the stream has been given in place of its class's method."""

    def attach(self) -> None:
        patcher = self._context.patcher
        patcher.wrap(logging.LogRecord, "getMessage", lambda *_: self._is_listening() or None, self._after_message)
        patcher.on_undo(self._leave_stream)
        self.stretches.attach()
        self._follow_stream()

    def note_optimizer(self) -> None:
        self._optimizers += 1
        self._follow_stream()

    def note_begin(self, opened: OpenPass) -> None:
        if self._left:
            self._follow_stream()
            self.stretches.note_begin(opened)
            self._count()

    def note_row(self, row: Any) -> None:
        """Take note of a dict of figures that a logger is given."""
        if not is_a(row, dict) or not self._is_listening() or not self._context.sampling.may_copy():
            return
        figures = []
        names = []
        tensors = []
        for name, value in islice(dict.items(row), _MOST_IN_A_ROW):
            if type(name) is not str or not _OF_INTEREST.search(name):
                continue
            if type(value) is float or (module_of(type(value)) == "numpy" and "float" in type(value).__name__):
                figures.append(Figure(name, float(value), _rounding_of(float(value))))
            elif is_a(value, torch.Tensor) and (scalar := _copy_of_scalar(value)) is not None:
                names.append(name)
                tensors.append(scalar)
        self._tell(figures, names, tensors)

    def _follow_stream(self) -> None:
        """Listen to the stream that `print` writes to now. A class of the user's mostly passes its text on."""
        stream = sys.stdout if any(is_a(sys.stdout, kind) for kind in _STREAMS) else sys.__stdout__
        if not self._left or stream is None or stream is self._stream():
            return
        self._leave_stream()
        own = dict_of(stream)
        method = class_attribute(type(stream), "write")
        if dict.__contains__(own, "write") or not is_one_of(type(method), FunctionType, MethodDescriptorType):
            return
        self._stream = handle = ref(stream)  # A bound method would keep a file open that the program has let go.

        def write(*args: Any, **kwargs: Any) -> Any:
            return method(handle(), *args, **kwargs)

        never_compile(hidden_from_warnings(write), nor_what_it_calls=False)
        self._write = self._context.patcher.observed(write, self._before_write)
        dict.__setitem__(own, "write", self._write)

    def _leave_stream(self) -> None:
        own = dict_of(self._stream())
        if self._write is not None and dict.get(own, "write") is self._write:
            dict.__delitem__(own, "write")
        self._stream = type(None)
        self._write = None

    def _is_listening(self) -> bool:
        current = self._sensors.loaders.current
        if not self._left or not self.stretches.has_begun:
            return False
        if current is None or not current.has_more or current.is_abandoned:
            return True
        return self.stretches.is_evaluating(current)

    def _before_write(self, args: Arguments, _: object) -> None:
        text = args[0] if args else None
        if type(text) is not str or not self._is_listening():
            return
        *lines, rest = (self._line + text[: 8 * _LONGEST_LINE]).replace("\r", "\n").split("\n")
        self._line = rest[:_LONGEST_LINE]
        for line in lines:
            self._hear(line)

    def _after_message(self, _: object, message: Any, error: BaseException | None) -> None:
        if type(message) is str:
            for line in message[: 8 * _LONGEST_LINE].splitlines():
                self._hear(line)

    def _hear(self, line: str) -> None:
        if self._left and len(line) < _LONGEST_LINE and _OF_INTEREST.search(line):
            self._tell([figure for figure in figures_in(line) if _OF_INTEREST.search(figure.name)], [], [])

    def _tell(self, figures: list[Figure], names: list[str], tensors: list[torch.Tensor]) -> None:
        """Emit these figures, and the tensors' values under those names, after all that was measured before."""
        if not (figures or names) or get_worker_info() is not None:
            return
        context = self._context
        is_amid_pass = self.stretches.close_finished()
        context.position.ask_trainer()
        when = context.position.when(here())
        optimizers = self._optimizers

        def deliver(values: list[list[float]]) -> None:
            read = [Figure(name, value) for name, (value,) in zip(names, values, strict=True)]
            context.emit(Reported((*figures, *read), when, is_amid_pass, optimizers))

        self._courier.send(tensors, deliver)
        if not is_amid_pass:
            self._count()

    def _count(self) -> None:
        self._left -= 1
        if not self._left:
            self._leave_stream()
            self.stretches.stop()


def _copy_of_scalar(tensor: torch.Tensor) -> torch.Tensor | None:
    with unseen():
        values = readable(tensor)
        is_scalar = values is not None and values.numel() == 1 and values.dtype in (torch.float32, torch.float64)
        return values.detach().clone() if values is not None and is_scalar else None


def _rounding_of(value: float) -> float:
    """Return how far a number is from its true value at most, if it was rounded to the digits that it has."""
    decimals = repr(value).partition(".")[2]
    return 10.0 ** -len(decimals) / 2 if decimals.isdecimal() else 0.0

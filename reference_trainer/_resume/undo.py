"""Puts the program's objects back as they were, in place, after a trial has trained on them."""

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from reference_trainer._base import randomness
from reference_trainer._data.combined import CombinedLoader, is_stateful
from reference_trainer._optim.configuration import SchedulerConfig
from reference_trainer.callbacks import Callback
from reference_trainer.loggers import Logger
from spec.profiling.places import is_users

_LARGEST_DATA = 16 * 2**20
"""In bytes. A larger array that is no weight or optimizer state is taken for data, which training leaves alone."""
_MOST_MEMBERS = 10_000
"""A longer container keeps its members and their order, but they are not looked into."""
_OPENED = (nn.Module, Dataset, Sampler, DataLoader, CombinedLoader, SchedulerConfig, Namespace, SimpleNamespace)
_LEARNERS = (nn.Module, torch.optim.Optimizer)


class Undo:
    """Notes the attributes, containers, tensors and generators that can be reached from `roots`.

    Tensors are copied to the host. A library's objects are left alone, unless they are torch's modules, optimizers or
    parts of a loader, or have a `state_dict`: a writer or a connection cannot be taken back by its attributes.
    """

    def __init__(self, roots: Iterable[object], device: torch.device) -> None:
        self.loaders: list[DataLoader[Any]] = []
        self._undoings: list[Callable[[], object]] = [partial(randomness.restore, randomness.capture(device), device)]
        self._seen: dict[int, object] = {}
        self._waiting: deque[tuple[object, bool]] = deque()
        for root in roots:
            if root is not None and id(root) not in self._seen:
                self._seen[id(root)] = root
                self._note_attributes(root)
        while self._waiting:
            self._note(*self._waiting.popleft())

    def apply(self) -> None:
        """Go back to the moment at which this was made. It can be done again and again."""
        for undoing in self._undoings:
            undoing()

    def _note(self, value: Any, is_learnt: bool) -> None:
        """Note how to put one value back.

        `is_learnt` says that it belongs to a module or an optimizer, whose tensors are kept at any size.
        """
        kind: Any = type(value)
        if id(value) in self._seen or kind in (int, float, str, bool, type(None)):
            return
        self._seen[id(value)] = value
        if randomness.is_generator(value):
            self._undoings.append(partial(randomness.restore_generator, value, randomness.capture_generator(value)))
        elif issubclass(kind, Tensor):
            self._note_tensor(value, is_learnt)
        elif kind is np.ndarray:
            if value.flags.writeable and value.nbytes <= _LARGEST_DATA:
                self._undoings.append(partial(np.copyto, value, value.copy()))
        elif issubclass(kind, dict | list | deque | set | tuple):
            self._note_container(value, is_learnt)
        elif _is_opened(kind) and hasattr(value, "__dict__"):
            self._note_attributes(value)

    def _note_attributes(self, holder: Any) -> None:
        self._undoings.append(partial(_put_class, holder, type(holder)))  # A lazy layer changes it.
        self._note_container(vars(holder), isinstance(holder, _LEARNERS))
        if isinstance(holder, DataLoader):
            self.loaders.append(holder)

    def _note_container(self, container: Any, is_learnt: bool) -> None:
        is_dict = isinstance(container, dict)
        if is_dict:
            self._undoings.append(partial(_put_items, container, dict(container)))
        elif not isinstance(container, tuple):
            self._undoings.append(partial(_put_members, container, list(container)))
        if len(container) <= _MOST_MEMBERS or (is_dict and is_learnt):
            self._waiting.extend((member, is_learnt) for member in (container.values() if is_dict else container))

    def _note_tensor(self, tensor: Tensor, is_learnt: bool) -> None:
        if nn.parameter.is_lazy(tensor):
            self._undoings.append(partial(_make_lazy, tensor, type(tensor), tensor.data))
            return
        if tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, nn.Parameter)):
            self._undoings.append(partial(_put_gradient, tensor, tensor.requires_grad, tensor.grad))
            self._waiting.append((tensor.grad, True))
            is_learnt = True
        if tensor.layout is torch.strided and not tensor.is_meta and (is_learnt or tensor.nbytes <= _LARGEST_DATA):
            self._undoings.append(partial(_put_values, tensor, tensor.detach().to("cpu", copy=True)))


@cache
def _is_opened(kind: type) -> bool:
    """Whether the attributes of such an object are noted and put back."""
    if issubclass(kind, Callback | Logger | type):
        return False
    if issubclass(kind, _OPENED):
        return True
    if str(kind.__module__).partition(".")[0] == "reference_trainer":
        return False
    return is_stateful(kind) or _belongs_to_program(kind)


def _belongs_to_program(kind: type) -> bool:
    """Whether the class is defined in the program's own files, or in its notebook."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file is None:
        return kind.__module__ == "__main__"
    return is_users(file)


def _put_class(holder: object, kind: type) -> None:
    if type(holder) is not kind:
        holder.__class__ = kind


def _put_items(container: dict[Any, Any], items: dict[Any, Any]) -> None:
    """Give the dict those items again.

    Some kinds of dict refuse every change, so one that is as it was is not touched.
    """
    if _are_same(container, items) and _are_same(container.values(), items.values()):
        return
    container.clear()
    for key, value in items.items():
        container[key] = value


def _put_members(container: list[Any] | deque[Any] | set[Any], members: list[Any]) -> None:
    if _are_same(container, members):
        return
    container.clear()
    if isinstance(container, set):
        container.update(members)
    else:
        container.extend(members)


def _are_same(now: Iterable[object], then: Iterable[object]) -> bool:
    return list(map(id, now)) == list(map(id, then))


def _make_lazy(tensor: Tensor, kind: type, empty: Tensor) -> None:
    tensor.grad = None
    tensor.data = empty
    _put_class(tensor, kind)


def _put_gradient(tensor: Tensor, requires_grad: bool, gradient: Tensor | None) -> None:
    tensor.requires_grad = requires_grad
    tensor.grad = gradient


def _put_values(tensor: Tensor, values: Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
        tensor.data = values.to(tensor.device, copy=True)
    elif not torch.equal(tensor.detach().cpu(), values):
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(values)

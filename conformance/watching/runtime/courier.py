"""Brings numbers from a device to the host, without making a step wait for them."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from conformance.watching.runtime.tensors import readable
from conformance.watching.runtime.torch_private import is_capturing
from conformance.watching.runtime.values import by_kind, number_on_host, numbers_on_host, unseen

_MOST_UNDER_WAY = 128
"""Beyond so many parcels, the oldest are waited for. Only a device without events comes to that."""
_TAPE_LENGTH = 32
_Label = TypeVar("_Label")
Deliver = Callable[[list[list[float]]], None]


class Transit(NamedTuple):
    """A tensor on its way to the host."""

    tensor: torch.Tensor
    has_arrived: Callable[[], bool]
    wait: Callable[[], None] = lambda: None


def start_transit(tensor: torch.Tensor) -> Transit:
    if tensor.is_cpu:
        return Transit(tensor, lambda: True)
    if not tensor.is_cuda:
        return Transit(tensor, lambda: False)
    copy = tensor.to("cpu", non_blocking=True)
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(tensor.device))
    return Transit(copy, event.query, event.synchronize)


class Courier:
    """Carries tensors' values to the host.

    Parcels are delivered in the order in which they were sent: at once on the CPU, and otherwise at a later call.
    """

    def __init__(self) -> None:
        self._under_way: deque[tuple[list[Transit], Deliver]] = deque()

    def send(self, tensors: Sequence[torch.Tensor], deliver: Deliver) -> None:
        """Have `deliver` called with the values of these tensors, which have to be the watcher's own."""
        with unseen():
            self._under_way.append(([start_transit(tensor) for tensor in tensors], deliver))
        self.deliver_arrived()

    def deliver_arrived(self) -> None:
        if len(self._under_way) > _MOST_UNDER_WAY:
            self.deliver_all()
        while self._under_way and not is_capturing():
            if not all(transit.has_arrived() for transit in self._under_way[0][0]):
                return
            self._deliver_oldest()

    def deliver_all(self) -> None:
        """Wait for all that is under way."""
        while self._under_way and not is_capturing():
            for transit in self._under_way[0][0]:
                transit.wait()
            self._deliver_oldest()

    def forget(self) -> None:
        """Drop what is under way. A forked process cannot use its parent's device."""
        self._under_way.clear()

    def _deliver_oldest(self) -> None:
        transits, deliver = self._under_way.popleft()
        with unseen():
            tensors = [transit.tensor if transit.tensor.is_cpu else transit.tensor.cpu() for transit in transits]
            values = [numbers_on_host(tensor) for tensor in tensors]
        deliver(values)


class Tape(Generic[_Label]):
    """Reads a scalar of each step. Those on a device are collected there, and sent in one piece."""

    def __init__(self, courier: Courier, take: Callable[[float, _Label], None]) -> None:
        self.is_late = False
        """Whether a scalar has had to be collected."""
        self._courier = courier
        self._take = take
        self._scalars: list[torch.Tensor] = []
        self._labels: list[_Label] = []

    def add(self, tensor: torch.Tensor, label: _Label) -> None:
        if not self._scalars and (value := number_on_host(tensor)) is not None:
            self._take(value, label)
            return
        if is_capturing():
            return
        with unseen():
            scalar = readable(tensor)
            if scalar is None or scalar.numel() != 1 or not scalar.is_floating_point():
                return
            self._scalars.append(scalar.reshape(()).clone())
        self.is_late = True
        self._labels.append(label)
        if len(self._scalars) >= _TAPE_LENGTH:
            self.flush()

    def flush(self) -> None:
        if not self._scalars or is_capturing():
            return
        scalars = self._scalars
        labels = self._labels
        self._scalars = []
        self._labels = []
        with unseen():
            groups = by_kind(scalars)
            stacks = [torch.stack([scalars[position] for position in group]) for group in groups]

        def deliver(values: list[list[float]]) -> None:
            pairs = [pair for group, part in zip(groups, values, strict=True) for pair in zip(group, part, strict=True)]
            for position, value in sorted(pairs, key=lambda pair: pair[0]):
                self._take(value, labels[position])

        self._courier.send(stacks, deliver)

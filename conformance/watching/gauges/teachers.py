"""Finds a teacher that runs in training mode although its weights are fixed.

One that follows its student, as an average does, is often left in training mode on purpose.
"""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import ref

import torch
from torch import nn

from conformance.watching.events import When
from conformance.watching.measures.settings import NoisyTeacher
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.places import here
from conformance.watching.runtime.purposes import is_named_teacher
from conformance.watching.runtime.static import class_name
from conformance.watching.runtime.tensors import copy_some_values, differ
from conformance.watching.sensors.models import is_training, modules_of, own_parameters
from conformance.watching.sensors.modes import read_modes
from conformance.watching.sensors.updaters import Updaters

_MOST_LOOKS = 8
_UPDATES = 12
"""Weights that have not changed in so many of the student's updates count as fixed."""
_MOST_READ = 4


@dataclass
class _Teacher:
    model: Callable[[], nn.Module | None]
    when: When
    updates_before: int
    first_values: list[torch.Tensor]


class TeacherGauge:
    def __init__(self, context: Context, courier: Courier, updaters: Updaters) -> None:
        self.suspect: _Teacher | None = None
        """While there is one, call `after_update`."""
        self._context = context
        self._courier = courier
        self._updaters = updaters
        self._looks_left = _MOST_LOOKS

    def note_model(self, model: nn.Module) -> None:
        position = self._context.position
        if self.suspect is not None or not self._looks_left or not position.updates or not is_training(model):
            return
        if not is_named_teacher() or (torch.is_grad_enabled() and self._is_optimized(model)):
            return
        self._looks_left -= 1
        if values := self._values_if_noisy(model):
            self.suspect = _Teacher(ref(model), position.when(here()), position.updates, values)

    def after_update(self) -> None:
        teacher = self.suspect
        if teacher is None or self._context.position.updates < teacher.updates_before + _UPDATES:
            return
        self.suspect = None
        model = teacher.model()
        if model is None or not (values := self._values_if_noisy(model)):
            return
        event = NoisyTeacher(class_name(model), teacher.when)
        count = len(values)

        def deliver(both: list[list[float]]) -> None:
            if not any(map(differ, both[:count], both[count:])):
                self._context.emit(event)

        self._courier.send([*values, *teacher.first_values], deliver)

    def _is_optimized(self, model: nn.Module) -> bool:
        return any(self._updaters.is_owned(id(tensor)) for tensor in _parameters_of(model))

    def _values_if_noisy(self, model: nn.Module) -> list[torch.Tensor]:
        """Return a few weights of a model that is in training mode."""
        if not read_modes(model).in_training or not self._context.sampling.may_copy():
            return []
        copies = map(copy_some_values, _parameters_of(model)[-_MOST_READ:])
        return [values for values in copies if values is not None]


def _parameters_of(model: nn.Module) -> list[torch.Tensor]:
    return [tensor for _, module in modules_of(model) for _, tensor in own_parameters(module)]

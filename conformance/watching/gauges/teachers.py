"""Finds a teacher that runs in training mode although its weights are fixed.

One that follows its student, as an average does, is often left in training mode on purpose.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from weakref import ref

import torch
from torch import nn

from conformance.watching.measures.settings import NoisyTeacher
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.places import here
from conformance.watching.runtime.purposes import is_named_teacher, names_a_teacher
from conformance.watching.runtime.static import class_name
from conformance.watching.runtime.tensors import copy_some_values, differ
from conformance.watching.sensors.models import all_parameters, children_of, is_training
from conformance.watching.sensors.modes import read_modes
from conformance.watching.sensors.optimizers import OptimizerSensor

_MOST_LOOKS = 8
_FIRST_GAP = 12
"""After so many of the student's updates, the weights are compared with the first ones. The gaps then grow."""
_MOST_READ = 4


@dataclass
class _Teacher:
    model: Callable[[], nn.Module | None]
    event: NoisyTeacher
    first_values: list[torch.Tensor]
    due_at: int


class TeacherGauge:
    def __init__(self, context: Context, courier: Courier, optimizers: OptimizerSensor) -> None:
        self.suspect: _Teacher | None = None
        """While there is one, call `after_update`."""
        self._context = context
        self._courier = courier
        self._optimizers = optimizers
        self._looks_left = _MOST_LOOKS

    def note_model(self, model: nn.Module) -> None:
        position = self._context.position
        if self.suspect is not None or not self._looks_left or not position.updates or not is_training(model):
            return
        name, teacher = _teacher_in(model)
        if teacher is None or self._is_being_trained(teacher):
            return
        self._looks_left -= 1
        if read_modes(teacher).in_training and (values := self._values_of(teacher)):
            event = NoisyTeacher(name, is_fixed=True, when=position.when(here()))
            self.suspect = _Teacher(ref(teacher), event, values, position.updates + _FIRST_GAP)

    def after_update(self) -> None:
        teacher = self.suspect
        updates = self._context.position.updates
        if teacher is None or updates < teacher.due_at:
            return
        teacher.due_at = updates + max(_FIRST_GAP, updates // 8)
        model = teacher.model()
        values = [] if model is None else self._values_of(model)
        if len(values) != len(teacher.first_values):
            self.suspect = None
            return

        def deliver(both: list[list[float]]) -> None:
            is_fixed = not any(map(differ, both[: len(values)], both[len(values) :]))
            self._context.emit(replace(teacher.event, is_fixed=is_fixed))
            if not is_fixed:
                self.suspect = None
                self._looks_left = 0

        self._courier.send([*values, *teacher.first_values], deliver)

    def _is_being_trained(self, model: nn.Module) -> bool:
        latest = self._optimizers.latest
        return latest is not None and any(id(tensor) in latest.ids for tensor in all_parameters(model))

    def _values_of(self, model: nn.Module) -> list[torch.Tensor]:
        """Return a few weights from end to end, since a part of an average may be frozen."""
        if not self._context.sampling.may_copy():
            return []
        parameters = all_parameters(model)
        copies = map(copy_some_values, parameters[:: len(parameters) // _MOST_READ + 1])
        return [values for values in copies if values is not None]


def _teacher_in(model: nn.Module) -> tuple[str, nn.Module | None]:
    """Return the part that is named a teacher, or else the model if its call names it one, with a name to show."""
    for label, child in children_of(model):
        if names_a_teacher(label):
            return f"{class_name(model)}.{label}", child
    return class_name(model), model if is_named_teacher() else None

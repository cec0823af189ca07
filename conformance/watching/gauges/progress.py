"""Counts what came of the batches of a training loop, between the moments at which something about the loop changes.

Those are the start and the end of any pass, and a model's call in new circumstances. So a step pays nothing for it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import nn

from conformance.watching.bounds import forget_oldest
from conformance.watching.events import When
from conformance.watching.gauges.program import Program
from conformance.watching.measures.course import Progress
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.places import here, programs_frames
from conformance.watching.runtime.static import class_name
from conformance.watching.sensors.bundle import Sensors
from conformance.watching.sensors.loaders import OpenPass
from conformance.watching.sensors.models import is_training
from spec.profiling.places import is_users

_Site = tuple[int, int, int]
"""A dataset's number, a model's id, and a hash of the user's lines that lead to the model's call."""
_ASKS_FOR_MODE = r"""(?m)^(?!.*dropout\w*\().*[."']training\b"""


class _Counts(NamedTuple):
    batches: int
    calls: int
    backward_passes: int
    updates: int


@dataclass
class _Running:
    """How a model that learns was last called on the batches of a pass."""

    site: _Site
    name: str
    has_grad: bool
    is_training: bool
    evaluations: int
    since: _Counts
    when: When


class _Trained(NamedTuple):
    """How things stood when a site last trained."""

    was_training: bool
    evaluations: int


class ProgressGauge:
    def __init__(self, context: Context, sensors: Sensors, program: Program) -> None:
        self._context = context
        self._program = program
        self._sensors = sensors
        self._running: dict[OpenPass, _Running] = {}
        self._trained: dict[_Site, _Trained] = {}
        self._evaluations = 0
        self._is_evaluating = False

    def note_model(self, model: nn.Module, opened: OpenPass | None) -> None:
        """Say that a model that learns is about to run in new circumstances, on the latest batch of this pass."""
        has_grad = torch.is_grad_enabled()
        is_evaluating = not has_grad and not is_training(model)
        self._evaluations += is_evaluating and not self._is_evaluating
        self._is_evaluating = is_evaluating
        if opened is None or opened.loader.stage not in (None, "train"):
            return
        self._close(opened)
        site = opened.loader.source, id(model), _users_lines()
        when = self._context.position.when(here())
        counts = self._counts(opened)
        self._running[opened] = _Running(
            site, class_name(model), has_grad, is_training(model), self._evaluations, counts, when
        )

    def note_begin(self) -> None:
        """Say that a pass begins. If it is a validation, the calls that follow are not those of the open passes."""
        for opened in self._running:
            self._close(opened)

    def note_end(self, opened: OpenPass) -> None:
        self._close(opened)
        self._running.pop(opened, None)

    def _counts(self, opened: OpenPass) -> _Counts:
        position = self._context.position
        backward_passes = position.backward_passes + position.grad_calls
        return _Counts(opened.pulled, self._sensors.modules.calls, backward_passes, position.updates)

    def _close(self, opened: OpenPass) -> None:
        """Emit what has happened since the last such moment."""
        running = self._running.get(opened)
        if running is None:
            return
        now = self._counts(opened)
        done = _Counts(*(after - before for after, before in zip(now, running.since, strict=True)))
        when = running.when
        running.since = now
        running.when = self._context.position.when(when.place)
        if done.updates and running.has_grad:
            self._trained[running.site] = _Trained(running.is_training, running.evaluations)
            forget_oldest(self._trained)
        trained = self._trained.get(running.site)
        batches = min(done.batches, done.calls)  # Those that were only skipped count for nothing.
        if not done.updates and (trained is None or not batches):
            return
        was_evaluated = trained is not None and trained.was_training and running.evaluations > trained.evaluations
        event = Progress(
            opened.loader,
            running.name,
            batches,
            done.backward_passes,
            done.updates,
            when,
            has_grad=running.has_grad,
            is_left_in_eval=was_evaluated and not running.is_training,
            evaluations=running.evaluations,
            may_ask_for_mode=running.is_training or bool(done.updates) or self._may_ask_for_mode,
        )
        self._context.emit(event)

    @cached_property
    def _may_ask_for_mode(self) -> bool:
        return self._program.has(_ASKS_FOR_MODE)


def _users_lines() -> int:
    places = ((frame.f_code.co_filename, frame.f_lineno) for frame in programs_frames())
    return hash(tuple(place for place in places if is_users(place[0])))

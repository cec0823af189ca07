"""Finds out from their version counters whether clipping reaches the gradients that the first updates take."""

import ast
import re
from collections import defaultdict
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from conformance.watching.events import Updater, When
from conformance.watching.gauges.branches import depends_on_a_choice
from conformance.watching.gauges.program import Program
from conformance.watching.gauges.scaling import ScalingGauge
from conformance.watching.measures.numbers import MEASURING, ClampMissed, ClampScaled, ClipOfOthers
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.places import here
from conformance.watching.runtime.tensors import gradient_stamp
from conformance.watching.sensors.updaters import Tracked

_MOST_LOOKS = 24
_MOST_CLIPS = 64
_FEWEST = 4
_CLAMP = re.compile(r"(\w+)\.grad(\.data)?\.(clamp_|clip_)")
_NO_CHOICE = frozenset({"grad", "requires_grad"})


class _Look(NamedTuple):
    updater: Updater
    backward_passes: int
    is_changed: bool
    """Whether something has changed a gradient in place."""


class _Clipped(NamedTuple):
    """What torch's functions have clipped after one backward pass."""

    when: When
    reached: set[Updater]


class ClampGauge:
    def __init__(self, context: Context, scaling: ScalingGauge, program: Program) -> None:
        self._context = context
        self._scaling = scaling
        self._program = program
        self._looks: list[_Look] = []
        self._clipped: dict[int, _Clipped] = {}
        """By the number of backward passes before it."""

    def note_clipping(self, limit: float | None, reached: set[Updater]) -> None:
        position = self._context.position
        if reached and limit is not None and limit < MEASURING and len(self._clipped) < _MOST_CLIPS:
            clipped = self._clipped.setdefault(position.backward_passes, _Clipped(position.when(here()), set()))
            clipped.reached.update(reached)

    def look(self, tracked: Tracked) -> None:
        """Look at the gradients of an update, as long as none before it has been left out."""
        position = self._context.position
        if len(self._looks) >= _MOST_LOOKS or position.updates != len(self._looks):
            return
        tensors = [tensor for followed in tracked.followed if (tensor := followed.tensor()) is not None]
        stamps = [stamp for tensor in tensors if (stamp := gradient_stamp(tensor)) is not None]
        if stamps and tracked.is_optimizer and not tracked.model_ids and not tracked.is_engines:
            is_changed = any(stamp.version for stamp in stamps)
            self._looks.append(_Look(tracked.updater, position.backward_passes, is_changed))

    def finish(self) -> None:
        self._compare_optimizers()
        if not self._program.has(_CLAMP.pattern):
            return
        for call, is_through_data in self._clamps():
            when = When(place=self._program.place_of(call))
            later = self._looks[1:]
            if self._scaling.steps_on_scaled:
                self._context.emit(ClampScaled(when))
            elif len(later) >= _FEWEST and not is_through_data and not any(look.is_changed for look in later):
                self._context.emit(ClampMissed(self._looks[0].is_changed, when))

    def _compare_optimizers(self) -> None:
        """Emit where clipping changes one optimizer's gradients, and is then followed by another's step alone."""
        rounds = [list(looks) for _, looks in groupby(self._looks, attrgetter("backward_passes"))][:-1]
        served = {look.updater for look in self._looks if look.updater in self._reached_before(look)}
        missed: defaultdict[Updater, list[When]] = defaultdict(list)
        for first, *others in rounds:
            reached = self._reached_before(first)
            if reached and reached.isdisjoint(look.updater for look in (first, *others)):
                missed[first.updater].append(self._clipped[first.backward_passes].when)
        for updater, whens in missed.items():
            if updater not in served and len(whens) >= _FEWEST:
                self._context.emit(ClipOfOthers(updater, whens[0]))

    def _reached_before(self, look: _Look) -> set[Updater]:
        clipped = self._clipped.get(look.backward_passes)
        return set() if clipped is None else clipped.reached

    def _clamps(self) -> list[tuple[ast.Call, bool]]:
        """Return the calls that always clamp each gradient in a loop, and whether they go through `.data`."""
        program = self._program
        found = []
        for call in (*program.calls_of("clamp_"), *program.calls_of("clip_")):
            spelt = _CLAMP.fullmatch(ast.unparse(call.func))
            loop = next((outer for outer in program.around(call) if isinstance(outer, ast.For)), None)
            is_for_each = spelt and loop and spelt[1] in re.findall(r"\w+", ast.unparse(loop.target))
            if spelt and is_for_each and not depends_on_a_choice(program, call, _NO_CHOICE):
                found.append((call, bool(spelt[2])))
        return found

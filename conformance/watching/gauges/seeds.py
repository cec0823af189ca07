"""Follows the seeding of torch's global generator in the middle of training."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from types import NoneType
from weakref import ref

import torch
from torch import nn

from conformance.watching.events import When
from conformance.watching.gauges.generators import TORCHS, global_states
from conformance.watching.measures.samples import SeededEachStep
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.places import here, programs_frames
from conformance.watching.runtime.static import class_name, is_a
from conformance.watching.runtime.torch_private import SEEDERS
from conformance.watching.runtime.values import bytes_on_host, unseen
from conformance.watching.sensors.models import is_training, modules_of, settings_of

_STEPS = 8
_MOST_LOOKS = 256
_NEAREST_FRAMES = 6
_RESTORING = frozenset({"fork_rng", "isolate_rng", "get_rng_state", "set_rng_state", "get_state", "set_state"})
"""Code that names one of these puts the generator back as it was."""


@dataclass
class _Streak:
    """Steps in a row that have each set one seed."""

    seed: int
    step: int
    when: When
    steps: int = 0
    torchs_draws: int = 0
    """In how many of them torch's generator was drawn from."""
    at_seeding: set[tuple[str, int]] = field(default_factory=set)
    """The states that the global generators were found in, with their names. Like the next."""
    at_forward: set[tuple[str, int]] = field(default_factory=set)


class SeedGauge:
    """NumPy's and Python's seeding cannot be observed. It shows where one function seeds them and then torch."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._streak: _Streak | None = None
        self._looks_left = _MOST_LOOKS
        self._model: Callable[[], nn.Module | None] = NoneType

    def attach(self) -> None:
        if name := next((name for name in SEEDERS if name in vars(torch.random)), None):
            self._context.patcher.wrap(torch.random, name, self._before_seeding)

    def note_model(self, model: nn.Module) -> None:
        """Say that a model that learns is about to run."""
        if torch.is_grad_enabled():
            self._model = ref(model)

    def note_forward(self) -> None:
        """Say that one of the first steps begins its forward pass."""
        if self._streak is not None and self._looks_left and self._context.sampling.may_copy():
            self._looks_left -= 1
            self._streak.at_forward.update(global_states().items())

    def _before_seeding(self, args: Arguments, _: object) -> None:
        position = self._context.position
        seed = args[0]
        streak = self._streak
        if not position.updates or not self._looks_left or (streak is not None and streak.step == position.step):
            return
        if type(seed) is not int or seed != torch.default_generator.initial_seed():
            self._streak = None
            return
        if not self._context.sampling.may_copy():
            return
        self._looks_left -= 1
        # A trainer with two optimizers counts two steps for a batch.
        if streak is None or streak.seed != seed or not 0 < position.step - streak.step <= 2:
            streak = self._streak = _Streak(seed, position.step, position.when(here()))
        streak.step = position.step
        streak.steps += 1
        streak.torchs_draws += _has_drawn_since(seed)
        streak.at_seeding.update(global_states().items())
        if streak.steps == _STEPS:
            self._looks_left = 0
            self._tell(streak)

    def _tell(self, streak: _Streak) -> None:
        if any(_RESTORING.intersection(frame.f_code.co_names) for frame in islice(programs_frames(), _NEAREST_FRAMES)):
            return
        if streak.torchs_draws == streak.steps:
            if sum(name == TORCHS for name, _ in streak.at_forward) >= _STEPS - 1:
                return  # Something has put the generator back before each forward pass.
            model = self._model()
            name = class_name(model) if model is not None and _drops_values(model) else ""
            self._context.emit(SeededEachStep(TORCHS, streak.seed, streak.steps, streak.when, name))
            return
        for generator in dict(streak.at_forward):
            seeded = {state for name, state in streak.at_seeding if name == generator}
            used = {state for name, state in streak.at_forward if name == generator}
            if generator != TORCHS and len(seeded) == len(used) == 1 and seeded != used:
                self._context.emit(SeededEachStep(generator, streak.seed, streak.steps, streak.when))


def _has_drawn_since(seed: int) -> bool:
    with unseen():
        fresh = bytes_on_host(torch.Generator("cpu").manual_seed(seed).get_state())
        state = bytes_on_host(torch.default_generator.get_state())
    return state != fresh or any(generator.get_offset() for generator in torch.cuda.default_generators)


def _drops_values(model: nn.Module) -> bool:
    kinds = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
    layers = (layer for _, layer in modules_of(model) if any(is_a(layer, kind) for kind in kinds))
    shares = (settings_of(layer).get("p") for layer in layers if is_training(layer))
    return any(type(share) is float and share > 0 for share in shares)

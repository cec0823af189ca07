"""Observes gradient scalers and clipping."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from conformance.watching.events import When
from conformance.watching.gauges.losses import LossGauge
from conformance.watching.gauges.rates import plain_number
from conformance.watching.measures.numbers import Clip, ScaledUpdate, ScaleUpdate
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier, Tape
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.patching import argument
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import attributes_of, is_a
from conformance.watching.runtime.tensors import readable
from conformance.watching.runtime.torch_private import SCALE
from conformance.watching.runtime.values import unseen
from conformance.watching.sensors.updaters import Tracked

_FIRST_CLIPS = 32
_LATER_CLIPS = 7
"""After the first, one call in so many is measured."""


@dataclass
class _Scaled:
    """The gradients of a scaled loss, until the scaler takes its factor off."""

    clip: Clip | None = None
    norm: torch.Tensor | None = None


class ScalingGauge:
    def __init__(self, context: Context, courier: Courier, losses: LossGauge) -> None:
        self.norm_before_clipping: float | None = None
        self.scaled: _Scaled | None = None
        self.limits: set[float] = set()
        """The first few to which gradients were clipped."""
        self.steps_on_scaled = False
        """Whether a scaler's first step came with its factor still on the gradients."""
        self._context = context
        self._courier = courier
        self._losses = losses
        self._scales: Tape[tuple[int, When]] = Tape(courier, self._take_scale)
        self._norms: Tape[Clip] = Tape(courier, self._take_norm)
        self._clips = 0
        self._place = ""
        self._has_unscaled = False
        """Since the scale was last updated. Clipping may then be for an optimizer whose gradients are unscaled."""
        self._may_unscale_by_hand = False

    def attach(self) -> None:
        wrap = self._context.patcher.wrap
        scaler = torch.amp.GradScaler
        wrap(scaler, "scale", lambda args, kwargs: (argument(args, kwargs, 1, "outputs"),), self._after_scaling)
        wrap(scaler, "unscale_", self._before_unscaling)
        wrap(scaler, "step", self._before_step)
        wrap(scaler, "update", lambda args, _: args, self._after_scale_update)
        wrap(scaler, "get_scale", self._before_asking)

    def flush(self) -> None:
        self._scales.flush()
        self._norms.flush()

    def _after_scaling(self, given: Arguments, scaled: Any, error: BaseException | None) -> None:
        if error is None and scaled is not given[0]:  # A scaler that is turned off hands the loss back.
            self._losses.note_scaling(given[0])
            self.scaled = _Scaled()
            self._may_unscale_by_hand = False

    def _before_unscaling(self, *_: object) -> None:
        self.scaled = None
        self._has_unscaled = True

    def _before_asking(self, *_: object) -> None:
        self._may_unscale_by_hand = True

    def _before_step(self, args: Arguments, _: object) -> None:
        scaled = self.scaled
        self.scaled = None
        if not self._place:
            self._place = here()
            self.steps_on_scaled = scaled is not None and not self._may_unscale_by_hand
        scale: Any = attributes_of(args[0]).get(SCALE)
        if scaled is None or scaled.clip is None or not is_a(scale, torch.Tensor):
            return
        clip = scaled.clip
        with unseen():
            figures = [scale.clone()] if scaled.norm is None else [scale.clone(), scaled.norm]

        def deliver(values: list[list[float]]) -> None:
            self._context.emit(replace(clip, scale=values[0][0], norm=values[1][0] if values[1:] else None))

        self._courier.send(figures, deliver)

    def _after_scale_update(self, args: Arguments, _: object, error: BaseException | None) -> None:
        self._has_unscaled = False
        scale: Any = attributes_of(args[0]).get(SCALE)
        if error is None and is_a(scale, torch.Tensor):
            self._scales.add(scale, (id(args[0]), self._context.position.when(self._place)))

    def _take_scale(self, scale: float, label: tuple[int, When]) -> None:
        self._context.emit(ScaleUpdate(label[0], scale, label[1]))

    def note_scaled_update(self, tracked: Tracked) -> None:
        """Say that an optimizer has stepped while `scaled` is set."""
        self.scaled = None
        if tracked.steps and not self._may_unscale_by_hand:
            self._context.emit(ScaledUpdate(tracked.updater, self._context.position.when(here())))

    def after_clipping(self, limit: float | None, norm: Any, *, has_new_gradients: bool) -> None:
        self._clips += 1
        if self._clips > _FIRST_CLIPS and self._clips % _LATER_CLIPS:
            return
        if limit is None or not self._context.sampling.may_copy():
            return
        clip = Clip(limit, has_new_gradients=has_new_gradients, when=self._context.position.when(here()))
        if len(self.limits) < _FIRST_CLIPS:
            self.limits.add(limit)
        if self.scaled is not None and has_new_gradients and not self._has_unscaled:
            self.scaled.clip = clip
            with unseen():
                values = readable(norm) if is_a(norm, torch.Tensor) else None
                self.scaled.norm = None if values is None else values.clone()
        elif is_a(norm, torch.Tensor):
            self._norms.add(norm, clip)
        else:
            self._context.emit(clip)

    def _take_norm(self, norm: float, clip: Clip) -> None:
        if clip.has_new_gradients and norm:
            self.norm_before_clipping = norm
        self._context.emit(replace(clip, norm=norm))


def limit_of(args: Arguments, kwargs: Keywords) -> float | None:
    """Return the limit that one of torch's clipping functions was given."""
    return plain_number(argument(args, kwargs, 1, "max_norm", kwargs.get("clip_value")))

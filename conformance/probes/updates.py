"""Reads updates and learning rates from the weights, for a trainer that brings its own optimizer."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from conformance.ledger import Ledger
from conformance.probes.network import Network
from conformance.scenario import arithmetic
from conformance.trace import Event, Kind

_Vector = list[float]
_RATES = [arithmetic.LEARNING_RATE * arithmetic.DECAY**steps for steps in range(40)]
_NOISE = 1e-5
"""A smaller move of float32 weights does not show its rate."""


class _Fit(NamedTuple):
    """The rate that best explains a move of the weights."""

    unexplained: float
    """The length of the part of the move that it leaves."""
    rate: float


class UpdateWatcher:
    """Takes a change of the weights after a backward pass for an update, unless the suite's optimizer announces it."""

    def __init__(self, ledger: Ledger, network: Callable[[], Network]) -> None:
        self._ledger = ledger
        self._network = network
        self._before: _Vector | None = None
        self._updates: list[tuple[Event, _Vector]] = []

    def __enter__(self) -> None:
        self._ledger.before_event = self._look

    def __exit__(self, *exception: object) -> None:
        self._look(Kind.EXIT)
        self._ledger.before_event = None
        call = self._ledger.current_call
        for step in self._ledger.select(Kind.STEP, "train", self._ledger.call) if self._updates else ():
            step.data["learning_rate"] = None  # Only a step that updates shows its rate.
        # Otherwise the velocity, or the gradient that the optimizer got, is not known.
        if call.new_module and not (call.resume or call.settings.gradient_clip_val):
            self._fill_in_rates()

    def _look(self, upcoming: Kind) -> None:
        """Before an event is added, note an update if the weights have changed since the latest backward pass."""
        if upcoming is Kind.UPDATE:
            self._before = None
        elif self._before is not None and (weights := self._network().weight.tolist()) != self._before:
            update = self._network().note_update()
            update.data["from_weights"] = True
            self._updates.append((update, weights))
        if upcoming is Kind.BACKWARD:
            self._before = self._network().weight.tolist()

    def _fill_in_rates(self) -> None:
        """Give each step that updates the rate that its move shows.

        SGD applies the rate to the velocity, as torch does, or to the gradient. The run as a whole says which.
        """
        readings = [list(self._read_rates(scales_velocity=way)) for way in (True, False)]
        # Gradients that all point one way fit both, and then rates of the schedule are the likelier.
        best = min(readings, key=lambda reading: sum(sum(_doubts(fit)) for _, fit in reading))
        for step, fit in best:
            step.data["learning_rate"] = fit.rate

    def _read_rates(self, *, scales_velocity: bool) -> Iterator[tuple[Event, _Fit]]:
        """Yield each step that updates, with the rate that fits its move."""
        steps = self._ledger.select(Kind.STEP, "train", self._ledger.call)
        size = self._ledger.current_call.settings.accumulate_grad_batches
        velocity = [0.0, 0.0]
        last_move = [0.0, 0.0]
        start = -1
        for update, weights in self._updates:
            window = [step for step in steps if start < step.at < update.at]
            start = update.at
            if not window:
                continue
            before = window[0]["weights"]
            slopes = [arithmetic.gradient(before, batch.number) for step in window for batch in step["batches"]]
            move = _plus(before, -1, weights)
            scaled = move if scales_velocity else _plus(move, -arithmetic.MOMENTUM, last_move)
            fits = []
            # A short window's loss may be divided by the full size, or by its own.
            for divisor in dict.fromkeys((size, len(window))):
                slope = [sum(gradient[axis] for gradient in slopes) / divisor for axis in range(len(before))]
                faster = _plus(slope, arithmetic.MOMENTUM, velocity)
                fits.append((_fit(scaled, faster if scales_velocity else slope), faster))
            fit, velocity = min(fits, key=lambda pair: (*_doubts(pair[0]), pair[0].unexplained))
            last_move = move
            if math.hypot(*scaled) > _NOISE:
                yield window[-1], fit


def _doubts(fit: _Fit) -> tuple[bool, bool]:
    """Return whether the fit leaves more than noise unexplained, and whether its rate is none of the schedule's."""
    return fit.unexplained > _NOISE, fit.rate not in _RATES


def _plus(vector: _Vector, factor: float, other: _Vector) -> _Vector:
    """Return `vector + factor * other`."""
    return [one + factor * two for one, two in zip(vector, other, strict=True)]


def _fit(move: _Vector, direction: _Vector) -> _Fit:
    """Return the rate by which `direction` best gives `move`, without float32's noise."""
    length = math.hypot(*direction)
    rate = sum(one * two for one, two in zip(move, direction, strict=True)) / length**2 if length else 0.0
    rest = round(math.hypot(*_plus(move, -rate, direction)), 6)
    scheduled = (known for known in _RATES if math.isclose(known, rate, rel_tol=0.05))
    return _Fit(rest, next(scheduled, round(rate, 6)))

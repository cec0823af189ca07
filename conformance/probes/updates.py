"""Reads updates and learning rates from the weights, for a trainer that brings its own optimizer."""

import math
from collections.abc import Callable, Iterator

from conformance.ledger import Ledger
from conformance.probes.network import Network
from conformance.scenario import arithmetic
from conformance.trace import Event, Kind

_Vector = list[float]
_RATES = [arithmetic.LEARNING_RATE * arithmetic.DECAY**steps for steps in range(40)]
_NOISE = 1e-5
"""A smaller move of float32 weights does not show its rate."""


class UpdateWatcher:
    """Takes a change of the weights after a backward pass for an update, unless the suite's optimizer announces it."""

    def __init__(self, ledger: Ledger, network: Callable[[], Network]) -> None:
        self._ledger, self._network = ledger, network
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
        if upcoming is Kind.UPDATE:
            self._before = None
        elif self._before is not None and (weights := self._network().weight.tolist()) != self._before:
            update = self._network().note_update()
            update.data["from_weights"] = True
            self._updates.append((update, weights))
        if upcoming is Kind.BACKWARD:
            self._before = self._network().weight.tolist()

    def _fill_in_rates(self) -> None:
        """SGD applies the rate to the velocity, as torch does, or to the gradient. The run as a whole says which."""
        readings = [list(self._read_rates(scales_velocity=each)) for each in (True, False)]
        # Gradients that all point one way fit both, and then rates of the schedule are the likelier.
        best = min(readings, key=lambda read: sum((rest > 1e-5) + (rate not in _RATES) for _, rest, rate in read))
        for step, _, rate in best:
            step.data["learning_rate"] = rate

    def _read_rates(self, *, scales_velocity: bool) -> Iterator[tuple[Event, float, float]]:
        """Each step that updates, with how much of its move is unexplained, and its rate."""
        steps = self._ledger.select(Kind.STEP, "train", self._ledger.call)
        size = self._ledger.current_call.settings.accumulate_grad_batches
        velocity, last_move, start = [0.0, 0.0], [0.0, 0.0], -1
        for update, weights in self._updates:
            window, start = [step for step in steps if start < step.at < update.at], update.at
            if not window:
                continue
            before = window[0]["weights"]
            slopes = [arithmetic.gradient(before, batch.number) for step in window for batch in step["batches"]]
            move = _plus(before, -1, weights)
            scaled = move if scales_velocity else _plus(move, -arithmetic.MOMENTUM, last_move)
            fits = []
            for divisor in dict.fromkeys((size, len(window))):
                slope = [sum(each[axis] for each in slopes) / divisor for axis in range(len(before))]
                faster = _plus(slope, arithmetic.MOMENTUM, velocity)
                fits.append((*_fit(scaled, faster if scales_velocity else slope), faster))
            rest, rate, velocity = min(fits, key=lambda each: (each[0] > 1e-5, each[1] not in _RATES, each[0]))
            last_move = move
            if math.hypot(*scaled) > _NOISE:
                yield window[-1], rest, rate


def _plus(vector: _Vector, factor: float, other: _Vector) -> _Vector:
    return [one + factor * two for one, two in zip(vector, other, strict=True)]


def _fit(move: _Vector, direction: _Vector) -> tuple[float, float]:
    """How much of the move the best rate leaves unexplained, and that rate, without float32's noise."""
    length = math.hypot(*direction)
    rate = sum(one * two for one, two in zip(move, direction, strict=True)) / length**2 if length else 0.0
    rest = round(math.hypot(*_plus(move, -rate, direction)), 6)
    return rest, next((each for each in _RATES if math.isclose(each, rate, rel_tol=0.05)), round(rate, 6))

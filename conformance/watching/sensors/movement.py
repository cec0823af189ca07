"""Finds out whether weights have moved when no optimizer has stepped.

A version counter shows most changes in place for nothing. One that is made through `.data` shows only in the values,
so a few of those are copied after a backward pass, and compared a limited number of times.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from conformance.watching.runtime.tensors import copy_some_values, differ, gradient_of, gradient_stamp, read, version_of
from conformance.watching.sampling import ReadAllowance, Sampling
from conformance.watching.sensors.updaters import Followed, Tracked, Updaters

_FIRST_PASSES = 4
"""After these, weights that have not been seen to move are compared only at each power of two."""
_READS = 40
_READS_OF_A_STEPPING_OPTIMIZER = 4
_SECOND_LOOKS = 8
"""How many passes in eval mode are looked at once the reads are used up, in every `_SECOND_LOOKS_EVERY`."""
_SECOND_LOOKS_EVERY = 128
_DESCENT = 0.9
"""The share of the gradient that a change has to go against. A teacher's running average does not."""


class Move(Enum):
    NONE = auto()
    UPDATE = auto()
    """The weights have gone down their gradient."""
    LIKELY_UPDATE = auto()
    """By the loop's habit they have, but no more values may be read."""
    COPY = auto()
    """They have followed the step of an optimizer that holds copies of them."""


class _Copy(NamedTuple):
    weights: torch.Tensor | None
    gradient: torch.Tensor | None


@dataclass
class _Trace:
    """One updater's weights since its latest backward pass."""

    reads: ReadAllowance
    fed: list[Followed] = field(default_factory=list)
    """Empty once the backward pass is accounted for."""
    copies: list[_Copy] = field(default_factory=list)
    first_weights: torch.Tensor | None = None
    passes: int = 0
    passes_since_update: int = 0
    passes_per_update: int = 1
    second_looks: int = 0
    moves_unseen: bool = False
    copy_stepped: Tracked | None = None


class Movement:
    def __init__(self, sampling: Sampling, updaters: Updaters) -> None:
        self._sampling = sampling
        self._updaters = updaters
        self._traces: WeakKeyDictionary[Tracked, _Trace] = WeakKeyDictionary()

    def _trace_of(self, tracked: Tracked) -> _Trace:
        trace = self._traces.get(tracked)
        if trace is None:
            trace = self._traces[tracked] = _Trace(ReadAllowance(_READS))
        return trace

    def note_backward(self, tracked: Tracked, fed: list[Followed], *, ran_in_eval_mode: bool) -> None:
        trace = self._trace_of(tracked)
        if trace.passes % _SECOND_LOOKS_EVERY == 0:
            trace.second_looks = _SECOND_LOOKS
        # Gradients in eval mode may be measured as well as applied, so the loop's habit is no guide.
        if ran_in_eval_mode and tracked.updates > tracked.steps and trace.reads.left <= 0 < trace.second_looks:
            trace.second_looks -= 1
            trace.reads = ReadAllowance(2)
        trace.fed = fed
        trace.passes += 1
        trace.passes_since_update += 1
        trace.copy_stepped = None
        trace.copies = []
        is_seen_by_counters = tracked.updates > tracked.steps and not trace.moves_unseen
        if trace.reads.left <= 0 or is_seen_by_counters or not self._sampling.may_copy():
            return
        if tracked.steps:
            trace.copies = [_Copy(copy_some_values(fed[0].tensor()), None)]
            return
        for tensor in (followed.tensor() for followed in fed):
            gradient = None if tensor is None else gradient_of(tensor)
            trace.copies.append(_Copy(copy_some_values(tensor), copy_some_values(gradient)))

    def note_step(self, tracked: Tracked) -> None:
        """Take note of an optimizer's step, which accounts for the backward passes before it."""
        trace = self._trace_of(tracked)
        trace.reads.left = min(trace.reads.left, _READS_OF_A_STEPPING_OPTIMIZER)
        trace.fed = []
        trace.copies = []

    def note_step_on_copies(self, optimizer: Tracked, hand: Tracked) -> None:
        """An optimizer has stepped on gradients that no backward pass gave it. They may be copies of this model's."""
        self._trace_of(hand).copy_stepped = optimizer

    def forget_backward(self, tracked: Tracked) -> None:
        self._trace_of(tracked).fed = []

    def optimizer_of_copies(self, hand: Tracked) -> Tracked | None:
        return self._trace_of(hand).copy_stepped

    def moves_unseen(self, tracked: Tracked) -> bool:
        """Return whether the weights have been found to change through `.data`."""
        return self._trace_of(tracked).moves_unseen

    def was_perturbed(self, tracked: Tracked) -> bool:
        """Return whether a gradient has moved the weights without a step, as in sharpness-aware training."""
        trace = self._trace_of(tracked)
        if tracked.steps and trace.fed and trace.copies and not trace.moves_unseen:
            before = trace.copies.pop().weights
            if self._sampling.may_read(trace.reads):
                trace.moves_unseen = differ(read(before), read(copy_some_values(trace.fed[0].tensor())))
        return trace.moves_unseen

    def since_backward(self, tracked: Tracked) -> Move:
        """Return what has happened to the weights of an updater that has never stepped. Each move is told once."""
        trace = self._trace_of(tracked)
        tensors = [tensor for followed in trace.fed if (tensor := followed.tensor()) is not None]
        if not tensors or len(tensors) < len(trace.fed):
            return Move.NONE
        pairs = list(zip(trace.fed, tensors, strict=True))
        # A forward pass may change a few weights in place too, as an embedding with `max_norm` does.
        has_new_versions = 2 * sum(version_of(tensor) != followed.version for followed, tensor in pairs) > len(pairs)
        is_cleared = any(gradient_stamp(tensor) is None for tensor in tensors)
        if tracked.updates:
            move = self._of_known_hand(trace, tensors, has_new_versions=has_new_versions, is_cleared=is_cleared)
        elif has_new_versions or is_cleared or trace.copy_stepped or _is_worth_a_look(trace.passes):
            move = self._of_unknown_hand(tracked, tensors, has_new_versions=has_new_versions)
        else:
            move = Move.NONE
        if move is not Move.NONE:
            if move is Move.UPDATE:
                trace.passes_per_update = trace.passes_since_update
            trace.passes_since_update = 0
            trace.fed = []
        return move

    def _of_known_hand(
        self, trace: _Trace, tensors: list[torch.Tensor], *, has_new_versions: bool, is_cleared: bool
    ) -> Move:
        if has_new_versions:
            return Move.UPDATE
        if not trace.moves_unseen:
            return Move.NONE
        if trace.copies and self._sampling.may_read(trace.reads):
            pairs = zip(trace.copies, tensors, strict=True)
            has_moved = any(differ(read(copy.weights), read(copy_some_values(tensor))) for copy, tensor in pairs)
            # Close to an optimum, an update may round to nothing.
            if has_moved or not is_cleared:
                return Move.UPDATE if has_moved else Move.NONE
        is_due = is_cleared or trace.passes_since_update >= trace.passes_per_update
        return Move.LIKELY_UPDATE if is_due else Move.NONE

    def _of_unknown_hand(self, tracked: Tracked, tensors: list[torch.Tensor], *, has_new_versions: bool) -> Move:
        trace = self._trace_of(tracked)
        if not trace.copies or not self._sampling.may_read(trace.reads):
            return Move.NONE
        now = [read(copy_some_values(tensor)) for tensor in tensors]
        if trace.first_weights is None:
            trace.first_weights = trace.copies[0].weights
        against = along = 0.0
        for copy, weights in zip(trace.copies, now, strict=True):
            for before, after, gradient in zip(read(copy.weights), weights, read(copy.gradient), strict=False):
                if (after - before) * gradient < 0:
                    against += abs(gradient)
                elif (after - before) * gradient > 0:
                    along += abs(gradient)
        has_moved = against + along > 0
        if not has_new_versions and (has_moved or differ(read(trace.first_weights), now[0])):
            trace.moves_unseen = True
        if not has_moved:
            return Move.NONE
        if trace.copy_stepped is not None:
            return Move.COPY
        # Beside an optimizer, weights that climb their gradient are a perturbation, or a target that follows a learner.
        is_alone = not (tracked.is_optimizer or self._updaters.has_optimizer_stepped)
        climbs = is_alone and along >= _DESCENT * (against + along)
        return Move.UPDATE if against >= _DESCENT * (against + along) or climbs else Move.NONE


def _is_worth_a_look(passes: int) -> bool:
    return passes <= _FIRST_PASSES or passes.bit_count() == 1

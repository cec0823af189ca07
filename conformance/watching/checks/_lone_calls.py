"""Tells an evaluation without a loader from a call that makes a target or an input for training."""

from conformance.watching.checks._evaluation import Evaluation
from conformance.watching.events import Forward

_TELLING = 32
"""So many updates show how often a model is called between them."""
_OFTEN = 4
_RHYTHMS = 3
"""Evaluations keep a period, from which the first and the last may differ."""


class LoneCalls:
    """The calls in training mode between two updates count as one evaluation."""

    def __init__(self) -> None:
        self._open: Evaluation | None = None
        self._closed: list[Evaluation] = []
        self._count = 0
        self._latest_at: int | None = None
        self._gaps: set[int] = set()

    @property
    def waiting(self) -> list[Evaluation]:
        return [*self._closed, *filter(None, [self._open])]

    def evaluation_of(self, call: Forward, updates: int) -> Evaluation:
        if self._open is None:
            self._open = Evaluation.begun_by(call)
            self._count += 1
            if self._latest_at is not None and len(self._gaps) <= _RHYTHMS:
                self._gaps.add(updates - self._latest_at)
            self._latest_at = updates
        self._open.may_be_meant |= self._count > updates / 2
        return self._open

    def release(self, updates: int, *, is_final: bool) -> list[Evaluation]:
        """Return those that can be judged, now that an update or the run's end has come."""
        latest = self._open
        self._open = None
        due: list[Evaluation] = []
        if latest is not None and latest.was_asked_for:
            due.append(latest)
        elif latest is not None:
            self._closed.append(latest)
        is_rhythm_known = len(self._gaps) <= 1 or self._count > _TELLING / 2
        if is_final or (updates >= _TELLING and is_rhythm_known):
            for suspect in self._closed:
                suspect.may_be_meant |= self._are_part_of_training(updates)
            due += self._closed
            self._closed = []
        return due

    def _are_part_of_training(self, updates: int) -> bool:
        """Return whether they come in many steps, or in fewer at random, as in self-conditioning."""
        share = 1 / 16 if len(self._gaps) > _RHYTHMS else 1 / 4
        return self._count > max(_OFTEN, share * updates)

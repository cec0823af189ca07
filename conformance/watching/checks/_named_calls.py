"""Finds an evaluation that has neither a loader nor `no_grad`, and so shows only in the program's names."""

from conformance.watching.checks._evaluation import Evaluation
from conformance.watching.events import Forward


class NamedCalls:
    def __init__(self) -> None:
        self._first: Evaluation | None = None
        self._latest: tuple[int, int] | None = None
        """The number of the latest such call, and the updates before it."""
        self._do_train = False

    @property
    def waiting(self) -> list[Evaluation]:
        return [] if self._first is None or self._do_train else [self._first]

    def add(self, call: Forward, updates: int) -> None:
        """Take note of a call with such a name, and of any sign that it trains, as in adapting to test samples."""
        if self._latest is not None:
            number, updates_before = self._latest
            self._do_train |= call.number == number + 1 and updates > updates_before
        self._do_train |= call.grad_calls > 0
        self._latest = call.number, updates
        if updates and call.is_sole_model:
            self._first = self._first or Evaluation.begun_by(call)
            self._first.add(call, has_trained=True)

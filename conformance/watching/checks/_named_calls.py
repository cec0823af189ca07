"""Finds an evaluation that has neither a loader nor `no_grad`, and so shows only in the program's names."""

from dataclasses import replace

from conformance.watching.bounds import forget_oldest
from conformance.watching.checks._evaluation import Evaluation
from conformance.watching.events import Forward


class NamedCalls:
    """The calls at one line count as one evaluation, unless any of them is trained on."""

    def __init__(self) -> None:
        self._suspects: dict[str, Evaluation] = {}
        self._trained: dict[str, None] = {}
        """By their places, like the table above."""
        self._latest: Forward | None = None
        self._updates_before_latest = 0
        self._does_adapt = False
        """Whether the model adapts to such samples, by inner gradients or batch statistics. That excuses all calls."""

    @property
    def waiting(self) -> list[Evaluation]:
        if self._does_adapt:
            return []
        return [suspect for place, suspect in list(self._suspects.items()) if place not in self._trained]

    def add(self, call: Forward, updates: int) -> None:
        """Take note of a call with such a name, and of any sign that it trains, as in adapting to test samples."""
        place = call.when.place
        latest = self._latest
        if latest is None or call.number != latest.number + 1:
            call = replace(call, is_repeat=False)  # To repeat a training pass's input draws no samples.
        elif latest.when.place == place and updates > self._updates_before_latest:
            self.note_training(place)  # No other call can have led to that update.
            self._does_adapt |= call.mode.gathers_statistics
        self._does_adapt |= call.grad_calls > 0
        self._latest = call
        self._updates_before_latest = updates
        if updates and call.is_sole_model:
            self._suspects.setdefault(place, Evaluation.begun_by(call)).add(call, has_trained=True)
            forget_oldest(self._suspects)

    def note_training(self, place: str) -> None:
        """Take note that the calls at this place are part of the training."""
        self._trained[place] = None
        forget_oldest(self._trained)

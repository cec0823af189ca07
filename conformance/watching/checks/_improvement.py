"""Tells whether a model has got clearly better since its first evaluation, by all that was measured of it."""

from conformance.watching.bounds import forget_oldest
from conformance.watching.checks._readings import set_of
from conformance.watching.measures.figures import Quantity, Stretch

_FEWEST_EVALUATIONS = 3
_LOWER_LOSS = 0.8
_HIGHER_ACCURACY = 0.01


class Improvement:
    def __init__(self) -> None:
        self._means: dict[tuple[object, Quantity, int], list[float]] = {}
        """By a set, a quantity and its place among the set's. The gauge measures only a few passes of each."""
        self._has_torchs_loss = False
        """Without one, the model's results may be features, whose largest entry is no prediction."""

    def note_stretch(self, stretch: Stretch) -> None:
        self._has_torchs_loss |= any(sums.quantity is Quantity.LOSS for sums in stretch.sums)
        is_sanity_check = stretch.loader is not None and stretch.loader.stage == "sanity"  # Its end may show late.
        if stretch.is_trained or not stretch.updates or is_sanity_check:
            return
        for place, sums in enumerate(stretch.sums):
            if sums.quantity in (Quantity.LOSS, Quantity.ACCURACY):
                self._means.setdefault((set_of(stretch), sums.quantity, place), []).append(sums.mean)
        forget_oldest(self._means)

    def words(self) -> str:
        """Return how the last set has improved, or an empty text unless all have."""
        told = ""
        for (_, quantity, _), means in list(self._means.items()):
            if len(means) < _FEWEST_EVALUATIONS or not any(means):  # No prediction equals a regression's target.
                continue
            if quantity is Quantity.ACCURACY and max(means) >= means[0] + _HIGHER_ACCURACY:
                told = f"its accuracy rose from {means[0]:.3g} to {max(means):.3g}"
            elif quantity is Quantity.LOSS and 0 < min(means) <= _LOWER_LOSS * means[0]:
                told = f"its loss fell from {means[0]:.3g} to {min(means):.3g}"
            else:
                return ""
        return told if self._has_torchs_loss else ""

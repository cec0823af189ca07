"""Compares what a program calls its best figure with the figures that it has reported."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from conformance.watching.bounds import KEPT
from conformance.watching.checks._names import Claim, Kind
from conformance.watching.measures.figures import Figure

_FEWEST = 3
_GAP = 0.005
"""Less than this share of the best value may be a margin that the program asks for."""
_RISING = (Kind.ACCURACY, Kind.TOP_5)


@dataclass
class Series:
    """The values of one figure, for one model. It has one for each time that there was something new to report."""

    claim: Claim
    name: str
    values: list[float] = field(default_factory=list)

    def add(self, value: float) -> None:
        if len(self.values) < KEPT:
            self.values.append(value)

    def bests(self) -> list[float]:
        """Return the best value, or both extremes if the name does not say which is."""
        if self.claim.kind is None:
            return [max(self.values), min(self.values)]
        return [max(self.values) if self.claim.kind in _RISING else min(self.values)]


def mistake_in_best(figure: Figure, claim: Claim, all_series: Iterable[Series], *, has_hidden_loss: bool) -> str:
    """Return what is amiss, if the figure is the latest or the worst value, and nothing else peaked at that time.

    `has_hidden_loss` says that evaluations compute a loss which is not reported, and which may choose the best.
    """
    judged = [series for series in all_series if len(series.values) >= _FEWEST and series.claim.split != "training"]
    named = [series for series in judged if series.claim.subject == claim.subject]
    own = [series for series in named if claim.split in ("", series.claim.split)]
    if not own or claim.split == "training" or (has_hidden_loss and claim.kind is not Kind.LOSS):
        return ""
    found = [_mistake_against(figure, series, judged) for series in own]
    return found[0] if all(found) else ""


def _mistake_against(figure: Figure, series: Series, judged: list[Series]) -> str:
    values = series.values
    bests = series.bests()
    if any(abs(best - figure.value) <= max(2 * figure.error, _GAP * abs(best)) for best in bests):
        return ""
    times = [time for time, value in enumerate(values) if abs(value - figure.value) <= figure.error + 1e-6 * abs(value)]
    is_latest = len(values) - 1 in times
    is_worst = any(values[time] in (min(values), max(values)) for time in times)
    for other in judged:
        chooses = other is not series and (other.claim.split != "test" or series.claim.split == "test")
        if chooses and len(other.values) != len(values):
            return ""  # The times cannot be matched.
        if chooses and any(other.values[time] in other.bests() for time in times):
            return ""
    if not is_latest and not is_worst:
        return ""
    which = "the worst" if is_worst else "just the latest"
    return f"is {which} of the values of `{series.name}`, which went from {min(values):g} to {max(values):g}"

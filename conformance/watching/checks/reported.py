"""A figure is wrong only if no honest reading gives it, and one mistake gives it to its digits at every report."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import isfinite, isnan, prod
from typing import Any, NamedTuple

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.checks._best import Series, mistake_in_best
from conformance.watching.checks._graph import whole_loss
from conformance.watching.checks._names import Claim, Kind, claim_of
from conformance.watching.checks._readings import (
    Counts,
    Mistake,
    honest_values,
    mistaken_values,
    set_of,
    shown_as,
    sums_for,
)
from conformance.watching.checks.own_batches import OwnBatches
from conformance.watching.events import Event, When
from conformance.watching.measures.figures import Figure, Reported, Stretch, Sums
from conformance.watching.measures.graph import LossGraph
from conformance.watching.measures.numbers import LossNotFinite

_NOISE = 1e-5
"""What adding up in another order or precision may change, as a share of the value."""
_SUSPECT = 5e-4
"""A mistake is named if the odds that it fits by chance are below this, and proven if they are below the next."""
_PROVEN = 1e-6
_MOST_STRETCHES = 32
_MOST_FIGURES = 128
_FEWEST_ALIKE = 3
_SHARES = (Kind.ACCURACY, Kind.TOP_5)
_OF_TRAINING = Mistake("is the figure of the training pass", "Report the evaluation's own.", is_of_totals=False)
_OF_ANOTHER = Mistake("is the same pass's as another figure", "Report each pass's own.", is_of_totals=False)
_OVER_100 = 100.5
_Reading = tuple[Mistake, object]
"""A mistake, and the set that it is made on."""


class _Fit(NamedTuple):
    """A mistake has given a reported value."""

    reported: float
    right: float
    odds: float
    stretch: Stretch
    when: When


_Fits = dict[_Reading, _Fit | None]


@dataclass
class _Record:
    """All reports of one figure from one line."""

    name: str
    claim: Claim
    when: When
    heard_after: int = 0
    """How many stretches there had been at its latest report."""
    is_running: bool = False
    """Whether it is also reported in the middle of a pass."""
    fits: dict[_Reading, list[_Fit]] = field(default_factory=dict)
    ruled_out: set[_Reading] = field(default_factory=set)
    values: set[float] = field(default_factory=set)
    """The first two different ones."""
    measured: list[float] = field(default_factory=list)
    """At each report that followed just one evaluation."""


class ReportedFigures(Check):
    id = "scores/reported"
    holds = "A loss or an accuracy that the program reports is what its name says."
    needs = "a printed or logged loss or accuracy, which the watcher can work out from one of the first passes"
    fails_when = (
        "A reported accuracy is, to its digits, the hits divided by another set's size, a comparison that "
        "broadcasts, or top-1 in place of top-5"
    )
    sound = (
        "Any figure that no known mistake gives. Another wrong divisor is a note, as are the last batch alone, "
        "totals that are carried over, another pass's figure, one that never moves or is NaN, and a best that is not"
    )
    harm = "The figure is not the model's, so neither are the choices that are made by it."
    fix = "Compute it from all of this pass's batches, and report it under its own name."

    def set_up(self) -> None:
        self._by_source = OwnBatches()
        """It has the line of a wrong total, so what it finds is left to it."""
        self._stretches: deque[Stretch] = deque(maxlen=_MOST_STRETCHES)
        self._count = 0
        self._counts: dict[object, Counts] = {}
        self._records: dict[tuple[str, Claim, int], _Record] = {}
        self._series: dict[tuple[str, frozenset[str]], tuple[Series, int]] = {}
        """Each with the number of stretches before its latest value."""
        self._optimizers = 0
        self._factors = {1.0}
        """By which the program multiplies its loss."""
        self._explained: dict[tuple[Stretch, Kind | None], Figure] = {}
        """The latest figure that was an honest reading of a stretch."""
        self._suspicions: dict[tuple[Kind | None, str], Finding] = {}
        """By the figure's kind and split."""
        self._is_training_finite = True
        self._has_evaluated_loss = False

    def handlers(self) -> list[tuple[type[Event], Callable[[Any], None]]]:
        return [*super().handlers(), *self._by_source.handlers()]

    @on(LossNotFinite)
    def _not_finite(self, _: LossNotFinite) -> None:
        self._is_training_finite = False

    @on(LossGraph)
    def _graph(self, event: LossGraph) -> None:
        factor = whole_loss(event)[1]
        if factor and len(self._factors) < _FEWEST_ALIKE:
            self._factors.add(factor)

    @on(Stretch)
    def _stretch(self, event: Stretch) -> None:
        self._stretches.append(event)
        self._count += 1
        self._has_evaluated_loss |= not event.is_trained and bool(sums_for(Kind.LOSS, event))
        loader = event.loader
        if event.sums:
            sums = event.sums[0]
            self._counts[set_of(event)] = Counts(sums.samples, sums.batches, sums.first_samples)
        elif loader is not None and loader.size and loader.batch_size:
            self._counts.setdefault(set_of(event), Counts(loader.size, event.batches, loader.batch_size))
        forget_oldest(self._counts, 8)

    @on(Reported)
    def _hear(self, event: Reported) -> None:
        if event.optimizers != self._optimizers:
            self._optimizers = event.optimizers
            self._series.clear()
        alike: Counter[Claim] = Counter()
        for figure in event.figures:
            claim = claim_of(figure.name)
            alike[claim] += 1
            key = event.when.place, claim, alike[claim]
            record = self._records.setdefault(key, _Record(figure.name, claim, event.when))
            record.is_running |= event.is_amid_pass
            if record.is_running or not self._count:
                continue
            if claim.is_whole and isfinite(figure.value):
                self._extend_series(figure, claim)
            if claim.is_whole and claim.kind is not None and record.heard_after < self._count:
                self._compare(record, figure, claim.kind, event.when)
                record.heard_after = self._count
        forget_oldest(self._records, _MOST_FIGURES)
        if not event.is_amid_pass and self._count:
            self._judge_line(event)

    # Figures against each other.

    def _extend_series(self, figure: Figure, claim: Claim) -> None:
        key = claim.split, claim.subject
        series, count = self._series.get(key, (Series(claim, figure.name), 0))
        if count < self._count:
            series.add(figure.value)
        self._series[key] = series, self._count
        forget_oldest(self._series, _MOST_FIGURES)

    def _judge_line(self, event: Reported) -> None:
        all_series = [series for series, _ in self._series.values()]
        reports_loss = any(each.claim.kind is Kind.LOSS and each.claim.is_held_out for each in all_series)
        has_hidden_loss = self._has_evaluated_loss and not reports_loss
        claims = [(figure, claim_of(figure.name)) for figure in event.figures]
        for figure, claim in claims:
            if claim.is_best and (seen := mistake_in_best(figure, claim, all_series, has_hidden_loss=has_hidden_loss)):
                self._note(figure, seen, event.when, "Keep a value only if it is better than the best so far.")
            if claim.kind is not Kind.TOP_5 or not claim.is_plain:
                continue
            for other, its_claim in claims:
                is_pair = its_claim._replace(kind=claim.kind, subject=claim.subject) == claim
                # Near either end, the two may well be equal.
                if (
                    its_claim.kind is Kind.ACCURACY
                    and is_pair
                    and figure.value <= other.value
                    and 20 < other.value < 95
                ):
                    seen = f"is no higher than `{other.name}`"
                    self._note(figure, seen, event.when, "Report each under its own name.")

    def _note(self, figure: Figure, seen: str, when: When, fix: str) -> None:
        """Keep a suspicion, unless the figure has one already."""
        claim = claim_of(figure.name)
        finding = Finding(f"`{figure.name}` was reported as {figure.value:g}, which {seen}", when, True, fix)
        self._suspicions.setdefault((claim.kind, claim.split), finding)

    # Figures against what was measured.

    def _compare(self, record: _Record, figure: Figure, kind: Kind, when: When) -> None:
        stretches = list(self._stretches)
        latest = {set_of(stretch): stretch for stretch in stretches[record.heard_after - self._count :]}
        fresh = [(stretch, sums) for stretch in latest.values() for sums in sums_for(kind, stretch)]
        evaluated = [(stretch, sums) for stretch, sums in fresh if not stretch.is_trained]
        if len(record.values) < 2:
            record.values.add(figure.value)
        if not isfinite(figure.value):
            is_measured = any(isnan(sums.mean) for _, sums in evaluated)
            if is_measured and self._is_training_finite:
                fix = "Look for a bad sample in that set, or a batch whose targets are all ignored."
                self._note(figure, "comes of a batch of the evaluation, while training is finite", when, fix)
            return
        is_all_measured = all(stretch.sums for stretch in latest.values() if not stretch.is_trained)
        if len(evaluated) == 1 and record.claim.is_held_out and is_all_measured:
            record.measured.append(evaluated[0][1].mean)
        honest = [stretch for stretch, sums in fresh if self._is_honest(figure, record.claim, stretch, sums)]
        self.observed |= bool(honest)
        fits: _Fits = {}
        if is_all_measured and record.claim.is_held_out and evaluated:
            fits = self._misnamed(figure, record.claim, honest, fresh, when)
        if record.claim.is_held_out:
            fresh = evaluated
            honest = [stretch for stretch in honest if not stretch.is_trained]
        is_explained = bool(honest) and not any(fits.values())
        if is_explained:
            self._explained |= {(stretch, kind): figure for stretch in honest}
            forget_oldest(self._explained, _MOST_FIGURES)
        fits |= self._mistaken(figure, kind, fresh, when)
        for key, fit in fits.items():
            if fit is None:
                record.ruled_out.add(key)
            elif not is_explained:
                record.fits.setdefault(key, []).append(fit)
        is_share = kind in _SHARES and record.claim.is_plain and bool(fresh)
        if is_share and figure.value > _OVER_100 and not honest:
            self._note(figure, "is more than 100%", when, self.fix)

    def _mistaken(self, figure: Figure, kind: Kind, fresh: list[tuple[Stretch, Sums]], when: When) -> _Fits:
        stretches = list(self._stretches)
        fits: _Fits = {}
        for stretch, sums in fresh:
            earlier = stretches[: stretches.index(stretch)]
            others = [counts for key, counts in self._counts.items() if key != set_of(stretch)]
            for mistake, value in mistaken_values(kind, stretch, sums, earlier, others):
                key = mistake, set_of(stretch)
                fits[key] = fits.get(key) or _fit(figure, kind, value, stretch, sums, when)
        return fits

    def _is_honest(self, figure: Figure, claim: Claim, stretch: Stretch, sums: Sums) -> bool:
        assert claim.kind is not None
        factors = {1.0} if claim.kind in _SHARES else {*self._factors, 100.0}
        values = (
            shown_as(claim.kind, value * factor) for value in honest_values(claim, stretch, sums) for factor in factors
        )
        return any(_unit_that_fits(figure, claim.kind, value) for value in values)

    def _misnamed(
        self, figure: Figure, claim: Claim, honest: list[Stretch], fresh: list[tuple[Stretch, Sums]], when: When
    ) -> _Fits:
        """Return whether a figure with an evaluation's name is that of another pass, while one goes unreported."""
        kind = claim.kind
        assert kind is not None
        evaluated = [(stretch, sums) for stretch, sums in fresh if not stretch.is_trained]
        unreported = [pair for pair in evaluated if pair[0] not in honest and not self._is_reported(pair[0], kind)]
        trained_sets = {set_of(stretch) for stretch in self._stretches if stretch.is_trained}
        fits: _Fits = {}
        for stretch, sums in fresh:
            key = _OF_TRAINING if stretch.is_trained else _OF_ANOTHER, set_of(stretch)
            twin = self._explained.get((stretch, kind))
            has_twin = twin is not None and claim_of(twin.name).split not in ("", claim.split)
            # A search for an architecture, or meta-learning, trains on a second set or loss that it calls validation.
            is_the_training = stretch.is_trained and len(trained_sets) == len(sums_for(kind, stretch)) == 1
            fits[key] = None
            if unreported and set(honest) == {stretch} and (has_twin or is_the_training):
                means = (shown_as(kind, mean) for mean in (sums.mean, sums.of_means / sums.batches))
                fits[key] = next(
                    filter(None, (_fit(figure, kind, mean, *unreported[-1], when) for mean in means)), None
                )
        return fits

    def _is_reported(self, evaluation: Stretch, kind: Kind) -> bool:
        figure = self._explained.get((evaluation, kind))
        return figure is not None and claim_of(figure.name).split != "training"

    def findings(self) -> Iterator[Finding]:
        has_wrong_total = any(True for _ in self._by_source.findings())
        told = set()
        for record in list(self._records.values()):
            finding = None if record.is_running else self._finding_in(record, has_wrong_total=has_wrong_total)
            if finding is not None and (record.claim.kind, record.claim.split) not in told:
                told.add((record.claim.kind, record.claim.split))
                yield finding
        yield from (finding for subject, finding in list(self._suspicions.items()) if subject not in told)

    def _finding_in(self, record: _Record, *, has_wrong_total: bool) -> Finding | None:
        candidates = []
        for key, fits in list(record.fits.items()):
            mistake = key[0]
            is_extra = mistake.may_be_extra and any((fit.stretch, record.claim.kind) in self._explained for fit in fits)
            if key not in record.ruled_out and not is_extra:
                odds = prod({fit.reported: fit.odds for fit in fits}.values())
                candidates.append((odds, mistake, fits))
        odds, mistake, fits = min(candidates, key=lambda each: each[0], default=(1.0, _OF_TRAINING, []))
        if odds > _SUSPECT:
            return None if has_wrong_total else _unmoved(record)
        if mistake.is_of_totals and has_wrong_total:
            return None
        first = fits[0]
        seen = f"`{record.name}` was reported as {first.reported:g}, which {mistake.seen}"
        seen += f". The watcher measured {first.right:.4g}"
        # A further word may make it right, as "robust accuracy" is the hits among some samples, over all of them.
        is_proven = mistake.is_proof and record.claim.is_plain and odds < _PROVEN and len(fits) > 1
        return Finding(seen, first.when, not is_proven, mistake.fix)


def _unit_that_fits(figure: Figure, kind: Kind, value: float) -> int:
    """Return 1 or 100 if a figure is this value in that unit, and otherwise 0."""
    units: tuple[int, ...] = (1,)
    if kind in _SHARES:
        units = (100,) if figure.is_percent else (100, 1)
    return next((unit for unit in units if abs(figure.value - value * unit) <= _tolerance(figure)), 0)


def _tolerance(figure: Figure) -> float:
    return figure.error + _NOISE * abs(figure.value)


def _fit(figure: Figure, kind: Kind, value: float, stretch: Stretch, sums: Sums, when: When) -> _Fit | None:
    """Return the odds that a figure is this value by chance, if it is."""
    unit = _unit_that_fits(figure, kind, value)
    if not unit:
        return None
    right = unit * shown_as(kind, sums.mean)
    width = 2 * _tolerance(figure)
    if kind in _SHARES:  # It moves in steps of one sample.
        width = max(width, abs(figure.value) / sums.terms)
    # A figure that is worked out in an unknown but sound way lies near the right one.
    room = min(abs(figure.value), 2 * abs(figure.value - right))
    return _Fit(figure.value, right, min(1.0, width / room) if room > 0 else 1.0, stretch, when)


def _unmoved(record: _Record) -> Finding | None:
    measured = record.measured
    if len(record.values) != 1 or len(set(measured)) < _FEWEST_ALIKE or not record.claim.is_plain:
        return None
    gain = measured[-1] - measured[0] if record.claim.kind in _SHARES else measured[0] - measured[-1]
    if gain < 0.05 * abs(measured[0]):
        return None
    seen = f"`{record.name}` was reported as {next(iter(record.values)):g} every time"
    seen += f", while the watcher measured it going from {measured[0]:.4g} to {measured[-1]:.4g}"
    return Finding(seen, record.when, True, "Report the latest evaluation's own value.")

from collections.abc import Iterator
from math import log
from statistics import fmean

from conformance.watching.check import Check, Finding, on
from conformance.watching.checks._collapse import Collapse
from conformance.watching.checks._course import Course
from conformance.watching.checks._graph import classes_of, whole_loss
from conformance.watching.events import PassEnd
from conformance.watching.measures.course import Pulse
from conformance.watching.measures.graph import LossGraph, Operation
from conformance.watching.measures.layers import Varieties
from conformance.watching.measures.numbers import LossNotFinite
from conformance.watching.measures.state import FirstStep
from conformance.watching.words import counted

_FEWEST_STEPS = 8
_LATE = 0.8
_STRETCHES = 8
_RELAPSE = 5
_DIVERGED = 1e6
_SUSPICIOUS = 100
_LONG_ENOUGH = 100
"""Steps after which a classifier should be better than chance."""
_AT_CHANCE = 0.98


class LossFalls(Check):
    id = "outcome/loss_falls"
    holds = "Training does not make the loss worse."
    needs = "a few steps of one optimizer"
    fails_when = "The loss grows a millionfold, and stays there"
    sound = (
        "Adversarial and reinforcement losses. A lesser rise is a note, as are gradients that die, a classifier "
        "that stays at chance, and a model or an activation that gives one result for all samples"
    )
    harm = "The model has learned nothing, or has lost what it had."
    fix = "Lower the rate, clip the gradients, or scale the data."

    def set_up(self) -> None:
        self._course = Course()
        self._optimizers = 0
        self._classes: set[int | None] = set()
        """For each graph that was read: the number of classes, if the loss is nothing but a mean cross-entropy."""
        self._factor = 1.0
        self._is_finite = True
        self._sources: set[int | None] = set()
        """Of the passes that have trained. `None` stands for a stream."""
        self._has_had_gradients = False
        self._zero_since: Pulse | None = None
        self._collapse = Collapse()

    @on(Varieties)
    def _varieties(self, event: Varieties) -> None:
        self._collapse.note_look(event)

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        if event.is_trained and len(self._sources) < 2:
            self._sources.add(None if event.loader.is_stream else event.loader.source)

    @on(FirstStep)
    def _first_step(self, event: FirstStep) -> None:
        self._optimizers += 1

    @on(LossGraph)
    def _graph(self, event: LossGraph) -> None:
        loss, factor = whole_loss(event)
        is_plain = loss.is_mean and factor is not None and factor > 0
        self._factor = factor or 1.0
        if len(self._classes) < 2:
            self._classes.add(_choices_of(loss) if is_plain else None)

    @on(LossNotFinite)
    def _bad_loss(self, event: LossNotFinite) -> None:
        self._is_finite = False  # That is for `outcome/finite` to explain.

    @on(Pulse)
    def _pulse(self, event: Pulse) -> None:
        if event.gradient_norm:
            self._has_had_gradients = True
            self._zero_since = None
        elif event.gradient_norm == 0:
            self._zero_since = self._zero_since or event
        if event.loss is not None:
            self._course.add(event.steps, event.loss, event.when)
            self.observed = self._course.steps >= _FEWEST_STEPS and self._optimizers <= 1

    def findings(self) -> Iterator[Finding]:
        if self.observed and self._is_finite and self._optimizers <= 1:
            found = self._rise() or self._standstill() or self._relapse() or self._chance()
            yield from filter(None, [found])
        if self._is_finite:
            yield from filter(None, [self._collapse.finding()])

    def _rise(self) -> Finding | None:
        points = list(self._course.points)
        start = max(1.0, abs(points[0].value))  # A policy's loss starts near 0, and may grow many times over.
        lowest = min(point.value for point in self._course.between(_LATE, 1.0))
        if lowest <= _SUSPICIOUS * start:
            return None
        when = next(point.when for point in points if point.value > _SUSPICIOUS * start)
        seen = f"the loss rose from {points[0].value:.3g} to {points[-1].value:.3g}"
        return Finding(seen, when, is_note=lowest < _DIVERGED * start)

    def _standstill(self) -> Finding | None:
        since = self._zero_since
        steps = self._course.points[-1].step
        if since is None or not self._has_had_gradients or steps - since.steps < max(_LONG_ENOUGH / 2, steps / 3):
            return None
        seen = "all gradients have been zero from here on, so nothing more was learned"
        return Finding(seen, since.when, is_note=True, fix="Look for a ReLU or a clamp that has shut for all samples.")

    def _relapse(self) -> Finding | None:
        """Judge only a run on one fixed dataset. With other tasks or fresh rollouts, the loss may well rise."""
        levels = self._course.levels(_STRETCHES, fmean)  # Later points are means too, so a median would be biased.
        if not levels or self._course.steps < _LONG_ENOUGH or len(self._sources) != 1:
            return None
        best = min(levels)
        if None in self._sources or best <= 0 or min(levels[-2:]) < max(_RELAPSE * best, levels[0]):
            return None
        when = self._course.between(levels.index(best) / _STRETCHES, 1.0)[0].when
        return Finding(f"the loss had fallen to {best:.3g} here, and has risen to {levels[-1]:.3g}", when, True)

    def _chance(self) -> Finding | None:
        classes = next(iter(self._classes)) if len(self._classes) == 1 else None
        late = self._course.between(_LATE, 1.0)
        end = sum(point.value for point in late) / len(late) / self._factor
        if classes is None or classes < 2 or self._course.steps < _LONG_ENOUGH or end < _AT_CHANCE * log(classes):
            return None
        seen = f"after {counted(late[-1].step, 'step')} the loss is {end:.3g}, no better than the {log(classes):.3g}"
        fix = "See that each label belongs to its sample, that the head is trained, and that the rate suits the model."
        return Finding(f"{seen} of guessing among {classes:,} classes", late[-1].when, is_note=True, fix=fix)


def _choices_of(loss: Operation) -> int | None:
    """Return how many classes a cross-entropy chooses among. With soft targets, even the best model has a loss."""
    if loss.kind.startswith("NllLoss"):
        return classes_of(loss)
    targets = loss.constant
    is_binary = loss.kind.startswith("BinaryCrossEntropy") and not loss.is_weighted
    return 2 if is_binary and targets is not None and {targets.lowest, targets.highest} <= {0, 1} else None

"""The rates tell of any schedule, also one that is set by hand. A scheduler's settings tell what it was sized for."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.checks._course import Course, Point
from conformance.watching.checks._curves import (
    early_end_of_decay,
    end_of_cosine,
    is_warm_up,
    last_stretch,
    late_jump,
    late_start,
    second_warm_up,
)
from conformance.watching.events import PassEnd, RunEnd, SchedulerMade, SchedulerStep, Update, Updater
from conformance.watching.measures.course import Pulse
from conformance.watching.measures.parameters import Rate
from conformance.watching.measures.state import FirstStep
from conformance.watching.words import counted

_FEWEST_UPDATES = 16
_LONG_ENOUGH = 50
_REMADE = 3
_COLLAPSED = 1e-3
"""Of the highest rate."""
_SMALL = 0.01
"""A schedule that gives the whole rate, as Noam's does, starts from one near 1."""
_NEAR = 1.25
"""Two counts within this factor are taken for the same quantity."""


class _Counts(NamedTuple):
    epochs: int = 0
    backward_passes: int = 0


@dataclass
class _Optimizer:
    updater: Updater
    rates: Course = field(default_factory=Course)
    updates: int = 0


@dataclass
class _Schedule:
    made: SchedulerMade
    at_start: _Counts
    at_latest_step: _Counts
    first_position: int | None = None
    position: int = 0
    steps: int = 0
    fractions: int = 0
    """How many of those found it at a position that is no whole number."""


class ScheduleFits(Check):
    id = "outcome/schedule_fits"
    holds = "The schedule is as long as the run."
    needs = "a learning rate over a few updates"
    fails_when = (
        "The rate falls to 0 for most of the run, or below 0; a schedule that is sized in epochs steps at each batch, "
        "or the other way round"
    )
    sound = (
        "Cyclic schedules, an early stop. A rate that fades early or leaves 0 late is a note, as are a cosine that "
        "climbs again, a warm-up that never ends or comes again in each epoch, a scheduler that is made anew for each "
        "step, a rate that is taken for a factor, and a loss that is taken for the epoch"
    )
    harm = "The run trains at other rates than were meant, or not at all for much of its time."
    fix = "Size the schedule in the unit in which it steps: epochs, or updates after accumulation and across ranks."

    def set_up(self) -> None:
        self._optimizers: dict[int, _Optimizer] = {}
        self._schedules: dict[int, _Schedule] = {}
        self._given_rates: dict[int, float] = {}
        """By the number of an optimizer that starts afresh: its rate before any schedule."""
        self._counts = _Counts()
        self._ranks = 1
        self._has_succeeded = False

    @on(Rate)
    def _rate(self, event: Rate) -> None:
        optimizer = self._optimizers.setdefault(event.updater.number, _Optimizer(event.updater))
        optimizer.rates.add(event.updates, event.rate, event.when)
        forget_oldest(self._optimizers, 16)
        self.observed |= event.updates >= _FEWEST_UPDATES

    @on(FirstStep)
    def _first_step(self, event: FirstStep) -> None:
        if event.settings.first_rate and not event.settings.has_state:
            self._given_rates[event.updater.number] = event.settings.first_rate
            forget_oldest(self._given_rates, 16)

    @on(Update)
    def _update(self, event: Update) -> None:
        if optimizer := self._optimizers.get(event.updater.number):
            optimizer.updates += event.times

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        self._ranks = max(self._ranks, event.loader.shared_by)
        if event.is_trained and event.is_complete:
            self._counts = self._counts._replace(epochs=self._counts.epochs + 1)

    @on(Pulse)
    def _pulse(self, event: Pulse) -> None:
        self._counts = self._counts._replace(backward_passes=event.backward_passes)

    @on(SchedulerMade)
    def _made(self, event: SchedulerMade) -> None:
        self._schedules[event.number] = _Schedule(event, self._counts, self._counts)
        forget_oldest(self._schedules)

    @on(SchedulerStep)
    def _stepped(self, event: SchedulerStep) -> None:
        schedule = self._schedules.get(event.number)
        if schedule is not None and event.position is not None:
            if schedule.first_position is None:
                schedule.first_position = event.position
            schedule.position = event.position + 1
            schedule.at_latest_step = self._counts
            schedule.steps += 1
            schedule.fractions += event.position % 1 != 0

    @on(RunEnd)
    def _end_run(self, event: RunEnd) -> None:
        self._has_succeeded = event.succeeded

    def findings(self) -> Iterator[Finding]:
        for number, optimizer in list(self._optimizers.items()):
            schedules = [schedule for schedule in list(self._schedules.values()) if schedule.made.optimizer == number]
            points = list(optimizer.rates.points)
            if points[-1].step < _FEWEST_UPDATES:
                continue
            place = schedules[-1].made.when.place if schedules else optimizer.updater.made_at
            turn = end_of_cosine(points)
            found: list[Finding] = []
            for schedule in schedules:
                found += self._judge_length(schedule, optimizer.updates, has_turned=turn is not None)
                found += self._judge_factor(schedule, points)
            if turn is not None:
                seen = f"the rate of {optimizer.updater.name} had done its cosine's fall by this update, and rose again"
                found.append(Finding(seen, turn.when.at(place), is_note=True))
            found += self._judge_remade(schedules, points)
            if not schedules:
                found += self._judge_standstill(optimizer.updater, points)
            found += self._judge_rates(optimizer.updater.name, points, place)
            yield from sorted(found, key=lambda finding: finding.is_note)[:1]

    def _judge_remade(self, schedules: list[_Schedule], points: list[Point]) -> Iterator[Finding]:
        """Find a scheduler that is replaced after each step, so that it never gets far enough to act."""
        are_alike = len({schedule.made.when.place for schedule in schedules}) == 1
        are_short = all(schedule.steps == 1 for schedule in schedules[:-1])
        has_one_rate = len({point.value for point in points}) == 1
        if len(schedules) >= _REMADE and are_alike and are_short and has_one_rate:
            made = schedules[0].made
            seen = f"{made.name} was made anew for each of its {len(schedules):,} steps, and the rate never changed"
            yield Finding(seen, made.when, is_note=True, fix="Make it once, before the loop over the epochs.")

    def _judge_standstill(self, updater: Updater, points: list[Point]) -> Iterator[Finding]:
        """Find a scheduler that is not torch's, has set the first rate of its warm-up, and never steps."""
        given = self._given_rates.get(updater.number, 0.0)
        rate = points[0].value
        has_had_time = points[-1].when.epoch > points[0].when.epoch
        if has_had_time and 0 < rate < _SMALL * given and all(point.value == rate for point in points):
            seen = f"the rate of {updater.name} stayed at {rate:.3g}, far below the {given:.3g} that it was given"
            yield Finding(seen, points[0].when.at(updater.made_at), is_note=True, fix="Step the scheduler.")

    def _judge_factor(self, schedule: _Schedule, points: list[Point]) -> Iterator[Finding]:
        """Find a function that returns the rate, where a factor for it is wanted."""
        given = self._given_rates.get(schedule.made.optimizer, 1.0)
        highest = max(point.value for point in points)
        is_squared = given <= _SMALL and highest <= _NEAR * given**2 <= highest * _NEAR**2
        is_rising = len(points) < 2 or points[-2].value < points[-1].value == highest
        if schedule.made.name == "LambdaLR" and schedule.first_position == 0 and is_squared and not is_rising:
            seen = f"the rate was at most {highest:.3g}, the square of the {given:.3g} that the optimizer was given"
            fix = "Have the function of `LambdaLR` return a factor, and not the rate."
            yield Finding(seen, schedule.made.when, is_note=True, fix=fix)

    def _judge_length(self, schedule: _Schedule, updates: int, *, has_turned: bool) -> Iterator[Finding]:
        made = schedule.made
        length = made.length
        # One that is told a fraction of the epoch steps with each batch.
        if schedule.fractions > 1 and schedule.steps <= self._counts.epochs - schedule.at_start.epochs:
            seen = f"{made.name} was given a figure such as {schedule.position - 1:.3g}, and takes that for the epoch"
            yield Finding(seen, made.when, is_note=True, fix="Call its `step()` without an argument.")
            return
        if length is None or schedule.first_position is None:
            return
        steps = schedule.position - schedule.first_position
        epochs = min(self._counts.epochs, schedule.at_latest_step.epochs + 1) - schedule.at_start.epochs
        passes = schedule.at_latest_step.backward_passes - schedule.at_start.backward_passes
        seen = f"{made.name} is sized for {counted(length, 'step')}, and made {schedule.position:,}"
        if made.repeats:
            # Short cycles may be meant, and those of whole epochs are.
            is_in_whole_epochs = epochs > 0 and steps > 0 and length * epochs % steps == 0
            if length == epochs and steps >= 3 * epochs and not is_in_whole_epochs and self._has_succeeded:
                yield Finding(f"{seen}: one for each batch, in {counted(epochs, 'epoch')}", made.when, is_note=True)
        elif (made.turns_back or has_turned) and schedule.position >= 1.5 * length + 1:
            if abs(length - epochs) <= 1 < epochs and steps >= 3 * epochs and self._has_succeeded:
                yield Finding(f"{seen}: one for each batch, in {counted(epochs, 'epoch')}", made.when)
            else:
                yield Finding(f"{seen}, so the rate has risen again", made.when, is_note=True)
        if not self._has_succeeded or schedule.first_position or schedule.position > 0.6 * length:
            return
        is_by_epoch = steps <= updates / 3 and abs(steps - epochs) <= 1
        if is_by_epoch and (_is_near(length, updates) or _is_near(length, passes)):
            # An early stop may come after about as many updates as a schedule has epochs.
            is_exact = abs(length - updates) <= 1 or (length % steps == 0 and abs(length - updates) <= steps)
            yield Finding(f"{seen}: one for each epoch, in {counted(updates, 'update')}", made.when, not is_exact)
        elif _is_near(length, passes) and passes >= 1.5 * updates:
            yield Finding(f"{seen}: its size counts batches, and several make an update", made.when, is_note=True)
        elif self._ranks > 1 and not is_by_epoch and _is_near(length, self._ranks * steps):
            yield Finding(f"{seen}: its size counts the batches of all {self._ranks} ranks", made.when, is_note=True)
        elif schedule.position <= length / 10 and updates >= _LONG_ENOUGH:
            yield Finding(f"{seen} in {counted(updates, 'update')}", made.when, is_note=True)

    def _judge_rates(self, name: str, points: list[Point], place: str) -> Iterator[Finding]:
        updates = points[-1].step
        highest = max(point.value for point in points)
        if negative := next((point for point in points if point.value < -1e-3 * highest), None):
            seen = f"the rate of {name} went below 0, to {negative.value:.3g}"
            is_ascent = highest < 0 and len(self._optimizers) > 1  # As for a multiplier, beside a model that descends.
            yield Finding(seen, negative.when.at(place), is_note=is_ascent)
        if highest <= 0:
            return  # That is for `outcome/parameters_learn`.
        if (start := last_stretch(points, 0.0)) and (share := 1 - start.step / updates) >= 0.25:
            seen = f"the rate of {name} was 0 from this update on, for {share:.0%} of {updates:,}"
            others_go_on = any(other.rates.points[-1].value for other in list(self._optimizers.values()))
            is_proven = share > 0.5 and updates - start.step >= _FEWEST_UPDATES and not others_go_on
            yield Finding(seen, start.when.at(place), is_note=not is_proven)
        elif (start := last_stretch(points, _COLLAPSED * highest)) and (share := 1 - start.step / updates) >= 0.5:
            seen = f"the rate of {name} was under a thousandth of its {highest:.3g} from this update on"
            yield Finding(f"{seen}, for {share:.0%} of {updates:,}", start.when.at(place), is_note=True)
        elif len(self._optimizers) == 1 and (start := late_start(points)):
            seen = f"the rate of {name} was 0 until this update, for {start.step / updates:.0%} of {updates:,}"
            yield Finding(seen, start.when.at(place), is_note=True)
        elif start := early_end_of_decay(points, highest):
            seen = f"the rate of {name} had done all its decay by this update, from {highest:.3g} to {start.value:.3g}"
            yield Finding(seen, start.when.at(place), is_note=True)
        elif drop := second_warm_up(points):
            seen = f"the rate of {name} drops back at each epoch, and warms up again"
            fix = "Give the schedule the step of the whole run, and not the batch's number in its epoch."
            yield Finding(seen, drop.when.at(place), is_note=True, fix=fix)
        elif jump := late_jump(points):
            seen = f"the rate of {name} has only ever jumped up, from {points[0].value:.3g} to {highest:.3g}"
            yield Finding(seen, jump.when.at(place), is_note=True)
        elif self._has_succeeded and updates >= _LONG_ENOUGH and is_warm_up(points):
            seen = f"the rate of {name} was still rising after all {updates:,} updates, at {highest:.3g}"
            yield Finding(seen, points[-1].when.at(place), is_note=True)


def _is_near(first: int, second: int) -> bool:
    return second / _NEAR <= first <= second * _NEAR

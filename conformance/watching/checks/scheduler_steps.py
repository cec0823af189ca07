from dataclasses import dataclass

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, on
from conformance.watching.events import (
    Backward,
    Pass,
    PassEnd,
    RunEnd,
    SchedulerHandover,
    SchedulerMade,
    SchedulerStep,
    SchedulerWaits,
    Update,
)

_LONG_ENOUGH = 10
"""Updates after which a run without a loader should have stepped its scheduler."""


@dataclass
class _Schedule:
    made: SchedulerMade
    latest_step: SchedulerStep | None = None
    updates: int = 0
    """Of its optimizer, until it stepped. The fields below count for as long."""
    epochs: int = 0
    loader: Pass | None = None
    has_whole_epoch: bool = False
    has_condition: bool = False


class SchedulerSteps(Check):
    id = "effects/scheduler_steps"
    holds = "A scheduler steps, for the optimizer that is in use."
    needs = "a learning rate scheduler that comes due"
    fails_when = (
        "A scheduler of torch's or Ignite's has not stepped after a whole epoch, or steps for an optimizer that was "
        "replaced"
    )
    sound = (
        "One that waits for its turn, or is only plotted. A `step()` under an `if` that never holds is a note, as are "
        "an event that never comes, and a second phase under another class of optimizer"
    )
    harm = "The learning rate stays at its first value."
    fix = "Call its `step()`, or hand it to the trainer. Under manual optimization, the call is yours to make."

    def set_up(self) -> None:
        self._schedules: dict[int, _Schedule] = {}
        self._waiting: dict[int, _Schedule] = {}
        self._has_trained = False

    @on(SchedulerMade)
    def _made(self, event: SchedulerMade) -> None:
        self._schedules[event.number] = self._waiting[event.number] = _Schedule(event)
        forget_oldest(self._schedules)
        forget_oldest(self._waiting)

    @on(SchedulerHandover)
    def _handed_over(self, event: SchedulerHandover) -> None:
        self._waiting.pop(event.number, None)

    @on(SchedulerWaits)
    def _waits(self, event: SchedulerWaits) -> None:
        if schedule := self._waiting.get(event.number):
            schedule.has_condition = True

    @on(SchedulerStep)
    def _stepped(self, event: SchedulerStep) -> None:
        self._waiting.pop(event.number, None)
        if schedule := self._schedules.get(event.number):
            self.observed = True
            schedule.latest_step = event

    @on(Backward)
    def _backward(self, event: Backward) -> None:
        self._has_trained = True

    @on(Update)
    def _update(self, event: Update) -> None:
        self._has_trained |= bool(event.parameters)
        if not self._has_trained:  # A plot of the schedule steps an optimizer without gradients.
            return
        for schedule in self._waiting.values():
            if schedule.made.optimizer == event.updater.number:
                schedule.updates += event.times
                schedule.epochs += event.loader is not schedule.loader
                schedule.loader = event.loader

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        for schedule in self._waiting.values():
            schedule.has_whole_epoch |= event.is_complete and schedule.loader is event.loader

    @on(RunEnd)
    def _end_run(self, event: RunEnd) -> None:
        for schedule in self._waiting.values():
            if _was_due(schedule, succeeded=event.succeeded):
                self._report_idle(schedule)
        scheduled = {schedule.made.optimizer for schedule in self._schedules.values()}
        for schedule in self._schedules.values():
            step = schedule.latest_step
            if step is not None and step.successor is not None and step.successor not in scheduled:
                seen = f"{schedule.made.name} steps for an optimizer that another one has replaced"
                self.report(seen, schedule.made.when, is_note=step.is_second_phase)

    def _report_idle(self, idle: _Schedule) -> None:
        self.observed = True
        # A run may end in its warm-up, before a second scheduler takes over. But a trainer that is not given the
        # user's scheduler makes one of its own, and that is no excuse.
        has_other = any(
            other.latest_step
            and other.made.optimizer == idle.made.optimizer
            and (idle.made.is_in_a_call or not other.made.is_trainers_own)
            for other in self._schedules.values()
        )
        seen = f"{idle.made.name} never stepped in {idle.updates} updates of its optimizer"
        self.report(seen, idle.made.when, is_note=has_other or idle.has_condition)


def _was_due(schedule: _Schedule, *, succeeded: bool) -> bool:
    if schedule.epochs > 1 or (schedule.made.is_for_steps and schedule.updates > 1):
        return True
    is_long = schedule.loader is None and schedule.updates >= _LONG_ENOUGH
    return succeeded and (schedule.has_whole_epoch or is_long)

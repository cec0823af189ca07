from dataclasses import dataclass

from conformance.rules.lifecycle import LifecycleOrder
from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, on
from conformance.watching.events import CallEnd, CutShort, HookCall, HooksFound


@dataclass
class _Course:
    """How far one object's hooks have come in the lifecycle."""

    order: LifecycleOrder
    latest: str = ""


class Lifecycle(Check):
    id = "order/lifecycle"
    holds = "Start hooks, steps and end hooks run in their order."
    needs = "a trainer's start and end hooks"
    fails_when = "Start hooks, steps and end hooks leave [their order](reference/lifecycle.md)"
    sound = "One hook borrowing another's code"
    harm = "Hooks that keep state see an end without its start, or the same event twice."
    fix = "Leave calls of hooks and events to the trainer, and move shared work into a plain method."

    def set_up(self) -> None:
        self._calls: dict[int, dict[int, _Course]] = {}
        """By the trainer's call, and then by the hooks' host."""
        self._repeating: HookCall | None = None
        """The latest event, if another like it would change nothing. Often the step is a run's only hook."""

    @on(HooksFound)
    def _begin(self, event: HooksFound) -> None:
        sites = frozenset(hook.site for hook in event.hooks)
        order = LifecycleOrder(
            event.entry_point, {}, defined=lambda site: str(site) in sites, judged=sites, nested=False
        )
        first = event.hooks[0]
        self._calls.setdefault(first.call, {})[first.host] = _Course(order)
        forget_oldest(self._calls)

    @on(HookCall)
    def _take_turn(self, event: HookCall) -> None:
        if event is self._repeating:
            return
        self._repeating = None
        hook = event.hook
        courses = self._calls.get(hook.call)
        if not courses or hook.host not in courses:
            return
        course = courses[hook.host]
        self.observed = True
        # The lifecycle puts none of these hooks inside another.
        if event.caller is None and course.order.take(hook.site):
            if course.latest == hook.title and course.order.may_repeat(hook.site):
                self._repeating = event
            course.latest = hook.title
            return
        where = f"inside {event.caller.title}" if event.caller else f"after {course.latest or 'no other hook'}"
        self.report(f"{hook.title} ran out of turn, {where}", self.now(), times=0)
        del courses[hook.host]  # All that follows would be out of turn too.

    @on(CutShort)
    def _give_up(self, event: CutShort) -> None:
        self._calls.pop(event.call, None)  # Such a run rightly leaves starts without ends.

    @on(CallEnd)
    def _end(self, event: CallEnd) -> None:
        for course in self._calls.pop(event.call, {}).values():
            if event.succeeded and course.latest:
                for violation in course.order.violations():
                    self.report(f"the call ended without {violation.expected}", event.when, times=0)

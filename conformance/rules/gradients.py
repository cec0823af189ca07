"""Gradients reach an optimizer, which applies each of them once, on a schedule that moves.

`BACKWARD`, `CLEAR` and `UPDATE` name the `parameters` that they touch, as numbers. Those stand for all: a few of each
optimizer's are followed. An event may stand for several `times`, of which only the last was examined.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.rules import KEPT, CountingRule, Violation, bounded
from conformance.trace import Event, Kind, When

_LONG_ENOUGH = 20
"""Steps that show a habit in a run that has no epochs to go by."""


@dataclass(eq=False)
class _Backward:
    when: When
    holders: int
    loader: object
    batch: int
    nth: int = 0
    is_applied: bool = False


@dataclass
class _Line:
    """The backward passes that one line of the user's starts."""

    passes: int = 0
    applied: int = 0
    lost: Counter[str] = field(default_factory=Counter)
    """By what came next."""
    first: dict[str, tuple[When, str, int]] = field(default_factory=dict)
    """The first loss, the line that cleared it, and how many passes had come before."""
    feeds_inputs: bool = False

    def lose(self, backward: _Backward, sequel: str, cleared_at: str) -> None:
        self.lost[sequel] += 1
        self.first.setdefault(sequel, (backward.when, cleared_at, backward.nth))


class GradientsApplied(CountingRule):
    """Some update uses each backward pass. A GAN discards a part of one, and an attack wants its input's gradient."""

    kinds = (Kind.BACKWARD, Kind.CLEAR, Kind.UPDATE, Kind.PASS_END, Kind.END)

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[int, list[_Backward]] = {}
        self._lines: dict[str, _Line] = {}
        self._lost: list[tuple[_Backward, str]] = []
        self._idle: dict[tuple[int, str], tuple[When, int, bool] | None] = {}
        """Each optimizer that has had gradients and no update: since when, how often, and whether for an epoch."""

    def see(self, event: Event) -> None:
        kind, data = event.kind, event.data
        if kind is Kind.BACKWARD and data["parameters"]:
            self._backward(event)
        elif kind is Kind.CLEAR:
            for key in data["parameters"]:
                for backward in self._held.pop(key, ()):
                    backward.holders -= 1
                    if not (backward.holders or backward.is_applied or data["in_update"]) and len(self._lost) < KEPT:
                        self._lost.append((backward, data["when"].place))
                        self.breaches += 1
        elif kind is Kind.UPDATE:
            self._update(event)
        elif kind is Kind.PASS_END and data["loader"].is_trained and data["loader"].is_complete:
            self._idle = {name: idle and (*idle[:2], True) for name, idle in self._idle.items()}
        elif kind is Kind.END and data["finished"]:
            for backward, cleared_at in self._lost:  # A line that is never followed by an update measures gradients.
                if (line := self._lines.get(backward.when.place)) and line.applied:
                    line.lose(backward, "the end", cleared_at)
            for (_, name), idle in self._idle.items():
                if idle and idle[1] > 1:
                    seen = f"{name} had gradients from {idle[1]} backward passes, and never stepped"
                    self.report(seen, idle[0], is_note=not idle[2] and idle[1] < _LONG_ENOUGH and not self._lost)

    def _backward(self, event: Event) -> None:
        data = event.data
        self.observed = True
        backward = _Backward(data["when"], len(data["parameters"]), data["loader"], data["batch"])
        for key in data["parameters"]:
            if len(held := self._held.setdefault(key, [])) < KEPT:
                held.append(backward)
        if (line := self._lines.get(backward.when.place)) is None:
            line = self._lines[backward.when.place] = _Line()
            bounded(self._lines)
            bounded(self._held, KEPT)
        line.passes += data["times"]
        backward.nth = line.passes
        line.feeds_inputs |= data["feeds_inputs"]
        for name in data["optimizers"]:
            if idle := self._idle.get(name, (backward.when, 0, False)):
                self._idle[name] = (idle[0], idle[1] + 1, idle[2])
        bounded(self._idle)

    def _update(self, event: Event) -> None:
        data, fresh, loaders = event.data, 0, {event["loader"]}
        for name in data["optimizers"]:
            self._idle[name] = None
        for key in data["parameters"]:
            for backward in self._held.pop(key, ()):
                fresh += 1
                loaders.add(backward.loader)
                if not backward.is_applied and (line := self._lines.get(backward.when.place)):
                    backward.is_applied, line.applied = True, line.applied + 1
        for backward, cleared_at in self._lost:
            if (line := self._lines.get(backward.when.place)) and not data["is_by_hand"]:
                if not fresh and not data["parameters"]:
                    sequel = "an update without gradients"
                elif backward.loader not in loaders:
                    sequel = "another pass"
                else:
                    sequel = "the same batch" if data["loader"] and backward.batch == data["batch"] else "a later batch"
                line.lose(backward, sequel, cleared_at)
        self._lost.clear()

    def violations(self) -> Iterator[Violation]:
        yield from super().violations()
        for line in list(self._lines.values()):
            for sequel, lost in list(line.lost.items()):
                when, cleared_at, before = line.first[sequel]
                # Not a habit: a step skipped for its loss. Not in training: gradients that are read and measured.
                is_new_habit = lost >= max(_LONG_ENOUGH, (line.passes - before) / 5)
                is_habit = (is_new_habit or lost >= max(2, line.passes / 5)) and sequel != "another pass"
                is_fault = is_habit and (bool(line.applied) or sequel != "a later batch")
                if sequel == "an update without gradients" or not line.feeds_inputs:
                    seen = f"the gradients of {lost} of {line.passes} backward passes were cleared before any update"
                    seen += f", at {cleared_at}" if cleared_at and cleared_at != when.place else ""
                    yield Violation(
                        "", seen, when=when, is_note=not is_fault and sequel != "an update without gradients"
                    )


class AppliedOnce(CountingRule):
    """No update takes a gradient that an earlier one took. Events list those that are still there as `spent`."""

    kinds = (Kind.BACKWARD, Kind.CLEAR, Kind.UPDATE)

    def __init__(self) -> None:
        super().__init__()
        self._added_to: set[int] = set()

    def see(self, event: Event) -> None:
        data = event.data
        if event.kind is Kind.BACKWARD:
            self._added_to.update(data["spent"])
        elif event.kind is Kind.CLEAR:
            self._added_to.difference_update(data["parameters"])
        elif event.kind is Kind.UPDATE and data["parameters"] and not data["is_by_hand"]:
            self.observed = True
            if data["listed_twice"]:
                seen = f"{event.name} has {data['listed_twice']} parameters twice, and applied their gradients twice"
                self.report(seen, data["when"]._replace(place=data["made_at"] or data["when"].place))
            elif data["spent"]:
                self.report(f"{event.name} applied gradients that an earlier step had applied", data["when"])
            elif not self._added_to.isdisjoint(data["parameters"]):
                seen = f"{event.name} applied gradients that were added to the last step's, as nothing cleared those"
                self.report(seen, data["when"])
            self._added_to.difference_update(data["parameters"])


class Stray(NamedTuple):
    """A parameter that got a gradient and is in no optimizer."""

    name: str
    is_in_eval_mode: bool


class ParametersOptimized(CountingRule):
    """Some backward passes list their `strays`, and those that have since been `adopted` or changed by hand."""

    kinds = (Kind.BACKWARD, Kind.UPDATE)

    def __init__(self) -> None:
        super().__init__()
        self._strays: dict[int, tuple[Stray, When, int]] = {}
        self._confirmed: set[int] = set()
        self._updates, self._optimizer_at = 0, ""

    def see(self, event: Event) -> None:
        data = event.data
        if event.kind is Kind.UPDATE and not data["is_by_hand"]:
            self._updates, self._optimizer_at = self._updates + 1, data["made_at"]
        elif event.kind is Kind.BACKWARD and data["strays"] is not None:
            self.observed |= self._updates > 0
            for key, stray in data["strays"].items():
                if self._strays.setdefault(key, (stray, data["when"], self._updates))[2] < self._updates:
                    self._confirmed.add(key)
            for key in data["adopted"]:
                self._strays.pop(key, None)
            bounded(self._strays, KEPT)
            self._confirmed.intersection_update(self._strays)

    def violations(self) -> Iterator[Violation]:
        strays = [each for key, each in list(self._strays.items()) if key in self._confirmed]
        for is_frozen in (False, True):
            if group := [each for each in strays if each[0].is_in_eval_mode is is_frozen]:
                names = sorted(stray.name for stray, _, _ in group)
                listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
                seen = f"{listed} got gradients{' in eval mode' * is_frozen}, and no optimizer has them"
                when = group[0][1]
                yield Violation("", seen, when=when._replace(place=self._optimizer_at or when.place), is_note=is_frozen)


@dataclass
class _Schedule:
    name: str
    optimizer: int
    when: When
    is_for_steps: bool
    is_in_a_call: bool
    is_trainers_own: bool
    successor: int | None = None
    """At its latest step: the optimizer that had taken the place of its own."""
    updates: int = 0
    epochs: int = 0
    loader: object = None
    has_whole_epoch: bool = False
    has_stepped: bool = False


class SchedulerSteps(CountingRule):
    """A `SCHEDULER` that was `made` for an optimizer that trains has `stepped`, or was `handed` to a trainer."""

    kinds = (Kind.SCHEDULER, Kind.UPDATE, Kind.PASS_END, Kind.END)

    def __init__(self) -> None:
        super().__init__()
        self._schedules: dict[int, _Schedule] = {}
        self._waiting: dict[int, _Schedule] = {}

    def see(self, event: Event) -> None:
        data = event.data
        if event.kind is Kind.UPDATE:
            for each in self._waiting.values():
                if each.optimizer == data["optimizer"]:
                    each.updates += data["times"]
                    each.epochs += data["loader"] is not each.loader
                    each.loader = data["loader"]
        elif event.kind is Kind.SCHEDULER and data["was"] == "made":
            facts = data["is_for_steps"], data["is_in_a_call"], data["is_trainers_own"]
            schedule = _Schedule(event.name, data["optimizer"], data["when"], *facts)
            self._schedules[data["number"]] = self._waiting[data["number"]] = schedule
            bounded(self._schedules)
            bounded(self._waiting)
        elif event.kind is Kind.SCHEDULER and (known := self._schedules.get(data["number"])):
            self._waiting.pop(data["number"], None)
            if data["was"] == "stepped":
                self.observed, known.has_stepped, known.successor = True, True, data["successor"]
        elif event.kind is Kind.PASS_END and data["loader"].is_complete:
            for each in self._waiting.values():
                each.has_whole_epoch |= each.loader is data["loader"]
        elif event.kind is Kind.END:
            for each in self._waiting.values():
                self._judge(each, data["finished"])
            scheduled = {each.optimizer for each in self._schedules.values()}
            for each in self._schedules.values():
                if each.successor is not None and each.successor not in scheduled:
                    self.report(f"{each.name} steps for an optimizer that another one has replaced", each.when)

    def _judge(self, idle: _Schedule, finished: bool) -> None:
        is_long = idle.loader is None and idle.updates >= _LONG_ENOUGH / 2
        if (
            idle.epochs > 1
            or (idle.is_for_steps and idle.updates > 1)
            or (finished and (idle.has_whole_epoch or is_long))
        ):
            self.observed = True
            # A run may end in its warm-up, before a second scheduler takes over.
            others = [
                each for each in self._schedules.values() if each.has_stepped and each.optimizer == idle.optimizer
            ]
            # A trainer makes a scheduler of its own if it is not given the user's.
            has_other = any(idle.is_in_a_call or not each.is_trainers_own for each in others)
            seen = f"{idle.name} never stepped in {idle.updates} updates of its optimizer"
            self.report(seen, idle.when, is_note=has_other)

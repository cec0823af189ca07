from collections.abc import Iterator

from conformance.watching.check import Check, Finding, on
from conformance.watching.events import Aspect, Forward, PassEnd, RunEnd, Update
from conformance.watching.measures.course import Pulse, Tally
from conformance.watching.measures.numbers import ScaleUpdate
from conformance.watching.words import counted

_LONG = 1024
"""So many backward passes without an update are a failure however the run ends."""


class WorkDone(Check):
    id = "outcome/work_done"
    holds = "The run trains or evaluates something."
    needs = "a run that comes to its end"
    fails_when = "No model runs, or an optimizer is made and nothing is ever updated"
    sound = (
        "A run that only evaluates, and makes no optimizer or has an option such as `--evaluate`; a search that "
        "changes the weights without gradients"
    )
    harm = "The run ends as if it had worked, and the model is as it was."
    fix = (
        "See that the loop is entered: that the data is there, and that no limit, filter or checkpoint leaves it empty."
    )
    relies_on = frozenset({Aspect.UPDATES})

    def set_up(self) -> None:
        self._tally = Tally()
        self._scaler_steps = 0
        self._empty: PassEnd | None = None
        self._has_batches = False
        self._overdue: Finding | None = None

    @on(Update)
    def _update(self, event: Update) -> None:
        self.observed = True
        self.precedence = 2  # A launcher may well make an optimizer, and leave the work to its ranks.
        self._overdue = None

    @on(Forward)
    def _forward(self, event: Forward) -> None:
        self.precedence = self.precedence or 1

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        self._has_batches |= event.pulled > 0
        if event.is_exhausted and not event.pulled:
            self._empty = self._empty or event

    @on(Pulse)
    def _pulse(self, event: Pulse) -> None:
        if not self.observed and event.has_optimizer and event.backward_passes >= _LONG and event.when.epoch > 1:
            self._overdue = Finding(f"{counted(event.backward_passes, 'backward pass')} led to no update", event.when)

    @on(ScaleUpdate)
    def _scaler_step(self, event: ScaleUpdate) -> None:
        self._scaler_steps += 1

    @on(Tally)
    def _count(self, event: Tally) -> None:
        self._tally = event

    @on(RunEnd)
    def _end_run(self, event: RunEnd) -> None:
        tally = self._tally
        self._overdue = None
        has_run = tally.forward_passes or tally.backward_passes
        self.precedence = 2 if tally.updates else int(bool(has_run or tally.optimizer))
        has_evaluated_as_told = tally.is_told_to_evaluate and not tally.backward_passes and self._empty is None
        has_trained = tally.updates or (tally.has_searched and not tally.backward_passes)
        self.observed = bool(has_trained or (has_run and (has_evaluated_as_told or not tally.optimizer)))
        if self.observed or self.obstacle or not (event.succeeded or tally.backward_passes >= _LONG):
            return
        when = event.when
        if tally.optimizer is not None:
            seen = f"{tally.optimizer.name} was made, and no update ever came"
            when = when.at(tally.optimizer.made_at)
        elif tally.has_compiled and (self._has_batches or self._empty is None):
            return  # A compiled model may have run unseen, unless the loaders gave it nothing.
        else:
            seen = "nothing was trained or evaluated"
        if self._empty is not None:
            seen += f"; {self._empty.loader.name} gave no batch"
            when = self._empty.began
        elif self._scaler_steps:
            seen += f"; the scaler skipped its {counted(self._scaler_steps, 'step')}"
        self.report(seen, when)

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        if self._overdue is not None and not self.obstacle:
            yield self._overdue

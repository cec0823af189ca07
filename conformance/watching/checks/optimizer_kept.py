from collections.abc import Iterator
from dataclasses import dataclass

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.events import PassEnd, Updater, When
from conformance.watching.measures.parameters import Census
from conformance.watching.measures.state import FirstStep, WeightsLoad

_FEWEST_EPOCHS = 3
_FEWEST_STEPS = 16


@dataclass
class _Succession:
    """Optimizers that one line has made for the same parameters, each taking over from the last."""

    latest: Census
    when: When
    count: int = 1
    single_steps: int = 1
    """How many in a row have gone on from just the weights that one step of the one before had left."""
    epochs: int = 0
    """Since the first."""


class OptimizerKept(Check):
    id = "state/optimizer_kept"
    holds = "An optimizer that gathers momentum lasts as long as its training."
    needs = "an update by an optimizer that keeps a state"
    fails_when = "An optimizer that gathers momentum is made anew for each step"
    sound = (
        "A new model, or weights that are loaded or averaged, for each optimizer; stages of several epochs. A new one "
        "each epoch is a note"
    )
    harm = "Momentum and Adam's scales start from nothing each time, so the updates are not those of that optimizer."
    fix = "Make it once, before the loop. To change its rate, set that in `param_groups`."

    def set_up(self) -> None:
        self._empty: dict[Updater, None] = {}
        """The latest optimizers that have begun without the state that they keep."""
        self._before_first_step: Census | None = None
        self._successions: dict[str, _Succession] = {}
        """By the line."""
        self._source: int | None = None
        self._has_tasks = False
        """Whether there were several datasets, or folds of one. Each may have an optimizer of its own."""

    @on(FirstStep)
    def _first_step(self, event: FirstStep) -> None:
        self.observed |= event.keeps_state
        if event.keeps_state and not event.settings.has_state:
            self._empty[event.updater] = None
            forget_oldest(self._empty)

    @on(WeightsLoad)
    def _loaded(self, event: WeightsLoad) -> None:
        for succession in self._successions.values():
            succession.count = 0

    @on(Census)
    def _census(self, event: Census) -> None:
        line = event.updater.made_at
        succession = self._successions.get(line)
        if not event.updates:
            self._before_first_step = event
        elif succession is not None and succession.latest.updater == event.updater:
            succession.latest = event
        elif event.updates > 1 or event.updater not in self._empty or not line:
            return
        elif succession is not None and succession.latest.accounts == event.accounts:
            self._take_over(succession, event)
        else:
            self._successions[line] = _Succession(event, event.when.at(line))
            forget_oldest(self._successions)

    def _take_over(self, succession: _Succession, event: Census) -> None:
        """Count a new optimizer for the same weights.

        Meta-learning and adaptation put weights back between their steps, often without a load.
        """
        earlier = succession.latest
        found = self._before_first_step
        goes_on = earlier.updates == 1 and found is not None and found.norms == earlier.norms
        if goes_on:
            succession.single_steps += 1
        elif succession.single_steps < _FEWEST_STEPS:  # What is proven stays so.
            succession.single_steps = 1
        succession.count += 1
        succession.latest = event

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        if event.is_trained:
            self._has_tasks |= self._source not in (None, event.loader.source) or bool(event.loader.sampler)
            self._source = event.loader.source
        for succession in self._successions.values():
            succession.epochs += event.is_trained and event.is_complete

    def findings(self) -> Iterator[Finding]:
        for succession in list(self._successions.values()):
            seen = f"{succession.latest.updater.name} was made anew for the same weights, in each of"
            is_by_epoch = succession.count in (succession.epochs, succession.epochs + 1)
            if succession.single_steps >= _FEWEST_STEPS:
                yield Finding(f"{seen} {succession.single_steps:,} steps", succession.when)
            elif is_by_epoch and succession.epochs >= _FEWEST_EPOCHS and not self._has_tasks:
                yield Finding(f"{seen} {succession.count:,} epochs", succession.when, is_note=True)

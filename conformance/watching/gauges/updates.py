"""Counts each update's backward passes, and decides at which updates the rates are read and a census is taken."""

from dataclasses import dataclass
from typing import Any

import torch

from conformance.watching.bounds import KEPT, forget_oldest
from conformance.watching.gauges.census import CensusGauge
from conformance.watching.gauges.rates import gap_between_rates, highest_rate, rate_of
from conformance.watching.gauges.settings import SettingGauge
from conformance.watching.gauges.states import describe_optimizer
from conformance.watching.measures.parameters import Rate, Windows
from conformance.watching.measures.state import FirstStep
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.static import attributes_of, is_a, module_of, parts_of
from conformance.watching.runtime.tensors import gradient_of
from conformance.watching.sensors.optimizers import OptimizerSensor
from conformance.watching.sensors.updaters import Tracked, Updaters, groups_of, innermost

_EXTRA_LOOKS = 16


@dataclass(slots=True)
class _Due:
    """In an updater's own updates."""

    rate: int = 0
    census: int = 0


class UpdateGauge:
    def __init__(
        self,
        context: Context,
        census: CensusGauge,
        settings: SettingGauge,
        updaters: Updaters,
        optimizers: OptimizerSensor,
    ) -> None:
        self.latest: Tracked | None = None
        self._context = context
        self._census = census
        self._settings = settings
        self._updaters = updaters
        self._optimizers = optimizers
        self._due: dict[int, _Due] = {}
        self._next_due = 0
        """The earliest of the latest updater's."""
        self._extra_looks = _EXTRA_LOOKS
        self._passes = 0
        """The backward passes before the latest update."""
        self._window = 0
        """How many of them that update took."""
        self._windows = 0

    def before_first_step(self, tracked: Tracked) -> None:
        self._census.look(tracked, after_update=False)
        settings = describe_optimizer(attributes_of(innermost(tracked.holder())))
        if settings is not None:
            self._context.emit(FirstStep(tracked.updater, settings, _keeps_state(innermost(tracked.holder()))))

    def after_update(self, tracked: Tracked) -> None:
        passes = self._context.position.backward_passes
        size = passes - self._passes
        self._passes = passes
        if size != self._window:
            self._begin_windows(tracked, size)
        self._windows += 1
        if tracked is not self.latest or tracked.updates >= self._next_due:
            self.latest = tracked
            self._read_what_is_due(tracked)

    def _read_what_is_due(self, tracked: Tracked) -> None:
        due = self._due.get(tracked.number)
        if due is None:
            due = self._due[tracked.number] = _Due()
            forget_oldest(self._due, 4 * KEPT)
            self._census.name_anew(tracked)
        updates = tracked.updates
        if updates >= due.rate:
            due.rate = updates + gap_between_rates(updates)
            if (rate := self.rate()) is not None:
                self._context.emit(Rate(tracked.updater, updates, rate, self._context.position.when()))
        if updates >= due.census:
            due.census = updates + self._census.gap(tracked)
            self._census.look(tracked, after_update=True)
            self._settings.look_at_optimizer(tracked)
        self._next_due = min(due.rate, due.census)

    def _begin_windows(self, tracked: Tracked, size: int) -> None:
        """Emit the updates so far, which have each taken another number of backward passes than `size`."""
        if self._windows and self._updaters.count_updating() == 1:
            self._context.emit(Windows(tracked.updater, self._window, self._windows, self._context.position.when()))
        self._window = size
        self._windows = 0

    def has_optimizer(self) -> bool:
        """Return whether the watched code has made one. A block may find others lying about from before."""
        return self._optimizers.first_made is not None

    def rate(self) -> float | None:
        """Return the rate of the optimizer that has stepped last."""
        if self.latest is None or not self.latest.is_optimizer:
            return None
        groups = groups_of(self.latest.holder())
        rate = highest_rate(groups)
        if rate is not None and rate < 0:  # A schedule may run on for a group that has stopped learning.
            return highest_rate(list(filter(_has_gradients, groups)) or groups)
        return rate

    def look_soon(self) -> None:
        """Take a census after each updater's next update. It has an effect only a few times in a run."""
        if self._extra_looks:
            self._extra_looks -= 1
            self._next_due = 0
            for due in self._due.values():
                due.census = 0

    def look_now(self, *_: object) -> None:
        """Take a census of the weights as they are about to be saved, or as the run leaves them."""
        if self.latest is not None:
            self._census.look(self.latest, after_update=False)


def _has_gradients(group: dict[str, Any]) -> bool:
    parameters = parts_of(dict.get(group, "params")) or ()
    return any(is_a(tensor, torch.Tensor) and gradient_of(tensor) is not None for tensor in parameters)


def _keeps_state(optimizer: object) -> bool:
    module = module_of(type(optimizer))
    if module == "torch.optim.sgd":
        return any(rate_of(group, "momentum") for group in groups_of(optimizer))
    return module.startswith("torch.optim.") and module != "torch.optim.lbfgs"  # One step of that is a whole search.

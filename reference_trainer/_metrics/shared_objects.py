"""Keeps batches apart in a torchmetrics object that training and validation, or several loaders, all add to."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from reference_trainer._metrics.objects import Snapshot, snapshot_of


class NewBatches:
    """Follows objects that hold other batches already, and adds each new batch to an empty copy as well.

    The objects themselves go on adding everything up, for a module that computes them by hand.
    """

    def __init__(self, objects: Iterable[Any], earlier: str) -> None:
        """`earlier` says whose batches they hold."""
        self.earlier = earlier
        self._objects = {id(metric): metric for metric in objects if metric.update_count}
        self._counts = {key: metric.update_count for key, metric in self._objects.items()}
        self._updates = {key: metric.update for key, metric in self._objects.items()}
        self._copies: dict[int, Any] = {}
        self._latest_inputs: list[int] = []
        for metric in self._objects.values():
            metric.update = partial(self._update, metric)  # torchmetrics leaves this attribute out of a pickle.

    def stop(self) -> None:
        """Give the objects their own `update` back."""
        for key, metric in self._objects.items():
            metric.update = self._updates[key]

    def is_mixed(self, metric: Any) -> bool:
        """Whether it holds both earlier and new batches. One that was reset in between has fewer updates."""
        earlier = self._counts.get(id(metric))
        if earlier is None:
            return False
        copy = self._copy_for(metric)
        return bool(metric.update_count > earlier and (copy is None or metric.update_count > copy.update_count))

    def state_of(self, metric: Any) -> Snapshot | None:
        """Return what the new batches alone add up to, or `None` if the copy has not had exactly those."""
        copy = self._copy_for(metric)
        if copy is None or self._counts[id(metric)] + copy.update_count != metric.update_count:
            return None
        return snapshot_of(copy)

    def _update(self, metric: Any, *args: Any, **kwargs: Any) -> None:
        """Stand in for an object's `update`, and update its copy too."""
        if id(metric) not in self._copies:
            self._copies[id(metric)] = metric.clone()
            self._copies[id(metric)].reset()
        # Where it needs its full state, `forward` updates that, and then an empty one for the batch's own value.
        inputs = [id(metric), *map(id, args), *map(id, kwargs.values())]
        is_repeat = not metric.update_count and metric.full_state_update is not False and inputs == self._latest_inputs
        self._latest_inputs = [] if is_repeat else inputs
        if not is_repeat:
            self._copies[id(metric)].update(*args, **kwargs)
        self._updates[id(metric)](*args, **kwargs)

    def _copy_for(self, metric: Any) -> Any:
        """Return the copy that has this object's new batches, or `None`.

        A `MetricCollection` updates only one of the members that need the same state, and hands the others that.
        """
        if id(metric) in self._copies:
            return self._copies[id(metric)]
        for key, copy in self._copies.items():
            theirs = self._objects[key].metric_state
            if theirs and all(metric.metric_state.get(name) is state for name, state in theirs.items()):
                return copy
        return None

"""Carries the metrics of an unfinished training epoch through a checkpoint."""

from typing import Any

from torch import Tensor

from reference_trainer._base.batches import map_members, move_to_device
from reference_trainer._metrics.objects import metric_objects
from reference_trainer._metrics.series import Series
from reference_trainer._session import Session


class PartialMetrics:
    """What the epoch's batches have added up: in `self.log`, and in the module's torchmetrics objects."""

    def __init__(self, session: Session) -> None:
        self._module, self._position, self._registry = session.module, session.position, session.hooks.registry
        self._store, self._logged = session.metrics, session.training_log
        self._held: dict[str, Any] = {}

    def freeze(self) -> None:
        """A limit has cut the epoch short. Its end resets the metrics, which a later checkpoint still needs."""
        self._held = self._gather()

    def release(self) -> None:
        self._held = {}

    def state_dict(self) -> dict[str, Any]:
        return (self._held or self._gather()) if self._position.resume_point().batches else {}

    def _gather(self) -> dict[str, Any]:
        objects, current = metric_objects(self._module), self._store.collection
        paths = {id(metric): path for path, metric in objects.items()}
        sums = []
        for (_, name, _), series in self._logged.series.items():
            rule = series.hook.logging
            if series.on_epoch and rule is not None and True in rule.allowed_on_step:
                entry: dict[str, Any] = {"hook": series.hook.key, "name": name, "options": series.meaning}
                if series.shared:
                    entry["shared"] = True
                if series.metric is None:
                    sums.append(entry | {"sums": series.sums()})
                elif id(series.metric) in paths:
                    sums.append(entry | {"metric": paths[id(series.metric)]})
        # A validation under way resets its own objects when it ends, or is run again from its start.
        validating = set() if current.training else {id(series.metric) for series in current.series.values()}
        states = {
            path: {"updates": metric.update_count, "state": _copy(metric.metric_state)}
            for path, metric in objects.items()
            if metric.update_count and id(metric) not in validating
        }
        return {"epoch_sums": sums, "metric_objects": states}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        objects = metric_objects(self._module)
        for path, kept in saved.get("metric_objects", {}).items():
            if (metric := objects.get(path)) is not None:
                metric.reset()
                metric._update_count = kept["updates"]  # noqa: SLF001
                for name, value in kept["state"].items():
                    setattr(metric, name, move_to_device(_copy(value), metric.device))
        for entry in saved.get("epoch_sums", ()):
            hook = self._registry.hook(entry["hook"])
            series = Series(hook, entry["name"], entry["options"], None)
            series.shared = entry.get("shared", False)
            if "sums" in entry:
                series.carry_over(*entry["sums"])
            elif entry["metric"] in objects:
                series.metric, series.carried_over = objects[entry["metric"]], True
            else:
                continue
            self._logged.adopt(entry["name"], series)


def _copy(state: Any) -> Any:
    return state.detach().to("cpu", copy=True) if isinstance(state, Tensor) else map_members(state, _copy)

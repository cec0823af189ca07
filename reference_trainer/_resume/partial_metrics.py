"""Carries through a checkpoint what has been added up and not reported yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from reference_trainer._base.batches import map_members
from reference_trainer._base.position import Phase
from reference_trainer._metrics.objects import has_added_up, is_metric_object, restore_snapshot, snapshot_of
from reference_trainer._metrics.series import Series
from reference_trainer._metrics.store import Collection
from reference_trainer._resume.owned_modules import owned_modules
from reference_trainer._session import Session

State = dict[str, Any]


class PartialMetrics:
    """The sums of `self.log` in an unfinished epoch, the step values that await a row, and torchmetrics objects."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._position = session.position
        self._logged = session.training_log
        self._frozen: State = {}
        self._before_validation: State | None = None

    def freeze(self) -> None:
        """Keep the current state for later checkpoints.

        Training stops here. What an epoch's end resets, or a later `test` adds, must not reach a checkpoint.
        """
        self._frozen = self._frozen or self._gather()

    def release(self) -> None:
        self._frozen = {}

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Keep the objects' state from before a validation.

        A validation that a checkpoint interrupts is run again, and must not count its first batches twice.
        """
        self._before_validation = self._state_of_objects(self._snapshots(set()))
        yield
        self._before_validation = None

    def state_dict(self) -> State:
        state = self._frozen or self._gather()
        return state | {"metric_objects": _on_host(state["metric_objects"])}

    def load_state_dict(self, saved: State) -> None:
        """Replace what there is, since the sanity check and `on_train_start` run again before training goes on."""
        for path, tracker in self._trackers().items():
            if path in saved.get("tracked_steps", {}):
                _resize(tracker, saved["tracked_steps"][path])
        objects = self._objects()
        snapshots = saved.get("metric_objects", {})
        is_complete = "unsent_values" in saved  # Earlier releases saved no object between epochs.
        for path, metric in objects.items():
            if is_complete and metric.update_count and path not in snapshots:
                metric.reset()
        for path in snapshots.keys() & objects.keys():
            restore_snapshot(objects[path], snapshots[path])
        if is_complete:
            self._logged.forget_series()
        for entry in saved.get("epoch_sums", ()):
            if "sums" in entry:
                self._series_for(entry).carry_over(*entry["sums"])
            elif entry["metric"] in objects:
                self._series_for(entry).metric = objects[entry["metric"]]
        for entry in saved.get("unsent_values", ()):
            series = self._series_for(entry)
            series.replace_latest(entry["value"])
            self._logged.await_row(series)

    def _gather(self) -> State:
        is_inside_epoch = self._position.resume_point().batches > 0
        current = self._session.metrics.collection
        # The trainer resets the objects that were logged, once the hooks that end a validation or an epoch have run.
        due_a_reset = set() if current.training else _ids_of_objects_in(current)
        if not is_inside_epoch and self._position.phase is Phase.EPOCH_ENDING:
            due_a_reset |= _ids_of_objects_in(self._logged)
        if self._before_validation is not None and self._position.validation_pending:
            objects = self._before_validation
        else:
            objects = self._state_of_objects(self._snapshots(due_a_reset) | self._borrowed())
        return {
            "epoch_sums": list(self._sums()) if is_inside_epoch else [],
            "unsent_values": list(self._unsent_values()) if is_inside_epoch else [],
            **objects,
        }

    def _state_of_objects(self, snapshots: State) -> State:
        steps = {path: tracker.n_steps for path, tracker in self._trackers().items()}
        return {"metric_objects": snapshots, "tracked_steps": steps}

    def _trackers(self) -> dict[str, Any]:
        """Return the `MetricTracker`s, which get a new object for each epoch."""
        return {path: module for path, module in owned_modules(self._session) if "_increment_called" in vars(module)}

    def _borrowed(self) -> State:
        """Return the training epoch's state of the objects that the validation under way has borrowed."""
        borrowed = {id(metric): state for metric, state in self._session.metrics.collection.borrowed_from_training()}
        if not borrowed:
            return {}
        return {path: borrowed[id(metric)] for path, metric in self._objects().items() if id(metric) in borrowed}

    def _snapshots(self, left_out: set[int]) -> State:
        objects = self._objects().items()
        return {
            path: snapshot_of(metric) for path, metric in objects if has_added_up(metric) and id(metric) not in left_out
        }

    def _sums(self) -> Iterator[State]:
        paths = {id(metric): path for path, metric in self._objects().items()}
        for (_, name, _), series in self._logged.series.items():
            if not series.on_epoch:
                continue
            if series.metric is None:
                yield _describe(name, series) | {"sums": series.sums()}
            elif id(series.metric) in paths:
                yield _describe(name, series) | {"metric": paths[id(series.metric)]}

    def _unsent_values(self) -> Iterator[State]:
        if not self._session.settings.loggers:
            return
        for (_, name, _), series in self._logged.series.items():
            if series in self._logged.unsent and series.to_logger and (value := series.step_value()) is not None:
                yield _describe(name, series) | {"value": _on_host(value)}

    def _series_for(self, entry: State) -> Series:
        """Return the series that a saved entry belongs to, making it at the first such entry."""
        hook = self._session.hooks.registry.hook(entry["hook"])
        series = self._logged.series.get((hook.name, entry["name"], None))
        if series is None or not series.carried_over:
            series = Series(hook, entry["name"], entry["options"], None)
            series.shared = entry.get("shared", False)
            series.carried_over = True
            self._logged.adopt(entry["name"], series)
        return series

    def _objects(self) -> dict[str, Any]:
        return {path: module for path, module in owned_modules(self._session) if is_metric_object(module)}


def _resize(tracker: Any, steps: int) -> None:
    while tracker.n_steps < steps:
        tracker.increment()
    while tracker.n_steps > steps:
        del tracker[-1]


def _describe(name: str, series: Series) -> State:
    return {"hook": series.hook.key, "name": name, "options": series.meaning, "shared": series.shared}


def _ids_of_objects_in(collection: Collection) -> set[int]:
    """Return the ids of the logged objects that have had updates.

    A wrapper is not among them, since it may keep values of its own through the reset.
    """
    parts = (part for metric in collection.logged_objects() for part in metric.modules() if is_metric_object(part))
    return {id(part) for part in parts if part.update_count}


def _on_host(state: Any) -> Any:
    if isinstance(state, Tensor):
        return state.detach().to("cpu", copy=True)
    return map_members(state, _on_host)

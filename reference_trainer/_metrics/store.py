"""Collects the series of each loop, and publishes them when somebody looks."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor

from reference_trainer._base.batches import batch_sizes
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.position import Phase, Position
from reference_trainer._metrics.objects import Snapshot, is_metric_object, restore_snapshot, snapshot_of
from reference_trainer._metrics.series import Options, Series
from reference_trainer._metrics.shared_objects import NewBatches
from spec import Hook


class Collection:
    """What one training epoch, or one evaluation run, has logged. The loop keeps the public fields current."""

    def __init__(self, *, training: bool, takes_iterator: bool = False) -> None:
        self.training = training
        self.takes_iterator = takes_iterator
        self.batch: Any = None
        self.dataloader_idx: int | None = None
        """Set only where there are several loaders."""
        self.epoch_over = False
        self.values_logged = 0
        self.series: dict[tuple[str, str, int | None], Series] = {}
        """By the hook's name, the logged name and the loader's index."""
        self.unsent: dict[Series, None] = {}
        """The step series with a value that no logger has had yet, in order."""
        self.loaders_of: dict[Series, set[int | None]] = {}
        """The loaders that have logged each series that has no index in its name, where there are several."""
        self._sent_for_epoch: set[Series] = set()
        self._of_evaluation: NewBatches | None = None
        self._of_loader: NewBatches | None = None
        self._of_training: list[tuple[Any, Snapshot]] = []
        """The torchmetrics objects that training logs, as it left them for this validation."""

    def set_takes_iterator(self, takes_iterator: bool) -> None:
        self.takes_iterator = takes_iterator

    def adopt(self, name: str, series: Series) -> None:
        """Take on a series that was logged before a checkpoint, or on another rank."""
        self.series[series.hook.name, name, series.dataloader_idx] = series

    def await_row(self, series: Series) -> None:
        self.unsent[series] = None

    def forget_series(self) -> None:
        """Drop what has been logged, and leave the torchmetrics objects as they are."""
        self.series.clear()
        self.unsent.clear()

    def interrupt_training(self, objects: Iterable[Any], training_log: Collection) -> None:
        """Set the training epoch's batches apart as a validation begins. Any of `objects` may hold some."""
        logged = training_log.logged_objects()
        self._of_evaluation = NewBatches([*objects, *logged], "training")
        self._of_training = [(metric, snapshot_of(metric)) for metric in logged if metric.update_count]

    def next_loader(self) -> None:
        """Set the finished loader's batches apart. Call this between two evaluation loaders."""
        for series in self.series.values():
            is_computed_later = series.shared and series.dataloader_idx is not None and series.own_state is None
            if series.metric is not None and is_computed_later:
                series.own_state = snapshot_of(series.metric)
        if self._of_loader is not None:
            self._of_loader.stop()
        self._of_loader = NewBatches(self.logged_objects(), "an earlier loader")

    def borrowed_from_training(self) -> list[tuple[Any, Snapshot]]:
        """Return the objects that training logs and this validation has used too, with the state to go back to."""
        if not self._of_training:
            return []
        logged = set(map(id, self.logged_objects()))
        return [
            (metric, snapshot)
            for metric, snapshot in self._of_training
            if id(metric) in logged or metric.update_count > snapshot["updates"]
        ]

    def logged_objects(self) -> list[Any]:
        return [series.metric for series in self.series.values() if series.metric is not None]

    def keep_apart(self, series: Series) -> None:
        """Have a series' value leave out the batches that its object has from training, or from another loader."""
        followers = [self._of_evaluation] if series.dataloader_idx is None else [self._of_loader, self._of_evaluation]
        for follower in followers:
            if follower is not None and series.on_epoch and follower.is_mixed(series.metric):
                series.own_state = follower.state_of(series.metric)
                series.settled = None
                if series.own_state is None:
                    warnings.warn(
                        f"`self.log({series.name!r})` got a {type(series.metric).__name__} that still holds the "
                        f"batches of {follower.earlier}, so its value mixes both. Give each loader and stage a metric "
                        "object of its own.",
                        stacklevel=1,
                    )
                return

    def batch_size(self, name: str) -> int:
        """Return the size of the current batch, by which the value logged as `name` is weighted."""
        if self.batch is None:
            return 1
        sizes = batch_sizes(self.batch)
        if not sizes:
            raise MisconfigurationException(
                f"`self.log({name!r})` weights its mean by batch size, but this batch holds no tensor to tell that "
                "from. Pass `batch_size=`."
            )
        if min(sizes) != max(sizes):
            message = f"`self.log({name!r})` takes the batch size from the first of tensors that differ in length."
            warnings.warn(f"{message} Pass `batch_size=`.", stacklevel=4)
        return sizes[0]

    def compute_metrics(self) -> None:
        """Fix the values of torchmetrics objects, before a hook resets them or another loader adds to them."""
        for series in self.series.values():
            if series.metric is None or not series.on_epoch:
                continue
            if series.dataloader_idx in (None, self.dataloader_idx):
                self.keep_apart(series)
            if not series.shared:  # Ranks do that together.
                series.epoch_value()

    def reset(self) -> None:
        """Drop all that has been logged and reset its objects. Those borrowed from training get their state back."""
        for follower in (self._of_loader, self._of_evaluation):
            if follower is not None:
                follower.stop()
        borrowed = self.borrowed_from_training()
        for series in self.series.values():
            if series.metric is not None:
                series.metric.reset()
        for metric, snapshot in borrowed:
            restore_snapshot(metric, snapshot)
        self._of_loader = None
        self._of_evaluation = None
        self._of_training = []
        self.series.clear()
        self.unsent.clear()
        self.loaders_of.clear()
        self._sent_for_epoch.clear()
        self.epoch_over = False

    def take_step_row(self) -> dict[str, Tensor]:
        """Return the step values that the loggers have not had yet."""
        values = {series.step_name: series.step_value() for series in self.unsent if series.to_logger}
        self.unsent.clear()
        return {name: value for name, value in values.items() if value is not None}

    def take_epoch_row(self) -> dict[str, Tensor]:
        """Return the epoch values that the loggers have not had yet."""
        due = self._unsent_for_epoch()
        self._sent_for_epoch.update(due)
        return {series.epoch_name: series.epoch_value() for series in due}

    def _unsent_for_epoch(self) -> list[Series]:
        for_loggers = (series for series in self.series.values() if series.on_epoch and series.to_logger)
        return [series for series in for_loggers if series not in self._sent_for_epoch]

    def epoch_row(self, dataloader_idx: int | None = None) -> dict[str, Tensor]:
        """Return the epoch values for the loggers, optionally without those of the other loaders."""
        return {
            series.epoch_name: series.epoch_value()
            for series in self.series.values()
            if series.on_epoch and series.to_logger
            if dataloader_idx is None or self._belongs_to(dataloader_idx, series)
        }

    def _belongs_to(self, dataloader_idx: int, series: Series) -> bool:
        if series in self.loaders_of:
            return dataloader_idx in self.loaders_of[series]
        return series.dataloader_idx in (None, dataloader_idx)


class Sharing(Protocol):
    """Combines logged values across ranks."""

    def logged(self, series: Series, sync_dist: bool, group: Any, rank_zero_only: bool) -> None: ...

    def end_epoch(self, collection: Collection) -> None: ...


class MetricStore:
    """A trainer's metrics. Tensors are made when a reader asks, not when a step logs."""

    def __init__(self, position: Position) -> None:
        self._position = position
        self.collection = Collection(training=False)
        self.callback: dict[str, Tensor] = {}
        self.logged: dict[str, Tensor] = {}
        self.progress_bar: dict[str, Tensor] = {}
        self.measured_after: dict[str, int] = {}
        """For each epoch value in `callback`, how many training batches there had been."""
        self._epoch_ended_after = 0
        self._step_logged_at: dict[str, tuple[int, Phase]] = {}
        self.sharing: Sharing | None = None
        self._unpublished: dict[Series, tuple[int, Phase]] = {}
        """Each with where the fit loop was when it got its latest value."""

    def share_through(self, sharing: Sharing) -> None:
        self.sharing = sharing

    def log(
        self, hook: Hook | None, name: str, value: Any, options: Options, per_loader: bool, batch_size: int | None
    ) -> Series:
        """Add a value to its series, which is made at its first. `hook` is the one that is running."""
        if hook is None:
            raise MisconfigurationException(f"`self.log({name!r})` works only inside a hook that the trainer called.")
        collection = self.collection
        dataloader_idx = collection.dataloader_idx if per_loader else None
        key = (hook.name, name, dataloader_idx)
        series = collection.series.get(key)
        if series is None or hook.logging is None:  # `Series` refuses a hook that may not log.
            series = Series(hook, name, options, dataloader_idx)
        elif series.options != options:
            series = _reconcile(series, Series(hook, name, options, dataloader_idx))
        if batch_size is None:
            if collection.takes_iterator and collection.batch is not None:
                raise MisconfigurationException(
                    f"`self.log({name!r})` cannot tell the batch size of a step that takes `dataloader_iter`. "
                    "Pass `batch_size=`."
                )
            needs_size = series.is_weighted and (type(value) is Tensor or not is_metric_object(value))
            batch_size = collection.batch_size(name) if needs_size else 1
        series.add(value, batch_size)
        if collection.epoch_over and series.metric is not None:
            collection.keep_apart(series)
        collection.values_logged += 1
        collection.series[key] = series  # Only now, so that a refused value leaves nothing behind.
        if not per_loader and collection.dataloader_idx is not None:
            collection.loaders_of.setdefault(series, set()).add(collection.dataloader_idx)
        self._unpublished[series] = (self._position.total_batches, self._position.phase)
        if series.on_step:
            collection.unsent[series] = None
        return series

    def publish(self) -> MetricStore:
        """Bring `callback`, `logged` and `progress_bar` up to date."""
        collection = self.collection
        for series, logged_at in self._unpublished.items():
            if series.on_epoch and collection.epoch_over:
                self._publish(series, series.epoch_name, series.epoch_value(), to_callbacks=True)
                self.measured_after |= dict.fromkeys((series.name, series.epoch_name), self._epoch_ended_after)
            elif series.on_step and (value := series.step_value()) is not None:
                self._publish(series, series.step_name, value, to_callbacks=collection.training)
                if collection.training:
                    self.measured_after.pop(series.name, None)
                    self._step_logged_at |= dict.fromkeys((series.name, series.step_name), logged_at)
        self._unpublished.clear()
        return self

    def _publish(self, series: Series, name: str, value: Tensor, *, to_callbacks: bool) -> None:
        if to_callbacks:
            self.callback[series.name] = self.callback[name] = value
        if series.to_logger:
            self.logged[name] = value
        if series.prog_bar:
            self.progress_bar[name] = value

    def switch_to(self, collection: Collection) -> Collection:
        """Log into `collection` from now on, and return the one that was in use."""
        self.publish()
        previous = self.collection
        self.collection = collection
        return previous

    def end_epoch(self) -> None:
        """Make the epoch values visible, ahead of the hooks that announce the end."""
        self.publish()
        collection = self.collection
        self._epoch_ended_after = self._position.total_batches
        if self.sharing is not None:
            self.sharing.end_epoch(collection)
        collection.compute_metrics()
        collection.epoch_over = True
        collection.batch = None
        collection.dataloader_idx = None
        now = (self._position.total_batches, self._position.phase)
        self._unpublished = {series: now for series in collection.series.values() if series.on_epoch}

    def reset_epoch(self) -> None:
        self.publish()
        self.collection.reset()

    def is_stale(self, name: str) -> bool:
        """Whether there has been training since the epoch or the validation that gave this value."""
        batches = self._position.total_batches
        return self.publish().measured_after.get(name, batches) < batches

    def is_from_earlier_step(self, name: str) -> bool:
        """Whether this is a training step's value, and the latest batch has not logged it."""
        if name in self.publish().measured_after or name not in self._step_logged_at:
            return False
        batches, phase = self._step_logged_at[name]
        if phase is Phase.IN_BATCH:  # The batch that logged it had not been counted yet.
            batches += 1
        return batches < self._position.total_batches

    @contextmanager
    def discarding(self) -> Iterator[None]:
        """What is logged in the block is gone after it."""
        before = self.state_dict()
        yield
        self.clear()
        self.load_state_dict(before)

    def state_dict(self) -> dict[str, Any]:
        """Return the values that callbacks see. A plateau scheduler or a saver may need one as the run resumes."""
        return {"callback_metrics": dict(self.publish().callback), "measured_after": dict(self.measured_after)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.publish().callback.update(saved.get("callback_metrics", {}))
        self.measured_after.update(saved.get("measured_after", {}))

    def clear(self) -> None:
        """Start new dicts: programs keep `trainer.callback_metrics` from `fit` while they run `test`."""
        self.callback = {}
        self.logged = {}
        self.progress_bar = {}
        self._unpublished = {}
        self.measured_after = {}
        self._step_logged_at = {}


def _reconcile(known: Series, asked: Series) -> Series:
    """Return the series to add to, when a name is logged again with options that are spelt differently."""
    if known.meaning == asked.meaning:
        known.options = asked.options
        return known
    if known.carried_over:  # The code has changed since the checkpoint was saved.
        return asked
    raise MisconfigurationException(
        f"`self.log({known.name!r})` was called twice in `{known.hook.name}` with different options. "
        "Use the same options, or another name."
    )

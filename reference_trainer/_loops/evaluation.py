"""The one loop behind the sanity check, validation, testing and prediction."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from reference_trainer._base.errors import EndOfData, MisconfigurationException
from reference_trainer._base.states import RunningStage, TrainerFn
from reference_trainer._data.combined import END, CombinedLoader
from reference_trainer._data.feed import Feed, StepIterator
from reference_trainer._data.fetch_chain import FetchChain
from reference_trainer._data.predictions import Predictions
from reference_trainer._data.sources import Request
from reference_trainer._dispatch.signatures import takes_dataloader_iter
from reference_trainer._metrics.objects import metric_objects
from reference_trainer._metrics.store import Collection
from reference_trainer._session import Session
from spec import Stage


class _StageHooks(NamedTuple):
    """One stage's hooks, under names that all the stages share."""

    model_eval: Callable[..., Any]
    start: Callable[..., Any]
    epoch_start: Callable[..., Any]
    batch_start: Callable[..., Any]
    batch_end: Callable[..., Any]
    epoch_end: Callable[..., Any]
    end: Callable[..., Any]


class EvaluationLoop:
    def __init__(self, session: Session, stage: Stage, request: Request | None = None) -> None:
        self.session = session
        self.stage = stage
        self._request = request or session.loaders.request
        self._in_fit = session.fn is TrainerFn.FITTING
        self._takes_iterator = takes_dataloader_iter(getattr(session.module, stage.step_name))
        self._feeds: list[Feed] | None = None
        self._predictions: Predictions | None = None
        self.take_hooks()

    @property
    def _is_sanity_check(self) -> bool:
        return self.session.settings.state.stage is RunningStage.SANITY_CHECKING

    def take_hooks(self) -> None:
        """Call this again whenever the hooks are bound anew."""
        hooks, stage = self.session.hooks, self.stage
        self._hooks = _StageHooks(*(getattr(hooks, f"on_{stage}_{name}") for name in _StageHooks._fields))
        self._step = getattr(hooks, f"strategy_{stage.step_name}")
        self._model_train = getattr(hooks, f"on_{stage}_model_train", self.session.eval_modes.restore)

    def load(self) -> list[Feed]:
        """Get the loaders if they are missing or due a reload."""
        s, name = self.session, self.stage.short_name
        reload_due = self._in_fit and s.loaders.reload_due(name)
        if self._feeds is None or (reload_due and not self._is_sanity_check) or s.loaders.is_outdated(name):
            given = self._request(name, "sequential")
            in_sequence = isinstance(given, CombinedLoader) and given.mode == "sequential"
            loaders = given.flattened if in_sequence else [given]
            unaware = s.hooks.leaving_out("dataloader_idx", self.stage)
            if self._takes_iterator and s.settings.indexed_dataloader_iter:  # The iterator tells the step.
                unaware = [hook for hook in unaware if not hook.endswith(f".{self.stage.step_name}")]
            if len(loaders) > 1 and unaware:
                raise MisconfigurationException(
                    f"There are {len(loaders)} {self.stage} loaders, but `{unaware[0]}` cannot be told which one a "
                    "batch is from. Add the parameter `dataloader_idx=0` to it."
                )
            limits = (in_sequence and given.limits) or [math.inf] * len(loaders)
            self._feeds = [
                Feed(s.settings, loader, f"limit_{name}_batches", takes_iterator=self._takes_iterator, own_limit=limit)
                for loader, limit in zip(loaders, limits, strict=True)
            ]
            # Loaders that only the sanity check wanted do not put off the first reload.
            if reload_due and (not self._is_sanity_check or s.validation_schedule.includes_this_epoch()):
                s.loaders.note_reload(name)
            s.loaders.note_feeds(name, self._feeds)
        return self._feeds

    def forget_loaders(self) -> None:
        self._feeds = None

    def predict(self, predictions: Predictions) -> list[Any] | None:
        """`evaluate`, handing each step's result to `predictions`."""
        request, self._predictions = self._request, predictions
        self._request = lambda name, mode: predictions.watching(request(name, mode))
        self.evaluate()
        return predictions.release()

    def evaluate(self) -> list[dict[str, float]]:
        """Run over every loader once, and return the epoch metrics of each."""
        s, name = self.session, self.stage.short_name
        if getattr(s.settings, f"limit_{name}_batches") == 0:
            return []
        # Tensors made in inference mode could not be used by the training that follows.
        infers = s.settings.inference_mode and s.ranks.allows_inference_mode and not self._in_fit
        with torch.inference_mode() if infers else torch.no_grad():
            feeds, counts = self._plan()
            if not s.ranks.on_any(f"the start of {self.stage}", any(counts)):
                return []
            s.ranks.before_evaluation()
            outer_fetcher = s.loaders.latest.fetcher
            logged = Collection(training=False, takes_iterator=self._takes_iterator)
            outer_metrics = s.metrics.switch_to(logged)
            try:
                results = self._evaluate(feeds, counts, logged)
            finally:
                logged.reset()  # After a failure too, or torchmetrics objects would carry it into the next run.
            s.metrics.switch_to(outer_metrics)
            if self._in_fit:
                s.loaders.show_fetcher(outer_fetcher)
            return results

    def _plan(self) -> tuple[list[Feed], list[float]]:
        """Return the loaders, ready for a pass, and how many batches to take from each."""
        s = self.session
        feeds = self.load()
        for feed in feeds:
            feed.set_epoch(s.position.epoch)
        counts = s.loaders.note_feeds(self.stage.short_name, feeds)
        if self._is_sanity_check:
            counts = [min(count, s.settings.num_sanity_val_steps) for count in counts]
        return feeds, counts

    def _evaluate(self, feeds: list[Feed], counts: list[float], logged: Collection) -> list[dict[str, float]]:
        s, hooks = self.session, self._hooks
        chain = self._start(feeds[0], counts[0], 0)  # Early, so that workers load while the hooks run.
        s.eval_modes.remember(s.module)
        hooks.model_eval()
        hooks.start()
        if s.loaders.is_outdated(self.stage.short_name):
            s.loaders.stop(chain)
            feeds, counts = self._plan()
            chain = self._start(feeds[0], counts[0], 0)
        hooks.epoch_start()
        if self._in_fit and s.position.total_batches:
            logged.interrupt_training(metric_objects(s.module).values(), s.training_log)
        for index, (feed, count) in enumerate(zip(feeds, counts, strict=True)):
            if index:
                logged.next_loader()
                chain = self._start(feed, count, index)
            try:
                self._run_loader(chain, count, index, (index,) if len(feeds) > 1 else ())
            finally:
                s.loaders.stop(chain)
            logged.compute_metrics()
            s.ranks.after_evaluation_loader()
        if self._in_fit and not self._is_sanity_check:  # From here on, a checkpoint resumes after this validation.
            s.position.finish_validation()
            s.loggers.finish_validation()
        s.metrics.end_epoch()
        hooks.epoch_end()

        rows = [logged.epoch_row(index) for index in range(len(feeds))]
        if s.settings.loggers and not self._is_sanity_check:
            s.loggers.send(logged.epoch_row(), default_step=s.position.logger_step)
        hooks.end()
        s.metrics.reset_epoch()
        self._model_train()
        s.eval_modes.forget()
        if self._in_fit:
            return []  # Nobody reads them, and making floats would wait for the device.
        return [{name: float(value) for name, value in row.items()} for row in rows]

    def _start(self, feed: Feed, count: float, index: int) -> FetchChain:
        loop = "PredictionEpochLoop" if self.stage is Stage.PREDICT else "EvaluationEpochLoop"
        row = f"[{loop}].{'sanity' if self._is_sanity_check else self.stage.short_name}_dataloader_idx_{index}"
        return self.session.loaders.start(feed, count, (f"{row}_dataloader_iter", f"{row}_next"))

    def _run_loader(self, chain: FetchChain, count: float, index: int, which: tuple[int, ...]) -> None:
        """`which` holds the `dataloader_idx` argument, which hooks get only where there are several loaders."""
        s, logged = self.session, self.session.metrics.collection
        logged.dataloader_idx = index if which else None
        sends_rows = s.settings.loggers and not self._is_sanity_check
        if self._predictions is not None:
            self._predictions.begin_loader()

        def end_batch(outputs: Any, batch: Any, batch_idx: int) -> None:
            self._hooks.batch_end(outputs, batch, batch_idx, *which)
            if self._predictions is not None:
                self._predictions.end_batch(outputs)
            if sends_rows:
                s.loggers.send_evaluation_step(logged.take_step_row(), index)

        if self._takes_iterator:
            batches = logged.batch = StepIterator(
                chain.batches, count, index, indexed=s.settings.indexed_dataloader_iter
            )
            for _ in _up_to(count):
                s.ranks.before_evaluation_step()
                batch_idx = batches.fetched
                self._hooks.batch_start(batches.latest, batch_idx, *which)
                try:
                    outputs = batches.feed(self._step, batch_idx, *which)
                except EndOfData:
                    return
                end_batch(outputs, batches.latest, batch_idx)
                if batches.is_spent:
                    return
        else:
            batch_idx, fetch = 0, s.ranks.fetching_alone(chain.fetch)
            while (batch := fetch()) is not END:
                s.ranks.before_evaluation_step()
                batch = logged.batch = chain.transfer(batch, index)
                self._hooks.batch_start(batch, batch_idx, *which)
                end_batch(self._step(batch, batch_idx, *which), batch, batch_idx)
                batch_idx += 1


def _up_to(count: float) -> Iterator[int]:
    """`range`, for a count that may be infinite."""
    number = 0
    while number < count:
        yield number
        number += 1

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
    """Runs one stage's step over each of its loaders, with the hooks, modes and metrics that go with it."""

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
        """Look up this stage's hooks. Call this again whenever the hooks are bound anew."""
        hooks = self.session.hooks
        stage = self.stage
        self._hooks = _StageHooks(*(getattr(hooks, f"on_{stage}_{name}") for name in _StageHooks._fields))
        self._step = getattr(hooks, f"strategy_{stage.step_name}")
        self._model_train = getattr(hooks, f"on_{stage}_model_train", self.session.eval_modes.restore)

    def load(self) -> list[Feed]:
        """Return the loaders, after asking for them if they are missing or due a reload."""
        session = self.session
        name = self.stage.short_name
        reload_due = self._in_fit and session.loaders.reload_due(name)
        if self._feeds is None or (reload_due and not self._is_sanity_check) or session.loaders.is_outdated(name):
            given = self._request(name, "sequential")
            in_sequence = isinstance(given, CombinedLoader) and given.mode == "sequential"
            # In any other mode, a `CombinedLoader` is one loader whose batches have several parts.
            loaders = given.flattened if in_sequence else [given]
            hooks_without_index = session.hooks.leaving_out("dataloader_idx", self.stage)
            if self._takes_iterator and session.settings.indexed_dataloader_iter:  # The iterator tells the step.
                hooks_without_index = [
                    hook for hook in hooks_without_index if not hook.endswith(f".{self.stage.step_name}")
                ]
            if len(loaders) > 1 and hooks_without_index:
                raise MisconfigurationException(
                    f"There are {len(loaders)} {self.stage} loaders, but `{hooks_without_index[0]}` cannot be told "
                    "which one a batch is from. Add the parameter `dataloader_idx=0` to it."
                )
            limits = [math.inf] * len(loaders)
            if in_sequence and given.limits:
                limits = given.limits
            self._feeds = [
                Feed(
                    session.settings,
                    loader,
                    f"limit_{name}_batches",
                    takes_iterator=self._takes_iterator,
                    own_limit=limit,
                )
                for loader, limit in zip(loaders, limits, strict=True)
            ]
            # Loaders that only the sanity check wanted do not put off the first reload.
            if reload_due and (not self._is_sanity_check or session.validation_schedule.includes_this_epoch()):
                session.loaders.note_reload(name)
            session.loaders.note_feeds(name, self._feeds)
        return self._feeds

    def forget_loaders(self) -> None:
        """Make the next `load` ask for the loaders again."""
        self._feeds = None

    def predict(self, predictions: Predictions) -> list[Any] | None:
        """Run `evaluate`, hand each step's result to `predictions`, and return what they have kept."""
        request = self._request
        self._predictions = predictions
        self._request = lambda name, mode: predictions.watching(request(name, mode))
        self.evaluate()
        return predictions.release()

    def evaluate(self) -> list[dict[str, float]]:
        """Run over every loader once, and return the epoch metrics of each."""
        session = self.session
        name = self.stage.short_name
        if getattr(session.settings, f"limit_{name}_batches") == 0:
            return []
        # Tensors made in inference mode could not be used by the training that follows.
        infers = session.settings.inference_mode and session.ranks.allows_inference_mode and not self._in_fit
        without_gradients = torch.inference_mode if infers else torch.no_grad
        with without_gradients():
            feeds, counts = self._plan()
            if not session.ranks.on_any(f"the start of {self.stage}", any(counts)):
                return []
            session.ranks.before_evaluation()
            # A validation interrupts a training epoch, which gets its fetcher and its metrics back afterwards.
            outer_fetcher = session.loaders.latest.fetcher
            logged = Collection(training=False, takes_iterator=self._takes_iterator)
            outer_metrics = session.metrics.switch_to(logged)
            try:
                results = self._evaluate(feeds, counts, logged)
            finally:
                logged.reset()  # After a failure too, or torchmetrics objects would carry it into the next run.
            session.metrics.switch_to(outer_metrics)
            if self._in_fit:
                session.loaders.show_fetcher(outer_fetcher)
            return results

    def _plan(self) -> tuple[list[Feed], list[float]]:
        """Return the loaders, ready for a pass, and how many batches to take from each."""
        session = self.session
        feeds = self.load()
        for feed in feeds:
            feed.set_epoch(session.position.epoch)
        counts = session.loaders.note_feeds(self.stage.short_name, feeds)
        if self._is_sanity_check:
            counts = [min(count, session.settings.num_sanity_val_steps) for count in counts]
        return feeds, counts

    def _evaluate(self, feeds: list[Feed], counts: list[float], logged: Collection) -> list[dict[str, float]]:
        """Call the stage's hooks, from its start to its end, around a pass over each loader."""
        session = self.session
        hooks = self._hooks
        chain = self._start(feeds[0], counts[0], 0)  # Early, so that workers load while the hooks run.
        session.eval_modes.remember(session.module)
        hooks.model_eval()
        hooks.start()
        if session.loaders.is_outdated(self.stage.short_name):  # A hook has changed the batch size.
            session.loaders.stop(chain)
            feeds, counts = self._plan()
            chain = self._start(feeds[0], counts[0], 0)
        hooks.epoch_start()
        if self._in_fit and session.position.total_batches:
            logged.interrupt_training(metric_objects(session.module).values(), session.training_log)
        for index, (feed, count) in enumerate(zip(feeds, counts, strict=True)):
            if index > 0:  # The first loader has been started above.
                logged.next_loader()
                chain = self._start(feed, count, index)
            index_argument = (index,) if len(feeds) > 1 else ()
            try:
                self._run_loader(chain, count, index, index_argument)
            finally:
                session.loaders.stop(chain)
            logged.compute_metrics()
            session.ranks.after_evaluation_loader()
        if self._in_fit and not self._is_sanity_check:  # From here on, a checkpoint resumes after this validation.
            session.position.finish_validation()
            session.loggers.finish_validation()
        session.metrics.end_epoch()
        hooks.epoch_end()

        rows = [logged.epoch_row(index) for index in range(len(feeds))]
        if session.settings.loggers and not self._is_sanity_check:
            session.loggers.send(logged.epoch_row(), default_step=session.position.logger_step)
        hooks.end()
        session.metrics.reset_epoch()
        self._model_train()
        session.eval_modes.forget()
        if self._in_fit:
            return []  # Nobody reads them, and making floats would wait for the device.
        return [{name: float(value) for name, value in row.items()} for row in rows]

    def _start(self, feed: Feed, count: float, index: int) -> FetchChain:
        """Begin a pass of `count` batches over the loader at `index`, and name its rows in the profile."""
        loop = "PredictionEpochLoop" if self.stage is Stage.PREDICT else "EvaluationEpochLoop"
        name = "sanity" if self._is_sanity_check else self.stage.short_name
        row = f"[{loop}].{name}_dataloader_idx_{index}"
        return self.session.loaders.start(feed, count, (f"{row}_dataloader_iter", f"{row}_next"))

    def _run_loader(self, chain: FetchChain, count: float, index: int, index_argument: tuple[int, ...]) -> None:
        """Run the step and its batch hooks on each batch of one loader.

        `index_argument` is `(index,)` where there are several loaders. Otherwise it is empty, since hooks then get no
        `dataloader_idx`.
        """
        session = self.session
        logged = session.metrics.collection
        logged.dataloader_idx = index if index_argument else None
        sends_rows = session.settings.loggers and not self._is_sanity_check
        if self._predictions is not None:
            self._predictions.begin_loader()

        def end_batch(outputs: Any, batch: Any, batch_idx: int) -> None:
            self._hooks.batch_end(outputs, batch, batch_idx, *index_argument)
            if self._predictions is not None:
                self._predictions.end_batch(outputs)
            if sends_rows:
                session.loggers.send_evaluation_step(logged.take_step_row(), index)

        if self._takes_iterator:
            batches = StepIterator(chain.batches, count, index, indexed=session.settings.indexed_dataloader_iter)
            logged.batch = batches
            for _ in _up_to(count):
                session.ranks.before_evaluation_step()
                batch_idx = batches.fetched
                self._hooks.batch_start(batches.latest, batch_idx, *index_argument)
                try:
                    outputs = batches.feed(self._step, batch_idx, *index_argument)
                except EndOfData:
                    return
                end_batch(outputs, batches.latest, batch_idx)
                if batches.is_spent:
                    return
        else:
            batch_idx = 0
            fetch = session.ranks.fetching_alone(chain.fetch)
            while (batch := fetch()) is not END:
                session.ranks.before_evaluation_step()
                batch = chain.transfer(batch, index)
                logged.batch = batch
                self._hooks.batch_start(batch, batch_idx, *index_argument)
                end_batch(self._step(batch, batch_idx, *index_argument), batch, batch_idx)
                batch_idx += 1


def _up_to(count: float) -> Iterator[int]:
    """Count as `range` does, up to a number that may be infinite."""
    number = 0
    while number < count:
        yield number
        number += 1

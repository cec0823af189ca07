"""The one loop behind the sanity check, validation, testing and prediction."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from reference_trainer._base.batches import move_to_device
from reference_trainer._base.errors import EndOfData, MisconfigurationException
from reference_trainer._base.states import TrainerFn
from reference_trainer._data.combined import END, CombinedLoader
from reference_trainer._data.feed import Feed, StepIterator
from reference_trainer._data.fetcher import DataFetcher
from reference_trainer._dispatch.signatures import takes_dataloader_iter
from reference_trainer._metrics.store import Collection
from spec.model import Stage

if TYPE_CHECKING:
    from reference_trainer.trainer.entry_point import Run

_CPU = torch.device("cpu")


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
    def __init__(self, run: Run, stage: Stage) -> None:
        self.run = run
        self.trainer = run.trainer
        self.stage = stage
        self.predictions: list[list[Any]] | None = None
        """Set this to an empty list to have it filled, with one list of step results for each loader."""
        self._self_fed = takes_dataloader_iter(getattr(run.module, f"{stage}_step"))
        in_fit = run.fn is TrainerFn.FITTING
        self._short_name = "val" if stage == "validation" else stage
        self._feeds: list[Feed] | None = None
        self._logger_steps: Counter[int] = Counter(run.trainer._progress.validation_rows if in_fit else {})
        self.take_hooks()

    def take_hooks(self) -> None:
        """Call this again whenever the run's hooks are bound anew."""
        run, stage = self.run, self.stage
        self._hooks = _StageHooks(*(getattr(run.hooks, f"on_{stage}_{name}") for name in _StageHooks._fields))
        self._step = getattr(run.hooks, f"strategy_{stage}_step")
        self._model_train = getattr(run.hooks, f"on_{stage}_model_train", run.restore_modes)

    def load(self) -> list[Feed]:
        """Get the loaders if they are missing or due a reload."""
        trainer = self.trainer
        reload_due = self.run.fn is TrainerFn.FITTING and self.run.sources.reload_due(self._short_name)
        if self._feeds is None or (reload_due and not trainer.sanity_checking):
            given = self.run.sources.request(self._short_name, "sequential")
            in_sequence = isinstance(given, CombinedLoader) and given.mode == "sequential"
            loaders = given.flattened if in_sequence else [given]
            if len(loaders) > 1 and (unaware := self.run.hooks.leaving_out("dataloader_idx", self.stage)):
                raise MisconfigurationException(
                    f"There are {len(loaders)} {self.stage} loaders, but `{unaware[0]}` cannot be told which one a "
                    "batch is from. Add the parameter `dataloader_idx=0` to it."
                )
            limit_name = f"limit_{self._short_name}_batches"
            self._feeds = [Feed(trainer, loader, limit_name, self_fed=self._self_fed) for loader in loaders]
            # Loaders that only the sanity check wanted do not put off the first reload.
            too_early = trainer.sanity_checking and (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1)
            if reload_due and not too_early:
                trainer._progress.loaded_at[self._short_name] = trainer.current_epoch
            trainer._batch_counts[self._short_name] = [feed.count() for feed in self._feeds]
        return self._feeds

    def evaluate(self) -> list[dict[str, float]]:
        """Run over every loader once, and return the epoch metrics of each."""
        trainer, ranks = self.trainer, self.trainer.strategy._ranks
        in_fit = trainer.state.fn is TrainerFn.FITTING
        if getattr(trainer, f"limit_{self._short_name}_batches") == 0:
            return []
        # Tensors made in inference mode could not be used by the training that follows.
        # Nor could gloo's threads write to them.
        on_gloo = ranks is not None and "gloo" in torch.distributed.get_backend()
        with torch.inference_mode() if trainer.inference_mode and not (in_fit or on_gloo) else torch.no_grad():
            feeds = self.load()
            for feed in feeds:
                feed.set_epoch(trainer.current_epoch)
            counts = trainer._batch_counts[self._short_name] = [feed.count() for feed in feeds]
            if trainer.sanity_checking:
                counts = [min(count, trainer.num_sanity_val_steps) for count in counts]
            if not trainer.strategy._on_any_rank(f"the start of {self.stage}", any(counts)):
                return []
            trainer.strategy._before_evaluation()
            outer_fetcher = trainer.data_fetcher
            logged = Collection(training=False, self_fed=self._self_fed)
            logged.note_filled_metrics(trainer._metrics.collection, "training")
            outer_metrics = trainer._metrics.switch_to(logged)
            try:
                results = self._evaluate(feeds, counts)
            finally:
                logged.reset()  # After a failure too, or torchmetrics objects would carry it into the next run.
            trainer._metrics.switch_to(outer_metrics)
            if in_fit:
                trainer.data_fetcher = outer_fetcher
            return results

    def _evaluate(self, feeds: list[Feed], counts: list[float]) -> list[dict[str, float]]:
        trainer, hooks, metrics = self.trainer, self._hooks, self.trainer._metrics
        fetcher = self._start(feeds[0], counts[0], 0)  # Early, so that workers load while the hooks run.
        self.run.remember_modes()
        hooks.model_eval()
        hooks.start()
        hooks.epoch_start()
        for index, (feed, count) in enumerate(zip(feeds, counts, strict=True)):
            if index:
                fetcher = self._start(feed, count, index)
            try:
                self._run_loader(fetcher, count, index, (index,) if len(feeds) > 1 else ())
            finally:
                fetcher._release()
            metrics.collection.compute_metrics()
            metrics.collection.note_filled_metrics(metrics.collection, f"loader {index}")
            if self.run.agreement is not None:
                self.run.agreement.after_evaluation_loader()
        if self.run.fn is TrainerFn.FITTING and not trainer.sanity_checking:
            trainer._progress.validation_pending = False  # From here on, a checkpoint resumes after this validation.
            trainer._progress.validation_rows = dict(self._logger_steps)
        metrics.end_epoch(trainer._progress.total_batches)
        hooks.epoch_end()

        rows = [metrics.collection.epoch_row(index) for index in range(len(feeds))]
        if trainer.loggers and not trainer.sanity_checking:
            self.run.send_to_loggers(metrics.collection.epoch_row(), default_step=trainer._progress.logger_step)
        hooks.end()
        metrics.reset_epoch()
        self._model_train()
        self.run.forget_modes()
        if trainer.state.fn is TrainerFn.FITTING:
            return []  # Nobody reads them, and making floats would wait for the device.
        return [{name: float(value) for name, value in row.items()} for row in rows]

    def _start(self, feed: Feed, count: float, index: int) -> DataFetcher:
        loop = "PredictionEpochLoop" if self.stage == "predict" else "EvaluationEpochLoop"
        row = f"[{loop}].{'sanity' if self.trainer.sanity_checking else self._short_name}_dataloader_idx_{index}"
        return feed.start(count, f"{row}_dataloader_iter", f"{row}_next")

    def _run_loader(self, fetcher: DataFetcher, count: float, index: int, which: tuple[int, ...]) -> None:
        """`which` holds the `dataloader_idx` argument, which hooks get only where there are several loaders."""
        trainer, logged = self.trainer, self.trainer._metrics.collection
        logged.dataloader_idx = index if which else None
        sends_rows = trainer.loggers and not trainer.sanity_checking
        agreement = self.run.agreement
        kept: list[Any] = []
        if self.predictions is not None:
            self.predictions.append(kept)

        def end_batch(outputs: Any, batch: Any, batch_idx: int) -> None:
            self._hooks.batch_end(outputs, batch, batch_idx, *which)
            if self.predictions is not None:
                kept.append(move_to_device(outputs, _CPU))
            if sends_rows:
                self.run.send_to_loggers(logged.take_step_row(), step=self._logger_steps[index])
                self._logger_steps[index] += 1

        if self._self_fed:
            batches = logged.batch = StepIterator(fetcher, count, index, indexed=trainer.indexed_dataloader_iter)
            for _ in _up_to(count):
                if agreement is not None:
                    agreement.before_evaluation_step()
                batch_idx = batches.fetched
                self._hooks.batch_start(batches.latest, batch_idx, *which)
                try:
                    outputs = batches.feed(self._step, batch_idx, *which)
                except EndOfData:
                    return
                end_batch(outputs, batches.latest, batch_idx)
                if batches.ended:
                    return
        else:
            batch_idx, transfer = 0, fetcher._transferring(self.run.transfer)
            fetch = partial(agreement.fetch_despite_signal, fetcher._next_or_end) if agreement else fetcher._next_or_end
            while (batch := fetch()) is not END:
                if agreement is not None:
                    agreement.before_evaluation_step()
                batch = logged.batch = transfer(batch, index)
                self._hooks.batch_start(batch, batch_idx, *which)
                end_batch(self._step(batch, batch_idx, *which), batch, batch_idx)
                batch_idx += 1


def _up_to(count: float) -> Iterator[int]:
    """`range`, for a count that may be infinite."""
    number = 0
    while number < count:
        yield number
        number += 1

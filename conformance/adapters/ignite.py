"""The adapter for Ignite's supervised trainer and evaluator."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ignite
import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events, _prepare_batch, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint, DiskSaver, EarlyStopping, HandlersTimeProfiler
from ignite.handlers.param_scheduler import LRScheduler
from ignite.metrics import Loss

from conformance.adapters.shared import (
    BATCH_END,
    EPOCH_END,
    TRANSFER,
    VALIDATION_END,
    StepModule,
    best_only,
    kept_folder,
    plain_early_stop,
    refuse_other_settings,
    refuse_what_is_fixed,
)
from conformance.contract import Capabilities, Feature, Profile, ProfileRow, Ranking, Unsupported
from conformance.kit import Kit
from conformance.scenario import Call, Scenario
from conformance.trainer_events import IGNITE

_EVENTS = {moment: Events[name] for name, moment in IGNITE.items()}
_STEPS = {"train": "module.training_step", "validation": "module.validation_step"}
_ON_EXCEPTION = "callback.on_exception"


class IgniteAdapter:
    def describe(self) -> Capabilities:
        events = (f"callback.on_{stage}_{moment}" for stage in _STEPS for moment in _EVENTS)
        return Capabilities(
            name="ignite",
            version=ignite.__version__,
            hooks=frozenset({*events, *_STEPS.values(), TRANSFER, _ON_EXCEPTION}),
            features=frozenset(
                {
                    *(Feature.VALIDATION, Feature.VALIDATE, Feature.VALIDATION_EVERY_N_EPOCHS),
                    *(Feature.BATCH_LIMITS, Feature.EVALUATION_LIMITS, Feature.STEP_LIMIT, Feature.STOP_REQUESTS),
                    *(Feature.ACCUMULATION, Feature.EPOCH_SCHEDULERS, Feature.SEVERAL_CALLBACKS, Feature.PROFILER),
                    *(Feature.STEP_SCHEDULERS, Feature.CHECKPOINTS, Feature.COUNTERS, Feature.REPEATED_CALLS),
                    *(Feature.RANKS, Feature.EARLY_STOPPING, Feature.RANKED_CHECKPOINTS),
                }
            ),
            reports=frozenset({"train_loss", "val_loss"}),
            transfers_before_batch_start=False,
            ends_epoch_at_step_limit=False,
            ends_epoch_at_stop=False,
            validates_before_epoch_end=False,
            restarts_limited_loader=False,
            closes_window_at_epoch_end=False,
            overrides=(
                "an EPOCH_COMPLETED handler runs the evaluator, since an engine does not validate by itself",
                "the last EXCEPTION_RAISED handler raises again, since an engine with such a handler would go on",
            ),
        )

    def run(self, scenario: Scenario, kit: Kit) -> Profile | None:
        if scenario.ranks > 1:
            idist.initialize("gloo")
        profilers: list[tuple[str, HandlersTimeProfiler]] = []
        for call in kit.calls():
            refuse_what_is_fixed(call, saves_at={BATCH_END, EPOCH_END, VALIDATION_END})
            if call.new_trainer:
                kit.controls = _Controls(kit, call)
                for stage, engine in kit.controls.engines.items() if scenario.profiled else ():
                    profilers.append((stage, HandlersTimeProfiler()))
                    profilers[-1][1].attach(engine)
            kit.attempt(kit.controls.entry_point(call))
        return _profile(profilers) if scenario.profiled else None


class _Controls:
    def __init__(self, kit: Kit, call: Call) -> None:
        self._kit = kit
        self._call = call
        self._first = call
        self._model = idist.auto_model(StepModule(kit)) if kit.scenario.ranks > 1 else StepModule(kit)
        self._saved: dict[str, Any] = {"model": self._model}
        self.engines = {"train": self._trainer(call), "validation": self._evaluator()}
        for stage, engine in self.engines.items():
            for index in range(kit.scenario.callbacks):
                for moment, event in _EVENTS.items():
                    hook = kit.hook(f"callback.on_{stage}_{moment}", index=index)
                    engine.add_event_handler(event, _handler(hook, with_batch=moment.startswith("batch")))
                if stage == "train" or not call.train:  # In training, an evaluator's exception reaches the trainer.
                    is_last = index == kit.scenario.callbacks - 1
                    told = _exception_handler(kit.hook(_ON_EXCEPTION, index=index), raises=is_last)
                    engine.add_event_handler(Events.EXCEPTION_RAISED, told)
        trainer = self.engines["train"]
        settings = call.settings
        trainer.add_event_handler(Events.EPOCH_COMPLETED(every=settings.check_val_every_n_epoch), self._validate)
        if kit.scenario.reports:
            trainer.add_event_handler(Events.ITERATION_COMPLETED(every=settings.log_every_n_steps), self._log_output)
        for name, handler in self._score_handlers().items():
            self._saved[name] = handler
            self.engines["validation"].add_event_handler(Events.COMPLETED, handler)

    def _score_handlers(self) -> dict[str, Any]:
        """Return Ignite's own handlers for ranking and early stopping, by the names that they are saved under."""
        kit = self._kit
        handlers = dict[str, Any]()
        if ranked := best_only(kit.scenario):
            self._sign = 1 if ranked.mode == "max" else -1  # It keeps the highest.
            saver = DiskSaver(kept_folder(kit), require_empty=False)
            handlers["best"] = Checkpoint(
                {"model": self._model}, saver, score_function=lambda engine: self._sign * kit.network.score()
            )
        if stop := plain_early_stop(kit.scenario):
            options: dict[str, Any] = {"threshold": stop.min_delta, "cumulative": True, "mode": stop.mode}
            trainer = self.engines["train"]
            handlers["stop"] = EarlyStopping(stop.patience, lambda engine: kit.network.score(), trainer, **options)
        return handlers

    def _prepare(self, batch: Any, device: Any, non_blocking: bool) -> tuple[Any, Any]:
        moved = self._kit.hook(TRANSFER, default=_to_cpu)(batch)
        return moved, batch["id"]

    def _trainer(self, call: Call) -> Engine:
        kit = self._kit
        window = call.settings.accumulate_grad_batches
        optimizer = kit.optimizer()
        trainer = create_supervised_trainer(
            self._model,
            optimizer,
            loss_fn=lambda outputs, target: outputs["loss"],
            prepare_batch=self._prepare,
            gradient_accumulation_steps=window,
        )
        self._saved |= {"trainer": trainer, "optimizer": optimizer}
        if kit.scheduler():
            self._saved["scheduler"] = LRScheduler(kit.scheduler())
            each_window = Events.ITERATION_STARTED(event_filter=lambda engine, batch: (batch - 1) % window == 0)
            due = Events.EPOCH_STARTED if kit.scenario.scheduler == "epoch" else each_window
            trainer.add_event_handler(due, self._saved["scheduler"])
        return trainer

    def _evaluator(self) -> Engine:
        mean = Loss(lambda loss, target: loss, output_transform=lambda pair: (pair[0]["loss"], pair[1]))
        metrics = {"loss": mean} if self._kit.scenario.reports else {}
        return create_supervised_evaluator(self._model, metrics, prepare_batch=self._prepare)

    def entry_point(self, call: Call) -> Callable[[], Any]:
        """Return a function that makes the call, or decline it."""
        if call.entry_point == "save_checkpoint":
            return self.save_checkpoint
        refuse_other_settings(call, self._first)
        self._call = call
        self._val_loader = self._loader("val")
        self._val_length = _epoch_length(call, "val")
        settings = call.settings
        if not call.train:
            return partial(self._resuming, {"model": self._model}, self._validate)
        limits = {other.settings.max_steps >= 0 for other in self._kit.scenario.calls if other.train}
        if call.resume and len(limits) > 1:
            raise Unsupported("The trainer cannot change between a limit on steps and one on epochs as it resumes.")
        if settings.max_steps > settings.max_epochs * (settings.batch_limit("train") or call.train[0].batches):
            raise Unsupported("The trainer takes a limit on steps or on epochs, not both.")
        length = {"max_iters": settings.max_steps} if settings.max_steps >= 0 else {"max_epochs": settings.max_epochs}
        run = partial(self.engines["train"].run, self._loader("train"), epoch_length=_epoch_length(call, "train"))
        return partial(self._resuming, self._saved, partial(run, **length))

    def _loader(self, stage: str) -> Any:
        if self._kit.scenario.ranks == 1 or not self._call.loaders(stage):
            return self._kit.loaders(stage)
        return idist.auto_dataloader(self._kit.dataset(stage), shuffle=False)

    def _resuming(self, objects: dict[str, Any], run: Callable[[], Any]) -> None:
        """Load these objects from the checkpoint if the call resumes, and then run."""
        if self._call.resume:
            Checkpoint.load_objects(objects, self._kit.checkpoint_path)
        run()

    def _validate(self) -> None:
        if self._call.val:
            evaluator = self.engines["validation"]
            evaluator.run(self._val_loader, epoch_length=self._val_length)
            if "loss" in evaluator.state.metrics:
                self._kit.reported("val_loss", evaluator.state.metrics["loss"])

    def _log_output(self, engine: Engine) -> None:
        """Report what the `OutputHandler` of each of Ignite's loggers writes."""
        self._kit.reported("train_loss", engine.state.output, engine.state.iteration)

    def counters(self) -> tuple[int, int]:
        state = self.engines["train"].state  # Both count from 1, and move on before their epoch or batch.
        return state.epoch - 1, state.iteration - 1

    def request_stop(self) -> None:
        self.engines["train"].terminate()

    def checkpoints(self) -> list[Path]:
        return list(kept_folder(self._kit).iterdir())

    def saved_weights(self, checkpoint: Path) -> Any:
        return torch.load(checkpoint)

    def ranking(self) -> Ranking:
        best = self._saved["best"]
        scores = [self._sign * score for score, _ in best.state_dict()["_saved"]]
        return Ranking(best.last_checkpoint, scores[-1] if scores else None)

    def save_checkpoint(self) -> None:
        path = self._kit.checkpoint_path
        saver = DiskSaver(path.parent, require_empty=False)
        Checkpoint(self._saved, saver, filename_pattern=path.name)(self.engines["train"])


def _epoch_length(call: Call, stage: str) -> int | None:
    """Return the stage's limit as an engine's `epoch_length`, or decline one that is no exact length."""
    limit = call.settings.batch_limit(stage)
    if limit is not None and call.loaders(stage) and not 0 < limit <= call.loaders(stage)[0].batches:
        raise Unsupported("The trainer has an exact epoch length, which cannot be zero or more than there is.")
    return limit


def _to_cpu(batch: Any) -> Any:
    return _prepare_batch((batch, ()), "cpu")[0]


def _handler(hook: Callable[..., Any], *, with_batch: bool) -> Callable[[Engine], None]:
    """Return an event handler that calls the hook."""

    def handler(engine: Engine) -> None:
        hook(**({"batch": engine.state.batch} if with_batch else {}))

    handler.__qualname__ = hook.__qualname__  # The profiler names its rows by it.
    return handler


def _exception_handler(hook: Callable[..., Any], *, raises: bool) -> Callable[[Engine, BaseException], None]:
    def handler(engine: Engine, exception: BaseException) -> None:
        hook(exception)
        if raises:  # An engine with such handlers leaves it to them to let the exception through.
            raise exception

    handler.__qualname__ = hook.__qualname__
    return handler


def _profile(profilers: list[tuple[str, HandlersTimeProfiler]]) -> Profile:
    """Return the rows of all engines' profilers as one profile."""
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for stage, profiler in profilers:
        times[f"Processing ({stage})", _STEPS[stage]] += profiler.processing_times
        times[f"Dataflow ({stage})", "fetch.train" if stage == "train" else "fetch.val"] += profiler.dataflow_times
        for handlers in profiler.event_handlers_times.values():
            for name in filter(lambda name: name.startswith("callback."), handlers):
                times[name, name] += handlers[name]
    return Profile(
        rows=tuple(
            ProfileRow(name=name, subjects=(subject,), calls=len(durations), total_time=sum(durations))
            for (name, subject), durations in times.items()
        )
    )

"""The adapter for Ignite's supervised trainer and evaluator."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import ignite
from ignite.engine import Engine, Events, _prepare_batch, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import HandlersTimeProfiler
from ignite.handlers.param_scheduler import LRScheduler

from conformance.contract import Capabilities, Feature, Profile, ProfileRow, Unsupported
from conformance.kit import Kit
from conformance.scenario import Call, Scenario

_EVENTS = {
    "start": Events.STARTED,
    "epoch_start": Events.EPOCH_STARTED,
    "batch_start": Events.ITERATION_STARTED,
    "batch_end": Events.ITERATION_COMPLETED,
    "epoch_end": Events.EPOCH_COMPLETED,
    "end": Events.COMPLETED,
}
_STEPS = {"train": "module.training_step", "validation": "module.validation_step"}
_TRANSFER = "module.transfer_batch_to_device"
_ON_EXCEPTION = "callback.on_exception"


class IgniteAdapter:
    def describe(self) -> Capabilities:
        events = (f"callback.on_{stage}_{moment}" for stage in _STEPS for moment in _EVENTS)
        return Capabilities(
            name="ignite",
            version=ignite.__version__,
            hooks=frozenset({*events, *_STEPS.values(), _TRANSFER, _ON_EXCEPTION}),
            features=frozenset(
                {
                    *(Feature.VALIDATION, Feature.VALIDATE, Feature.VALIDATION_EVERY_N_EPOCHS),
                    *(Feature.BATCH_LIMITS, Feature.EVALUATION_LIMITS, Feature.STEP_LIMIT, Feature.STOP_REQUESTS),
                    *(Feature.ACCUMULATION, Feature.EPOCH_SCHEDULERS, Feature.SEVERAL_CALLBACKS, Feature.PROFILER),
                }
            ),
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
        profilers: list[tuple[str, HandlersTimeProfiler]] = []
        for call in kit.calls():
            engines = {stage: self._engine(stage, call, kit) for stage in _STEPS if _has(call, stage)}
            start = self._training(engines, call, kit) if call.train else _evaluation(engines["validation"], call, kit)
            for stage, engine in engines.items() if scenario.profiled else ():
                profilers.append((stage, HandlersTimeProfiler()))
                profilers[-1][1].attach(engine)
            kit.attempt(start)
        return _profile(profilers) if scenario.profiled else None

    def _engine(self, stage: str, call: Call, kit: Kit) -> Engine:
        step, transfer = kit.hook(_STEPS[stage]), kit.hook(_TRANSFER, default=_to_cpu)
        shared: dict[str, Any] = {
            "prepare_batch": lambda batch, device, non_blocking: (transfer(batch), None),
            "model_fn": lambda model, batch: step(batch),
        }
        if stage == "train":
            engine = create_supervised_trainer(
                kit.network,
                kit.optimizer(),
                loss_fn=lambda outputs, target: outputs["loss"],
                gradient_accumulation_steps=call.settings.accumulate_grad_batches,
                **shared,
            )
        else:
            engine = create_supervised_evaluator(kit.network, **shared)
        for index in range(kit.scenario.callbacks):
            for moment, event in _EVENTS.items():
                hook = kit.hook(f"callback.on_{stage}_{moment}", index=index)
                engine.add_event_handler(event, _handler(hook, with_batch=moment.startswith("batch")))
            if stage == "train" or not call.train:  # In training, an evaluator's exception reaches the trainer.
                is_last = index == kit.scenario.callbacks - 1
                told = _exception_handler(kit.hook(_ON_EXCEPTION, index=index), raises=is_last)
                engine.add_event_handler(Events.EXCEPTION_RAISED, told)
        return engine

    def _training(self, engines: dict[str, Engine], call: Call, kit: Kit) -> Callable[[], Any]:
        trainer, settings = engines["train"], call.settings
        kit.controls = SimpleNamespace(request_stop=trainer.terminate)
        if settings.max_steps >= 0 and settings.accumulate_grad_batches > 1:
            raise Unsupported("The trainer's step limit counts batches, not optimizer steps.")
        if kit.scheduler():
            trainer.add_event_handler(Events.EPOCH_STARTED, LRScheduler(kit.scheduler()))
        if call.val:
            validate = _evaluation(engines["validation"], call, kit)
            when_due = Events.EPOCH_COMPLETED(every=settings.check_val_every_n_epoch)
            trainer.add_event_handler(when_due, lambda: validate())
        length = {"max_iters": settings.max_steps} if settings.max_steps >= 0 else {"max_epochs": settings.max_epochs}
        return partial(trainer.run, kit.loaders("train"), epoch_length=_epoch_length(call, "train"), **length)


def _has(call: Call, stage: str) -> bool:
    return bool(call.train if stage == "train" else call.val)


def _evaluation(evaluator: Engine, call: Call, kit: Kit) -> Callable[[], Any]:
    return partial(evaluator.run, kit.loaders("val"), epoch_length=_epoch_length(call, "val"))


def _epoch_length(call: Call, stage: str) -> int | None:
    limit = call.settings.batch_limit(stage)
    if limit is not None and not 0 < limit <= call.loaders(stage)[0].batches:
        raise Unsupported("The trainer has an exact epoch length, which cannot be zero or more than there is.")
    return limit


def _to_cpu(batch: Any) -> Any:
    return _prepare_batch((batch, ()), "cpu")[0]


def _handler(hook: Callable[..., Any], *, with_batch: bool) -> Callable[[Engine], None]:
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
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for stage, profiler in profilers:
        times[f"Processing ({stage})", _STEPS[stage]] += profiler.processing_times
        times[f"Dataflow ({stage})", "fetch.train" if stage == "train" else "fetch.val"] += profiler.dataflow_times
        for handlers in profiler.event_handlers_times.values():
            for name in filter(lambda name: name.startswith("callback."), handlers):
                times[name, name] += handlers[name]
    return Profile(
        rows=tuple(
            ProfileRow(name=name, subjects=(subject,), calls=len(each), total_time=sum(each))
            for (name, subject), each in times.items()
        )
    )

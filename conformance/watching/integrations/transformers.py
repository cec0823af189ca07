"""The `Trainer` of Transformers: its callbacks, and the methods that people override."""

import sys
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

from conformance.trainer_events import TRANSFORMERS
from conformance.watching.events import (
    Defined,
    Hook,
    HookCall,
    HooksFound,
    TransferFound,
    ValidationDue,
    When,
)
from conformance.watching.integration import Integration
from conformance.watching.integrations._hooks import HookedCall, WrappedHook, own_methods, wrap_entry_point
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.places import defined_at
from conformance.watching.runtime.static import attribute, defining_class
from spec.spelling import meant_hook

_STAGES = {"train": "train", "evaluate": "val", "predict": "predict"}
_STEPS = ("training_step", "prediction_step")
_TRANSFER = "_prepare_inputs"
_PHASES = {
    **dict.fromkeys((*_STEPS, "compute_loss", "compute_loss_func"), "forward"),
    **dict.fromkeys((_TRANSFER, "send_to_device"), "transfer"),
    **dict.fromkeys(("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"), "fetch"),
    **dict.fromkeys(("create_optimizer", "create_scheduler"), "optimizer"),
    **dict.fromkeys(("save_model", "_save_checkpoint", "_load_from_checkpoint"), "checkpoints"),
    "log": "logging",
}
_METRICS = ("compute_metrics", "preprocess_logits_for_metrics")
_ORDERED = {name: event.hook for name, event in TRANSFORMERS.items() if event.is_in_every_run}
_FOR_LIGHTNINGS_NAME = {hook: name for name, hook in _ORDERED.items()}


class Transformers(Integration):
    modules = ("transformers.trainer",)
    packages = ("transformers",)

    def attach(self, module: ModuleType) -> None:
        patcher = self.context.patcher
        callbacks = sys.modules["transformers.trainer_callback"]
        self.trainer_class: type = module.Trainer
        self.callback_class: type = callbacks.TrainerCallback
        self._wrap_entry_points(self.trainer_class)
        patcher.wrap(self.trainer_class, "__init__", lambda args, _: self._wrap_entry_points(type(args[0])))
        patcher.wrap(callbacks.CallbackHandler, "call_event", self._before_event, _after_event)

    def _wrap_entry_points(self, trainer_class: type) -> None:
        """Wrap a subclass's too, since it may evaluate without its base class's `evaluate`."""
        for kind in trainer_class.__mro__:
            if self.trainer_class in kind.__mro__:
                for name in _STAGES.keys() & vars(kind).keys():
                    if not self.context.patcher.has_wrapped(kind, name):
                        wrap_entry_point(self, kind, name, partial(self._begin, name))

    def _begin(self, name: str, arguments: dict[str, Any]) -> HookedCall | None:
        trainer = next(iter(arguments.values()))
        outer = self.context.position.call
        if isinstance(outer, _TrainerCall) and outer.is_call_of(trainer, name):
            return None  # An override has called the method that it overrides.
        self.context.position.name_trainer("transformers", sys.modules["transformers"].__version__)
        self.context.spans.add_phases(_PHASES)
        self._wrap_entry_points(type(trainer))
        if isinstance(outer, _TrainerCall) and name == "evaluate":
            outer.note_evaluation(is_validation=arguments.get("eval_dataset") is None)
        return _TrainerCall(self, name, trainer)

    def _before_event(self, args: Arguments, _: object) -> tuple["_TrainerCall", str] | None:
        call = self.context.position.call
        if not isinstance(call, _TrainerCall):
            return None
        call.before_event(args[1])
        return call, args[1]


def _after_event(token: tuple["_TrainerCall", str], *_: object) -> None:
    call, event = token
    call.after_event(event)


class _TrainerCall(HookedCall):
    def __init__(self, integration: Transformers, name: str, trainer: Any) -> None:
        super().__init__(integration, f"[Trainer].{name}")
        self._stage = _STAGES[name]
        self._trainer = trainer
        self._callback_class = integration.callback_class
        self._fired: set[str] = set()
        self._meant: dict[WrappedHook, str] = {}
        self._validation_due: When | None = None
        self._validated_at = -1
        self._events: dict[str, Hook] = {}
        if name == "train":
            for event, hook in _ORDERED.items():
                self._events[event] = Hook(self.number, event, event, site=f"callback.{hook}")
            self.context.emit(HooksFound("fit", tuple(self._events.values())))
        self._add_methods(integration.trainer_class)
        self._add_callbacks()
        if loaders := sys.modules.get("accelerate.data_loader"):
            self.context.time(loaders, "send_to_device", "[Trainer].send_to_device", self.patcher)

    @property
    def stage(self) -> str:
        return self._stage

    def counters(self) -> tuple[int, int]:
        return self.context.position.epoch, self._trainer.state.global_step

    def is_call_of(self, trainer: Any, name: str) -> bool:
        return trainer is self._trainer and self._stage == _STAGES[name] and not self.in_hook

    def _add_methods(self, trainer_class: type) -> None:
        trainer = self._trainer
        overrides = {
            name
            for name, method in own_methods(trainer, lambda kind: kind is trainer_class).items()
            if defining_class(trainer_class, name) and defined_at(method)
            if name not in _STAGES and not name.startswith("__")
        }
        for name in sorted(_PHASES.keys() | overrides):
            wrapped = self.wrap("Module", trainer, name)
            if wrapped is not None and name in _STEPS:
                wrapped.before = self._before_step
                wrapped.after = self._after_step
            elif wrapped is not None and name == _TRANSFER:
                wrapped.before = self._before_transfer
                if any(defined_at(attribute(trainer, step)) for step in (_TRANSFER, "compute_loss", "training_step")):
                    # The loader has moved the batch already, so Transformers' own hook changes nothing.
                    self.context.emit(TransferFound(wrapped.hook, changes_nothing=not wrapped.hook.place))
        for name in _METRICS:
            self.wrap("Metric", trainer, name)

    def _add_callbacks(self) -> None:
        events = [name for name in vars(self._callback_class) if name.startswith("on_")]
        for callback in filter(self.is_new, self._trainer.callback_handler.callbacks):
            methods = own_methods(callback, lambda kind: kind is self._callback_class)
            for name in [name for name in methods if name.startswith("on_")]:
                wrapped = self.wrap("Callback", callback, name)
                if wrapped is None or name in events:
                    continue
                if meant := _FOR_LIGHTNINGS_NAME.get(name) or meant_hook(name, events, methods):
                    self._meant[wrapped] = meant

    def before_event(self, event: str) -> None:
        self._fired.add(event)
        if event in ("on_train_begin", "on_epoch_begin"):
            self._add_callbacks()
            self.context.position.begin_epoch(int(self._trainer.state.epoch or 0))
        if event in ("on_step_begin", "on_epoch_begin", "on_train_end"):
            self._settle_validation(ran=0)
        if event in self._events:
            self.context.emit(HookCall(self._events[event]))

    def after_event(self, event: str) -> None:
        state = self._trainer.state
        control = self._trainer.control
        if control.should_epoch_stop or (control.should_training_stop and event != "on_step_end"):
            self.cut_short()
        if event in ("on_step_end", "on_epoch_end") and self._stage == "train":
            self.context.position.ask_trainer()
            if self._validation_due is None and self._is_validation_due(event):
                self._validation_due = self.context.position.when(self.called_at)
            if self._validated_at == state.global_step:  # A callback has run it.
                self._settle_validation(ran=1)

    def _is_validation_due(self, event: str) -> bool:
        state = self._trainer.state
        strategy = self._trainer.args.eval_strategy
        delay = self._trainer.args.eval_delay or 0
        if event == "on_step_end":
            return bool(
                strategy == "steps" and state.global_step % state.eval_steps == 0 and state.global_step >= delay
            )
        return bool(strategy == "epoch" and state.epoch >= delay)

    def note_evaluation(self, *, is_validation: bool) -> None:
        if is_validation:
            self._validated_at = self._trainer.state.global_step
        self._settle_validation(ran=1)

    def _settle_validation(self, *, ran: int) -> None:
        if self._validation_due is not None:
            self.context.emit(ValidationDue(1, ran, when=self._validation_due))
        self._validation_due = None

    def _before_transfer(self, wrapped: WrappedHook, _: Arguments) -> None:
        if self.step_stage:
            self.note_transfer(wrapped)

    def _before_step(self, *_: object) -> None:
        if not self.running:
            self.step_stage = self._stage
            self.count_step(self._stage)

    def _after_step(self, _: WrappedHook, result: object, error: BaseException | None) -> None:
        if not self.running:
            self.step_stage = None
            # In evaluation, Transformers' own subclasses prepare a batch twice.
            self.end_batch("train" if error is None and self._stage == "train" else None)

    def finish(self, *, succeeded: bool) -> None:
        self.emit_end(succeeded=succeeded, defined=self._defined(), occasions={*self._fired, *self.stepped_stages})

    def _defined(self) -> Iterator[Defined]:
        for wrapped in self.hooks:
            if not wrapped.hook.place:
                continue
            if meant := self._meant.get(wrapped):
                yield wrapped.defined(meant, f"Transformers has no such event: did you mean {meant}?")
            elif wrapped.owner == "Callback":
                yield wrapped.defined(wrapped.name)
            elif wrapped.name == "compute_loss":
                yield wrapped.defined("train")

"""The `Trainer` of Transformers: its callbacks, and the methods that people override."""

import sys
from functools import partial
from typing import Any

from conformance.trace import Kind, When
from conformance.watching.session import defined_at
from conformance.watching.trainers.hooks import (
    Hook,
    HookedCall,
    Order,
    Parts,
    Transfers,
    meant_hook,
    own_methods,
    patch_entry_point,
)

_STAGES = {"train": "train", "evaluate": "val", "predict": "predict"}
_STEPS, _TRANSFER = ("training_step", "prediction_step"), "_prepare_inputs"
_METHODS = {
    **dict.fromkeys((*_STEPS, "compute_loss", "compute_loss_func"), "forward"),
    **dict.fromkeys((_TRANSFER, "send_to_device"), "transfer"),
    **dict.fromkeys(("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"), "fetch"),
    **dict.fromkeys(("create_optimizer", "create_scheduler"), "optimizer"),
    **dict.fromkeys(("save_model", "_save_checkpoint", "_load_from_checkpoint"), "checkpoints"),
    "log": "logging",
}
_METRICS = ("compute_metrics", "preprocess_logits_for_metrics")
_EVENTS = {
    "on_train_begin": "on_train_start",
    "on_epoch_begin": "on_train_epoch_start",
    "on_step_begin": "on_train_batch_start",
    "on_step_end": "on_train_batch_end",
    "on_epoch_end": "on_train_epoch_end",
    "on_train_end": "on_train_end",
}
"""Those of every training run, with their names in the lifecycle."""


def attach(parts: Parts, module: Any) -> None:
    session, callbacks = parts.session, sys.modules["transformers.trainer_callback"]

    patched: set[type] = set()

    def begin(name: str, arguments: dict[str, Any]) -> _Call | None:
        trainer, outer = next(iter(arguments.values())), session.entry
        trainer = trainer[0] if isinstance(trainer, tuple) else trainer  # A decorator's `*args`.
        if isinstance(outer, _Call) and outer.is_call_of(trainer, name):
            return None  # An override has called the method that it overrides.
        session.trainer = "transformers", sys.modules["transformers"].__version__
        session.recorder.phases |= _METHODS
        patch_entry_points(type(trainer))
        if isinstance(outer, _Call) and name == "evaluate":
            outer.evaluated(is_validation=arguments.get("eval_dataset") is None)
        return _Call(parts, name, trainer, module.Trainer, callbacks.TrainerCallback)

    def patch_entry_points(trainer_class: type) -> None:
        """A subclass may evaluate without its base class's `evaluate`."""
        for kind in [
            each for each in trainer_class.__mro__ if issubclass(each, module.Trainer) and each not in patched
        ]:
            patched.add(kind)
            for name in _STAGES.keys() & vars(kind).keys():
                patch_entry_point(parts, kind, name, partial(begin, name))

    def before_event(args: Any, _: Any) -> Any:
        if isinstance(call := session.entry, _Call):
            call.before_event(args[1])
            return call, args[1]
        return None

    patch_entry_points(module.Trainer)
    session.patch(module.Trainer, "__init__", lambda args, _: patch_entry_points(type(args[0])), session.stop)
    session.patch(
        callbacks.CallbackHandler, "call_event", before_event, lambda token, *_: token[0].after_event(token[1])
    )
    if loaders := sys.modules.get("accelerate.data_loader"):
        session.patches.set(
            loaders, "send_to_device", session.timed(loaders.send_to_device, "[Trainer].send_to_device")
        )


class _Call(HookedCall):
    def __init__(self, parts: Parts, name: str, trainer: Any, trainer_class: type, callback_class: type) -> None:
        super().__init__(parts, f"[Trainer].{name}")
        self.stage, self._trainer, self._callback_class = _STAGES[name], trainer, callback_class
        self._transfers = Transfers(self.session)
        self._order = Order(self.session, "fit", [f"callback.{each}" for each in _EVENTS.values() if name == "train"])
        self._fired: set[str] = set()
        self._strays: dict[Hook, str] = {}
        self._due: When | None = None
        self._validated_at = -1
        overrides = [
            each for each in own_methods(trainer, lambda kind: kind is trainer_class) if hasattr(trainer_class, each)
        ]
        is_leaf = [each for each in overrides if each not in _STAGES and not each.startswith("__")]
        for method in {*_METHODS, *(each for each in is_leaf if defined_at(getattr(trainer, each)))}:
            if callable(getattr(trainer, method, None)):
                hook = self.wrap("Module", trainer, method, self._before, self._after)
                if method == _TRANSFER and (
                    hook.place or defined_at(trainer.compute_loss) or defined_at(trainer.training_step)
                ):
                    # The loader has moved the batch already, so Transformers' own hook changes nothing.
                    self._transfers.judge(hook, is_harmless=not hook.place)
        for method in _METRICS:
            if callable(getattr(trainer, method, None)):
                self.wrap("Metric", trainer, method)
        self._add_callbacks()

    def is_call_of(self, trainer: Any, name: str) -> bool:
        return trainer is self._trainer and self.stage == _STAGES[name] and not self.in_hook

    def position(self) -> tuple[int, int]:
        state = self._trainer.state
        return self.session.epoch, state.global_step

    def _add_callbacks(self) -> None:
        events = [name for name in vars(self._callback_class) if name.startswith("on_")]
        for callback in filter(self.is_new, self._trainer.callback_handler.callbacks):
            methods = own_methods(callback, lambda kind: kind is self._callback_class)
            for name in [each for each in methods if each.startswith("on_")]:
                hook = self.wrap("Callback", callback, name)
                # Lightning's names are the usual mistake.
                translated = {theirs: ours for ours, theirs in _EVENTS.items()}.get(name)
                if name not in events and (meant := translated or meant_hook(name, events, methods)):
                    self._strays[hook] = meant

    def before_event(self, event: str) -> None:
        self._fired.add(event)
        if event in ("on_train_begin", "on_epoch_begin"):
            self._add_callbacks()
            self.session.epoch = int(self._trainer.state.epoch or 0)
        if event in ("on_step_begin", "on_epoch_begin", "on_train_end"):
            self._report_validation(ran=0)
        if event in _EVENTS:
            self._order.see(f"callback.{_EVENTS[event]}", event)

    def after_event(self, event: str) -> None:
        state, arguments, control = self._trainer.state, self._trainer.args, self._trainer.control
        if control.should_epoch_stop or (control.should_training_stop and event != "on_step_end"):
            self._order.is_judged = False
        if event in ("on_step_end", "on_epoch_end") and self.stage == "train":
            strategy, delay = arguments.eval_strategy, arguments.eval_delay or 0
            if event == "on_step_end":
                is_due = (
                    strategy == "steps" and state.global_step % state.eval_steps == 0 and state.global_step >= delay
                )
            else:
                is_due = strategy == "epoch" and state.epoch >= delay
            self.session.catch_up()
            if is_due and self._due is None:
                self._due = self.session.when(self.called_at)
            if self._validated_at == state.global_step:  # A callback has run it.
                self._report_validation(ran=1)

    def evaluated(self, *, is_validation: bool) -> None:
        self._validated_at = self._trainer.state.global_step if is_validation else self._validated_at
        self._report_validation(ran=1)

    def _report_validation(self, *, ran: int) -> None:
        if self._due is not None:
            self.session.emit(Kind.VALIDATION_DUE, due=1, ran=ran, why="", when=self._due)
        self._due = None

    def _before(self, hook: Hook, args: Any, _: Any) -> None:
        if hook.name == _TRANSFER and self.in_step:
            self._transfers.ran(hook)
        elif hook.name in _STEPS and not self.running:
            self.in_step = True
            self.count_step()

    def _after(self, hook: Hook, _: Any, error: BaseException | None) -> None:
        if hook.name in _STEPS and not self.running:
            self.in_step = False
            # In evaluation, Transformers' own subclasses prepare a batch twice.
            self._transfers.end_batch("train" if error is None and self.stage == "train" else None)

    def finish(self, *, succeeded: bool) -> None:
        self._transfers.settle()
        self._order.settle(self.called_at, succeeded=succeeded)
        for hook in self.hooks:
            if hook.place and hook.row.startswith("[Callback]"):
                meant = self._strays.get(hook)
                why = f", as Transformers has no such event: did you mean {meant}?" if meant else ""
                self.report_hook(hook, came=succeeded and (meant or hook.name) in self._fired, why=why)
            elif hook.place and hook.name == "compute_loss":
                self.report_hook(hook, came=succeeded and bool(self.steps["train"]))

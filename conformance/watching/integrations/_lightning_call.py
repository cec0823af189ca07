"""One call of `fit`, `validate`, `test` or `predict`: its hooks, its batches and its epochs."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from conformance.watching.events import (
    Defined,
    HookCall,
    HooksFound,
    SchedulerHandover,
    TransferFound,
    ValidationDue,
)
from conformance.watching.integration import Integration
from conformance.watching.integrations import _own_spans, _reference
from conformance.watching.integrations._hooks import WrappedHook
from conformance.watching.integrations._lightning_fetches import Fetches, FetchingCall
from conformance.watching.integrations._lightning_hooks import (
    RECORDS,
    STEPS,
    TRANSFERS,
    Lookalike,
    choose,
    is_in_lifecycle,
    occasion_of,
)
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.places import users_call
from conformance.watching.runtime.reading import peek
from conformance.watching.runtime.static import attribute, code_of, defining_class, is_a, parts_of
from conformance.watching.runtime.tensors import first_tensor, identity_of
from conformance.watching.sensors.models import modules_of
from spec import REGISTRY, Default, Occasion, Owner

ENTRY_POINTS = ("fit", "validate", "test", "predict")
_STAGES = {"train": "train", "sanity_check": "sanity", "validate": "val", "test": "test", "predict": "predict"}
_MOVE = next(name for name in TRANSFERS if RECORDS[name].default is Default.BUILT_IN)
_LOGGER_METHODS = ("log_metrics", "log_hyperparams", "save", "finalize")
_NO_VALIDATION_LOADER = "no validation loader"
"""The occasion of a method that looks like `val_dataloader`: validation is on, and has no data."""


def is_lightning(trainer_class: type) -> bool:
    """Return False for the reference trainer."""
    return defining_class(trainer_class, "_run_stage") is not None


@dataclass
class _Epoch:
    steps: int = 0
    validations: int = 0
    is_cut_short: bool = False


class LightningCall(FetchingCall):
    times_forward = False

    def __init__(self, integration: Integration, library: Any, trainer: Any, entry_point: str) -> None:
        super().__init__(integration, f"[Trainer].{entry_point}")
        self.trainer = trainer
        self.fetches = Fetches(self, trainer)
        self._library = library
        self._entry_point = entry_point
        self._stage: tuple[object, str | None] = None, None
        self._first_transfer = _MOVE
        self._last_transfer = _MOVE
        self._lookalikes: dict[WrappedHook, Lookalike] = {}
        self._added_late: set[int] = set()
        """The ids of callbacks that were added during the run, and may have missed their occasions."""
        self._stepped_in: str | None = None
        """The stage, once a step has got the current batch."""
        self._transferred: object = None
        """That batch, for as long as the trainer holds it too: from the last transfer hook to the step's end."""
        self._earlier_forms: list[Hashable] = []
        """What the other transfer hooks have made of it."""
        self._routine: tuple[WrappedHook, str] | None = None
        """The only transfer hook and the stage of the batch before, while the current batch is like it."""
        self._fetches_at_batch = -1
        """How many batches had been fetched when the current one began."""
        self._feeding_itself: set[str | None] = set()
        """The stages whose step takes `dataloader_iter`."""
        self._called_by_such_a_step: set[WrappedHook] = set()
        self._repeated_step: WrappedHook | None = None
        """The latest hook of the lifecycle, if that was a step."""
        self._repetitions = 0
        self._epoch = _Epoch()
        self._epochs = 0
        self._schedulers: list[int | None] = []
        self._backward_passes_before = self.context.position.backward_passes
        self._updates_before = self.context.position.updates
        self._is_finished = False
        self._landmarks = {
            "on_validation_start": self._start_validation,
            "on_validation_end": self._end_validation,
            "on_train_epoch_end": self._end_epoch,
        }
        """What to do at the hooks that show where the run stands."""

    @property
    def stage(self) -> str | None:
        stage = self.trainer.state.stage
        if stage is not self._stage[0]:
            self._stage = stage, _STAGES.get(getattr(stage, "value", stage))
        return self._stage[1]

    @property
    def _is_automatic(self) -> bool:
        return peek(self.model, "automatic_optimization") is not False

    def counters(self) -> tuple[int, int]:
        return self.trainer.current_epoch, self.trainer.global_step

    # Finding the hooks.

    def find_hooks(self, module: Any, datamodule: Any) -> None:
        trainer = self.trainer
        module = self.sensors.models.unwrap(module)
        if not is_a(module, self._library.LightningModule):
            return
        self.model = module
        self._add(Owner.MODULE, module)
        self._add(Owner.DATAMODULE, datamodule)
        self._add(Owner.STRATEGY, trainer.strategy)
        self._add(Owner.PRECISION, trainer.precision_plugin)
        for callback in trainer.callbacks:
            self._add(Owner.CALLBACK, callback)
        for logger in trainer.loggers:
            for name in _LOGGER_METHODS:
                self.wrap("Logger", logger, name)
        layers = [layer for _, layer in modules_of(module)]
        for layer in layers:
            is_metric = all(defining_class(type(layer), name) for name in ("compute", "reset"))
            if is_metric and not defining_class(type(layer), "sync_context"):  # Torchmetrics has its own integration.
                self.wrap("Metric", layer, "compute")
        self._announce_transfers(module, datamodule)
        _own_spans.attach(self, trainer.profiler, [*layers, datamodule, *trainer.callbacks])
        if not is_lightning(type(trainer)):
            _reference.attach(self, trainer)

    def _add(self, owner: Owner, host: Any, *, is_late: bool = False) -> None:
        if not self.is_new(host):
            return
        chosen = choose(self._library, owner, host, getattr(self.trainer, "registry", REGISTRY))
        names = chosen.hooks | chosen.lookalikes.keys()
        if owner is Owner.MODULE:
            names |= self._followed_defaults()
            self._time_defaults(host, names)
        has_order = not (is_late or owner.is_component) and self._entry_point in ENTRY_POINTS
        declared = {hook.name for _, hook in REGISTRY.sites(owner)}
        found = []
        for name in sorted(names):
            is_ordered = has_order and name in declared and name not in chosen.lookalikes and is_in_lifecycle(name)
            wrapped = self.wrap(owner.label, host, name, f"{owner}.{name}" if is_ordered else "")
            if wrapped is not None:
                found.append(wrapped.hook)
                self._listen_to(wrapped)
                if name in chosen.lookalikes:
                    self._lookalikes[wrapped] = chosen.lookalikes[name]
        self.title_of(host, "")  # One without hooks is known too.
        if is_late:
            self._added_late.add(id(host))
        ordered = tuple(hook for hook in found if hook.site)
        if ordered and any(hook.place for hook in found):
            self.context.emit(HooksFound(self._entry_point, ordered))

    def _followed_defaults(self) -> set[str]:
        """Return the module's hooks that are followed even if nobody overrides them."""
        names = {_MOVE, *self._landmarks}
        return names | {"predict_step"} if self._entry_point == "predict" else names

    def _time_defaults(self, module: Any, followed: set[str]) -> None:
        """Give some defaults a row and no more. The reference trainer would take a wrapper for an override."""
        self.backward_row = f"[{Owner.MODULE.label}]{self.title_of(module, 'backward')}"
        if not is_lightning(type(self.trainer)):
            return
        for name in {"optimizer_step", "lr_scheduler_step"} - followed:
            self.context.time(type(module), name, f"[{Owner.MODULE.label}]{self.title_of(module, name)}", self.patcher)

    def _listen_to(self, wrapped: WrappedHook) -> None:
        name = wrapped.name
        if name in TRANSFERS:
            wrapped.before = self._before_transfer
            wrapped.after = self._after_transfer
        elif is_in_lifecycle(name):
            wrapped.before = self._before_moment
        if name in STEPS and wrapped.host is self.model:
            wrapped.before = self._before_own_step
            wrapped.after = self._after_step
        elif name == "on_train_batch_start":
            wrapped.after = self._after_batch_start
        elif name == "configure_callbacks":
            wrapped.after = self._after_configuring_callbacks

    def _announce_transfers(self, module: Any, datamodule: Any) -> None:
        transfers = [wrapped for wrapped in self.hooks if wrapped.name in TRANSFERS]
        names = sorted((wrapped.name for wrapped in transfers), key=TRANSFERS.index)
        self._first_transfer = names[0]
        self._last_transfer = names[-1]
        moves = [wrapped for wrapped in transfers if wrapped.name == _MOVE]
        due = [wrapped for wrapped in transfers if wrapped.hook.place]
        if not due and len(moves) == 1:
            due = moves
        if not getattr(self.trainer, "overlap_transfer", False):  # That transfers each batch ahead of its turn.
            for wrapped in due:
                self.context.emit(TransferFound(wrapped.hook))
        mover = next((wrapped for wrapped in moves if wrapped.host is datamodule), moves[0])
        idle = [f"[{Owner.MODULE.label}]{self.title_of(module, name)}" for name in TRANSFERS if name not in names]
        self.context.spans.add_idle_rows(mover.row, idle)

    def _after_configuring_callbacks(self, _: WrappedHook, result: Any, error: object) -> None:
        for callback in parts_of(result) or [result]:
            self._add(Owner.CALLBACK, callback)

    # The hooks' calls.

    def _caller_of(self, wrapped: WrappedHook) -> WrappedHook | None:
        """Return the running hook whose own code has called this one."""
        for running in reversed(self.running):
            # The trainer itself calls hooks from inside these.
            is_component = running.owner in (Owner.STRATEGY.label, Owner.PRECISION.label)
            if not (is_component or (running.name == "optimizer_step" and wrapped.name in STEPS)):
                return running
        return None

    def _before_moment(self, wrapped: WrappedHook, _: Arguments) -> None:
        caller = self._caller_of(wrapped) if self.running else None
        if caller is None and wrapped.host is self.model and wrapped.name in STEPS:
            self._before_step(wrapped)
        elif caller is None and wrapped.name in self._landmarks:
            self._landmarks[wrapped.name](wrapped)
        if not wrapped.hook.site:
            return
        self._repeated_step = None
        if caller is None:
            self.context.emit(wrapped.usual_call)
        elif not users_call():
            self.cut_short()  # A hook has started one of the trainer's loops, as a rate finder does.
        elif not _is_borrowed(wrapped, caller):
            self.context.emit(HookCall(wrapped.hook, caller.hook))

    def _before_own_step(self, wrapped: WrappedHook, args: Arguments) -> None:
        """As `_before_moment`. Steps come in a loop, so a third in a row can tell nothing new of the hooks' order."""
        if self.running:
            self._before_moment(wrapped, args)
            return
        self._before_step(wrapped)
        if wrapped is not self._repeated_step:
            self._repeated_step = wrapped
            self._repetitions = 0
        if self._repetitions < 2 and wrapped.hook.site:
            self._repetitions += 1
            self.context.emit(wrapped.usual_call)

    def _start_validation(self, wrapped: WrappedHook) -> None:
        self._epoch.validations += wrapped.host is self.model and self.stage == "val"
        self._set_evaluating(True)

    def _end_validation(self, _: WrappedHook) -> None:
        self._set_evaluating(False)

    def _set_evaluating(self, evaluating: bool) -> None:
        if self._entry_point == "fit" and self.context.position.is_outermost(self):
            self.context.spans.recorder.set_evaluating(evaluating)

    def _after_batch_start(self, _: WrappedHook, result: Any, error: object) -> None:
        if type(result) is int and result == -1:
            self.cut_short()

    def hook_failed(self) -> None:
        self.cut_short()

    def cut_short(self) -> None:
        self._epoch.is_cut_short = True
        super().cut_short()

    # Batches.

    def note_training_pass(self) -> None:
        self._note_schedulers()

    def _before_transfer(self, wrapped: WrappedHook, args: Arguments) -> None:
        if (wrapped, self._stepped_in) == self._routine and not self.running:
            self._stepped_in = None  # Ending the batch and noting this call would change nothing else.
            self._fetches_at_batch = self.fetches.batches
            return
        self._routine = None
        caller = self._caller_of(wrapped) if self.running else None
        is_first = caller is None and wrapped.name == self._first_transfer
        if is_first and (self._stepped_in or self._fetches_at_batch != self.fetches.batches):
            stage = self._stepped_in
            self._end_batch()
            self._fetches_at_batch = self.fetches.batches
            if stage and wrapped.name == self._last_transfer and self._latest_ending == (stage, (wrapped.hook,), None):
                self._routine = wrapped, stage
        if caller is None or caller.name in TRANSFERS:
            self.note_transfer(wrapped)
            return
        if self.stage in self._feeding_itself:
            self._called_by_such_a_step.add(wrapped)
        if args and self._is_current_batch(args[0]):
            self.note_transfer(wrapped)

    def _is_current_batch(self, given: object) -> bool:
        tensor = first_tensor(given)
        if tensor is None:
            return given is not None and given is self._transferred
        return tensor is first_tensor(self._transferred) or identity_of(tensor) in self._earlier_forms

    def _after_transfer(self, wrapped: WrappedHook, result: Any, _: object) -> None:
        if self.step_stage:
            return
        if wrapped.name == self._last_transfer:
            self._transferred = result
        elif wrapped.hook.place and (tensor := first_tensor(result)) is not None:
            self._earlier_forms.append(identity_of(tensor))

    def _end_batch(self) -> None:
        stage = self._stepped_in
        self.end_batch(None if stage in self._feeding_itself else stage)
        self._stepped_in = None
        self._transferred = None
        self._earlier_forms.clear()
        self._routine = None

    def _before_step(self, wrapped: WrappedHook) -> None:
        if wrapped.calls == 1:
            self._prepare_first_step(wrapped)
        if self._stepped_in and self._fetches_at_batch != self.fetches.batches:  # No transfer has announced it.
            self._end_batch()
        if not self._stepped_in:  # A closure, or a second optimizer, takes the same batch again.
            stage = self._stepped_in = self.stage or "train"
            self._fetches_at_batch = self.fetches.batches
            self._epoch.steps += stage == "train"
            self.count_step(stage)
        self.step_stage = self._stepped_in

    def _prepare_first_step(self, wrapped: WrappedHook) -> None:
        code = code_of(attribute(wrapped.host, wrapped.name))
        if code is not None and "dataloader_iter" in code.co_varnames[: code.co_argcount]:
            self._feeding_itself |= {"sanity", "val"} if self.stage == "sanity" else {self.stage}
        self.context.spans.time_on(self.trainer.strategy.root_device)

    def _after_step(self, *_: object) -> None:
        for outer in self.running:
            if outer.name in STEPS and outer.host is self.model:
                return  # One step has borrowed another.
        self.step_stage = None
        self._transferred = None

    # Epochs, and the call's end.

    def _end_epoch(self, wrapped: WrappedHook) -> None:
        if wrapped.host is not self.model:
            return
        epoch = self._epoch
        self._epoch = _Epoch()
        self._epochs += 1
        self.context.position.ask_trainer()
        for callback in self.trainer.callbacks:
            self._add(Owner.CALLBACK, callback, is_late=True)
        when = self.context.position.when(self.called_at)
        due = self._validations_due(epoch)
        self.context.emit(ValidationDue(due, epoch.validations, self.fetches.has_run_dry, when))

    def _validations_due(self, epoch: _Epoch) -> int:
        trainer = self.trainer
        every = trainer.check_val_every_n_epoch
        interval = trainer.val_check_interval
        batches = trainer.num_val_batches
        is_stopped = trainer.should_stop or epoch.is_cut_short or 0 <= (trainer.max_steps or -1) <= trainer.global_step
        is_resumed = self._epochs == 1 and trainer.ckpt_path
        has_data = trainer.enable_validation and (not batches or any(batches))
        if is_stopped or is_resumed or not (has_data and every) or (trainer.current_epoch + 1) % every:
            return 0
        if type(interval) is int:
            return epoch.steps // interval
        if type(interval) is float and not getattr(trainer, "_val_check_time_interval", None):
            return min(epoch.steps, int(1 / interval))
        return 0

    def _note_schedulers(self) -> None:
        if self._is_automatic:
            schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
            self._schedulers = list(
                dict.fromkeys([*self._schedulers, *map(self.sensors.schedulers.number_of, schedulers)])
            )

    def finish(self, *, succeeded: bool) -> None:
        if self._is_finished or self.model is None:
            return
        self._is_finished = True
        self._end_batch()
        # The trainer transfers nothing for a step that feeds itself, so the step has to, at least once.
        if self._feeding_itself and any(wrapped.name in TRANSFERS and wrapped.hook.place for wrapped in self.hooks):
            for wrapped in self._called_by_such_a_step:
                self.note_transfer(wrapped)
            self.end_batch(max(map(str, self._feeding_itself)))
        self._note_schedulers()
        if not any(hook.name == "lr_scheduler_step" and hook.hook.place and hook.calls for hook in self.hooks):
            for number in self._schedulers:
                if number is not None:
                    self.context.emit(SchedulerHandover(number))
        succeeded = succeeded and not self.trainer.interrupted
        self.emit_end(succeeded=succeeded, defined=self._defined(), occasions=self._occasions())

    def _defined(self) -> Iterator[Defined]:
        """Yield the user's hooks, each with the occasion that it is due on."""
        present = {id(callback) for callback in self.trainer.callbacks} - self._added_late
        # A resumed run enters its first epoch past the start, and a run that is cut short leaves a batch unended.
        excused = {"on_train_epoch_start"} if self.trainer.ckpt_path and self._epochs < 2 else set()
        if self._epoch.is_cut_short:
            excused.add("on_train_batch_end")
        for wrapped in self.hooks:
            is_callback = wrapped.owner == Owner.CALLBACK.label
            is_users = is_callback or wrapped.owner in (Owner.MODULE.label, Owner.DATAMODULE.label)
            if not (is_users and wrapped.hook.place):
                continue
            name, obstacle = self._lookalikes.get(wrapped, (wrapped.name, ""))
            occasion = occasion_of(name)
            if obstacle and name in TRANSFERS:  # Under its right name, it is due on each batch.
                occasion = Occasion.RUN
            elif obstacle and name == "val_dataloader":
                occasion = _NO_VALIDATION_LOADER
            elif not (obstacle or self._is_automatic) and occasion in (Occasion.UPDATE, Occasion.SCHEDULER):
                obstacle = "optimization is manual"
            if name in excused or (is_callback and id(wrapped.host) not in present):
                occasion = None
            yield wrapped.defined(occasion, obstacle)

    def _occasions(self) -> set[str]:
        trainer = self.trainer
        position = self.context.position
        has_trained = "train" in self.stepped_stages
        loaders = trainer.val_dataloaders
        has_no_loader = loaders is None or (type(loaders) in (list, tuple, dict) and not loaders)
        have_come = {
            Occasion.RUN: bool(self.stepped_stages),
            Occasion.BACKWARD: has_trained and position.backward_passes > self._backward_passes_before,
            Occasion.UPDATE: has_trained and position.updates > self._updates_before,
            Occasion.SCHEDULER: bool(self._epochs and trainer.lr_scheduler_configs and not self._schedulers),
            _NO_VALIDATION_LOADER: has_trained and bool(trainer.limit_val_batches) and has_no_loader,
        }
        return {*self.stepped_stages, *(occasion for occasion, has_come in have_come.items() if has_come)}


def _is_borrowed(wrapped: WrappedHook, caller: WrappedHook) -> bool:
    """Return whether a hook is called for what it does, with no event implied.

    That is so for a step, for an object's own hook, and for another stage's.
    """
    if wrapped.name in STEPS or (wrapped.host is caller.host and caller.name not in STEPS):
        return True
    return caller.name not in RECORDS or RECORDS[wrapped.name].stage != RECORDS[caller.name].stage

"""Lightning from 1.6 on, and the reference trainer, which has its API. It goes by what a release has."""

import inspect
import re
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch

from conformance.trace import Kind
from conformance.watching.fingerprints import first_tensor
from conformance.watching.loaders import Followed, fetch_row
from conformance.watching.session import defined_at, users_call
from conformance.watching.torch_private import COMPILED_MODULE
from conformance.watching.trainers import lightning_fetches, own_spans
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
from spec import REGISTRY, Owner, Phase, Stage

_ENTRY_POINTS = ("fit", "validate", "test", "predict")
_STAGES = {"train": "train", "sanity_check": "sanity", "validate": "val", "test": "test", "predict": "predict"}
_RECORDS = {hook.name: hook for hook in reversed(REGISTRY.hooks)}
_STEPS = {stage.step_name for stage in Stage}
_TRANSFERS = [hook.name for hook in REGISTRY.hooks if hook.phase is Phase.TRANSFER and Owner.MODULE in hook.owners]
_NOTICE = re.compile(r"on_(fit|train|validation|test|predict)(_epoch|_batch)?_(start|end)")
_TRAINING_FETCH = fetch_row("train")
_MOVE = "transfer_batch_to_device"
_ALWAYS = (_MOVE, "on_validation_start", "on_validation_end", "on_train_epoch_end")
"""Defaults that do a step's work, or that show where a run stands."""
_OLD_HOOKS = {each.name: each for each in REGISTRY.removed}
_OCCASIONS = {
    **dict.fromkeys(("backward", "on_before_backward", "on_after_backward"), "backward"),
    **dict.fromkeys(("optimizer_step", "on_before_optimizer_step", "configure_gradient_clipping"), "update"),
    **dict.fromkeys(("on_before_zero_grad", "optimizer_zero_grad"), "update"),
    **dict.fromkeys(("setup", "teardown", "configure_model", "configure_callbacks"), "any"),
    "lr_scheduler_step": "scheduler",
}


def attach(parts: Parts, library: Any) -> None:
    session, is_lightning = parts.session, hasattr(library.Trainer, "_run_stage")
    name = {"pytorch_lightning": "pytorch-lightning", "lightning.pytorch": "lightning"}.get(
        library.__name__, "reference"
    )

    def begin(entry_point: str, arguments: dict[str, Any]) -> Call:
        session.trainer = name, library.__version__ if is_lightning else REGISTRY.version
        call = Call(parts, library, arguments["self"], entry_point)
        if not is_lightning:
            given = [each for each in arguments.values() if isinstance(each, library.LightningDataModule)]
            model = arguments.get("model")
            call.find_hooks(call.trainer.lightning_module if model is None else model, [*given, None][0])
        return call

    def before_run(args: Any, kwargs: Any) -> Any:
        """Only now does Lightning know the module and the datamodule. A spawned rank begins here."""
        trainer, call = args[0], session.entry
        is_spawned = not (isinstance(call, Call) and call.trainer is trainer and call.model is None)
        if is_spawned:
            session.begin(call := begin(trainer.state.fn.value, {"self": trainer}))
        assert isinstance(call, Call)
        call.find_hooks(args[1] if len(args) > 1 else kwargs["model"], trainer.datamodule)
        return call, is_spawned

    def after_run(token: Any, _: Any, error: BaseException | None) -> None:
        call, is_spawned = token
        try:
            call.finish(succeeded=error is None)
        finally:
            if is_spawned:
                session.end(call)

    for entry_point in _ENTRY_POINTS:
        patch_entry_point(
            parts, library.Trainer, entry_point, lambda arguments, each=entry_point: begin(each, arguments)
        )
    saving = session.timed(library.Trainer.save_checkpoint, "[Trainer].save_checkpoint")
    session.patches.set(library.Trainer, "save_checkpoint", saving)
    if is_lightning:
        session.patch(library.Trainer, "_run", before_run, after_run)
        lightning_fetches.attach(session, library)


class Call(HookedCall):
    times_forward = False

    def __init__(self, parts: Parts, library: Any, trainer: Any, entry_point: str) -> None:
        super().__init__(parts, f"[Trainer].{entry_point}")
        self.trainer, self._library, self._entry_point = trainer, library, entry_point
        self._is_lightning = hasattr(trainer, "_run_stage")
        self._transfers = Transfers(self.session)
        self._first_transfer = self._last_transfer = _MOVE
        self._late: set[int] = set()
        """Callbacks that were added during the run, and may have missed their occasion."""
        self._orders: list[Order] = []
        self._ordered: dict[Hook, tuple[str, Order]] = {}
        self._strays: dict[Hook, tuple[str, str]] = {}
        """Methods that look like hooks: the hook whose occasion counts for each, and why it is never called."""
        self._at_start = self.session.backward_passes, self.session.updates
        self._is_finished = self._is_cut_short = False
        self._is_fetched = True
        self._latest_stage: tuple[object, str | None] = None, None
        self._stepped: str | None = None
        self._batch: list[Callable[[], Any]] = []
        """What the transfer hooks have made of the current batch."""
        self._feeding_itself: set[str | None] = set()
        """The stages whose step takes `dataloader_iter`."""
        self._called_by_step: set[Hook] = set()
        self._epoch_steps = self._epoch_validations = self._epochs = 0
        self._own_pass: Followed | None = None
        self._loader_index = self._from_loader = 0
        self._ran_dry = False
        self._pulls_before_pass: int | None = None
        self._schedulers: list[Any] = []

    @property
    def stage(self) -> str | None:  # type: ignore[override]
        if (stage := self.trainer.state.stage) is not self._latest_stage[0]:
            self._latest_stage = stage, _STAGES.get(getattr(stage, "value", stage))
        return self._latest_stage[1]

    def position(self) -> tuple[int, int]:
        return self.trainer.current_epoch, self.trainer.global_step

    def find_hooks(self, module: Any, datamodule: Any) -> None:
        module = getattr(module, COMPILED_MODULE, module)
        if not isinstance(module, self._library.LightningModule):
            return
        self.model = module
        self._add(Owner.MODULE, module)
        self._add(Owner.DATAMODULE, datamodule)
        self._add(Owner.STRATEGY, self.trainer.strategy)
        self._add(Owner.PRECISION, self.trainer.precision_plugin)
        for callback in self.trainer.callbacks:
            self._add(Owner.CALLBACK, callback)
        for logger in self.trainer.loggers:
            for name in ("log_metrics", "log_hyperparams", "save", "finalize"):
                self.wrap("Logger", logger, name)
        for each in module.modules():
            is_torchmetrics = hasattr(type(each), "sync_context")
            if hasattr(type(each), "compute") and hasattr(type(each), "reset") and not is_torchmetrics:
                self.wrap("Metric", each, "compute")
        transfers = [each for each in self.hooks if each.name in _TRANSFERS]
        names = sorted((each.name for each in transfers), key=_TRANSFERS.index)
        self._first_transfer, self._last_transfer = names[0], names[-1]
        moves = [each for each in transfers if each.name == _MOVE]
        for hook in [each for each in transfers if each.place] or moves * (len(moves) == 1):
            if not getattr(self.trainer, "overlap_transfer", False):
                self._transfers.judge(hook)
        mover = next((each for each in moves if each.host is datamodule), moves[0])
        idle = [self.row_of(Owner.MODULE.label, module, name) for name in _TRANSFERS if name not in names]
        self.session.idle_rows[mover.row] = idle
        hosts = [*module.modules(), datamodule, *self.trainer.callbacks]
        own_spans.attach(self.session, self, self.trainer.profiler, hosts)
        if not self._is_lightning:
            lightning_fetches.attach_to_reference(self.session, self, self.trainer.profiler)

    def _add(self, owner: Owner, host: Any, *, is_late: bool = False) -> None:
        if not self.is_new(host):
            return
        bases = (self._library.LightningModule, self._library.LightningDataModule, self._library.Callback)
        base = next((each for each in bases if isinstance(host, each)), type(host))
        methods = own_methods(host, lambda kind: issubclass(base, kind) and not owner.is_component)
        declared = {hook.name for _, hook in REGISTRY.sites(owner)}
        registry = getattr(self.trainer, "registry", REGISTRY)
        custom = {hook.name for _, hook in registry.sites(owner)} - declared
        wanted = set(_ALWAYS if owner is Owner.MODULE else ())
        wanted |= {"predict_step"} if owner is Owner.MODULE and self._entry_point == "predict" else set()
        strays = {}
        for name in methods:
            is_hook = name in declared or name in custom or name in _OLD_HOOKS or name.startswith("on_")
            is_users = bool(defined_at(getattr(host, name, None)))
            if is_hook and (is_users or not owner.is_component) and not name.endswith("_context"):
                wanted.add(name)
            may_be_stray = is_users and not owner.is_component and name not in custom and not hasattr(base, name)
            if may_be_stray and (stray := self._why_never_called(owner, name, declared, methods)):
                strays[name] = stray
        if owner is Owner.MODULE:
            self._time_defaults(host, wanted)
        sites = {}
        for name in sorted(wanted | strays.keys()):
            if callable(getattr(host, name, None)):
                is_followed = name in _TRANSFERS or name in _STEPS or _NOTICE.fullmatch(name)
                before = self._before_transfer if name in _TRANSFERS else self._before if is_followed else None
                hook = self.wrap(owner.label, host, name, before, self._after_hook(name))
                if name in strays:
                    self._strays[hook] = strays[name]
                elif name in declared and hasattr(base, name) and (_NOTICE.fullmatch(name) or name in _STEPS):
                    sites[hook] = f"{owner}.{name}"
        self._late |= {id(host)} if is_late else set()
        is_users = any(each.place for each in self.hooks if each.host is host)
        if sites and is_users and not is_late and not owner.is_component and self._entry_point in _ENTRY_POINTS:
            self._orders.append(order := Order(self.session, self._entry_point, sites.values()))
            self._ordered |= {hook: (site, order) for hook, site in sites.items()}

    def _time_defaults(self, module: Any, defined: set[str]) -> None:
        """These get a row and no more. The reference trainer would take a wrapper for an override."""
        self.backward_row = self.row_of(Owner.MODULE.label, module, "backward")
        for name in {"optimizer_step", "lr_scheduler_step"} - defined if self._is_lightning else ():
            timed = self.session.timed(getattr(type(module), name), self.row_of(Owner.MODULE.label, module, name))
            self.patches.set(type(module), name, timed)

    def _after_hook(self, name: str) -> Any:
        if name in _TRANSFERS or name in _STEPS:
            return self._after_step if name in _STEPS else self._after_transfer
        return {"configure_callbacks": self._add_callbacks, "on_train_batch_start": self._after_batch_start}.get(name)

    def _why_never_called(self, owner: Owner, name: str, declared: set[str], methods: Any) -> tuple[str, str] | None:
        if name in declared:
            return name, ", as this release has no such hook"
        if name in _OLD_HOOKS and owner in _OLD_HOOKS[name].owners:
            stage = next(
                (each for each in Stage if name.startswith((each.step_name[:-4], f"on_{each.short_name}"))), None
            )
            why = f", as this release has removed it: use {_OLD_HOOKS[name].replacement}"
            return (stage or Stage.TRAIN).step_name, why
        elsewhere = [each.name for each in REGISTRY.hooks if each.name.startswith("on_") and each.name == name]
        if meant := meant_hook(name, elsewhere or declared, methods):
            why = f", as it is no hook of a {owner}" + ("" if elsewhere else f": did you mean {meant}?")
            return "training_step" if meant == "validation_step" else meant, why
        return None

    def _before(self, hook: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name, caller = hook.name, self._caller(hook) if self.running else None
        if name in _STEPS and hook.host is self.model and caller is None:
            self._before_step(hook, args)
        elif name in ("on_validation_start", "on_validation_end") and caller is None:
            if self._entry_point == "fit" and self.session.is_outermost(self):
                self.session.recorder.set_evaluating(name == "on_validation_start")
            self._epoch_validations += hook.host is self.model and name == "on_validation_start" and self.stage == "val"
        elif name == "on_train_epoch_end" and hook.host is self.model and caller is None:
            self._end_epoch()
        if hook not in self._ordered:
            return
        if caller is not None and not users_call():
            self._stop_judging_order()  # A hook has started one of the trainer's loops, as a rate finder does.
        elif caller is None or not _is_borrowed(hook, caller):
            site, order = self._ordered[hook]
            order.see(site, hook.title, inside=caller.title if caller else None)

    def _caller(self, hook: Hook) -> Hook | None:
        """The running hook whose own code has called this one."""
        return next((each for each in reversed(self.running) if not _passes_on(each, hook.name)), None)

    def _after_transfer(self, hook: Hook, result: Any, _: object) -> None:
        if not self.in_step and (hook.place or hook.name == self._last_transfer):
            self._batch.append(ref(tensor) if (tensor := first_tensor(result)) is not None else lambda: result)

    def _after_step(self, hook: Hook, *_: object) -> None:
        if hook.host is self.model:
            self.in_step = self.in_hook and any(each.name in _STEPS for each in self.running if each.host is self.model)

    def _add_callbacks(self, _: Hook, result: Any, error: object) -> None:
        for callback in result if isinstance(result, list | tuple) else [result]:
            self._add(Owner.CALLBACK, callback)

    def _after_batch_start(self, _: Hook, result: Any, error: object) -> None:
        if type(result) is int and result == -1:
            self._stop_judging_order()

    def hook_failed(self) -> None:
        self._stop_judging_order()

    def _stop_judging_order(self) -> None:
        self._is_cut_short = True
        for order in self._orders:
            order.is_judged = False

    def _before_transfer(self, hook: Hook, args: tuple[Any, ...], _: object) -> None:
        caller = self._caller(hook) if self.running else None
        if caller is None and hook.name == self._first_transfer and (self._stepped or self._is_fetched):
            self._end_batch()
            self._is_fetched = False
        if caller is None or caller.name in _TRANSFERS:
            self._transfers.ran(hook)
            return
        tensor = first_tensor(args[:1], depth=4)
        given = args[0] if args and tensor is None else tensor
        is_same_batch = given is not None and any(each() is given for each in self._batch)
        if self.stage in self._feeding_itself:
            self._called_by_step.add(hook)
        if is_same_batch:
            self._transfers.ran(hook)

    def _end_batch(self) -> None:
        self._transfers.end_batch(None if self._stepped in self._feeding_itself else self._stepped)
        self._stepped, self._batch = None, []

    def _before_step(self, hook: Hook, args: tuple[Any, ...]) -> None:
        if hook.calls == 1:
            if "dataloader_iter" in inspect.signature(getattr(hook.host, hook.name)).parameters:
                self._feeding_itself |= {self.stage, "val" if self.stage == "sanity" else self.stage}
            self.session.time_on(self.trainer.strategy.root_device)
        if self._stepped and self._is_fetched:  # A new batch, and no transfer has announced it.
            self._end_batch()
        if not self._stepped:  # A closure, or a second optimizer, takes the same batch again.
            self._stepped, self._is_fetched = self.stage or "train", False
            self._epoch_steps += self._stepped == "train"
            self.count_step()
        self.in_step = True

    def _end_epoch(self) -> None:
        trainer, steps, ran, was_cut_short = (
            self.trainer,
            self._epoch_steps,
            self._epoch_validations,
            self._is_cut_short,
        )
        why = ", after the training loader had ended early" * self._ran_dry
        self._epoch_steps = self._epoch_validations = 0
        self._epochs, self._is_cut_short, self._ran_dry = self._epochs + 1, False, False
        self.session.catch_up()
        for callback in trainer.callbacks:
            self._add(Owner.CALLBACK, callback, is_late=True)
        every, interval, batches = trainer.check_val_every_n_epoch, trainer.val_check_interval, trainer.num_val_batches
        is_stopped = trainer.should_stop or was_cut_short or 0 <= (trainer.max_steps or -1) <= trainer.global_step
        is_resumed = self._epochs == 1 and trainer.ckpt_path
        has_data = trainer.enable_validation and (not batches or any(batches))
        if has_data and every and not (is_stopped or is_resumed or (trainer.current_epoch + 1) % every):
            due = 0
            if type(interval) is int:
                due = steps // interval
            elif type(interval) is float and not getattr(trainer, "_val_check_time_interval", None):
                due = min(steps, int(1 / interval))
            self.session.emit(Kind.VALIDATION_DUE, due=due, ran=ran, why=why, when=self.session.when(self.called_at))

    def fetch_row(self, loader: Any) -> str:
        stage = self.stage or "train"
        if stage == "train":
            return _TRAINING_FETCH
        if loader is not None:
            datasets = [getattr(each, "dataset", each) for each in self._loaders_of(stage)]
            own = getattr(loader, "dataset", loader)
            return fetch_row(stage, next((at for at, each in enumerate(datasets) if each is own), 0))
        lengths = getattr(self.trainer, f"num_{'sanity_val' if stage == 'sanity' else stage}_batches", None) or []
        while self._loader_index < len(lengths) - 1 and self._from_loader >= lengths[self._loader_index]:
            self._loader_index, self._from_loader = self._loader_index + 1, 0
        return fetch_row(stage, self._loader_index)

    def _loaders_of(self, stage: str) -> list[Any]:
        given = getattr(self.trainer, f"{'val' if stage == 'sanity' else stage}_dataloaders", None)
        return list(given.values()) if isinstance(given, dict) else given if isinstance(given, list) else [given]

    def pass_begins(self, pulls: int) -> None:
        if self.stage == "train":
            self._own_pass, self._pulls_before_pass = None, pulls
            if getattr(self.model, "automatic_optimization", False):
                self._schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        else:
            self._loader_index = self._from_loader = 0

    def fetched(self, batch: Any, *, index: int | None, has_ended: bool) -> None:
        """After each of the trainer's fetches. A training loader that is no `DataLoader` is followed from here."""
        self._is_fetched |= not has_ended
        if batch is None and not has_ended:
            self._stop_judging_order()
        if self.stage != "train":
            self._from_loader = self._from_loader + 1 if index in (None, self._loader_index) else 1
            self._loader_index = self._loader_index if index is None else index
            return
        if self._pulls_before_pass == self.session.batches:
            loader = self.trainer.train_dataloader
            loader = getattr(loader, "loaders", loader)
            if not isinstance(loader, list | tuple | dict | torch.utils.data.DataLoader):
                self._own_pass = self.loaders.begin(loader, id(self))
                self._own_pass.loader.stage, self._own_pass.loader.is_trained = "train", True
        self._pulls_before_pass = None
        self._ran_dry |= has_ended and self.trainer.num_training_batches != float("inf")
        if self._own_pass is not None and not self._own_pass.loader.is_over:
            self.loaders.end(self._own_pass, is_exhausted=True) if has_ended else self.loaders.pulled(
                self._own_pass, batch
            )

    def finish(self, *, succeeded: bool) -> None:
        if self._is_finished or self.model is None:
            return
        self._is_finished = True
        succeeded &= not self.trainer.interrupted
        self._end_batch()
        # The trainer transfers nothing for such a step, so the step has to, at least once.
        if self._feeding_itself and any(each.name in _TRANSFERS and each.place for each in self.hooks):
            for hook in self._called_by_step:
                self._transfers.ran(hook)
            self._transfers.end_batch(max(map(str, self._feeding_itself)))
        self._transfers.settle()
        for order in self._orders:
            order.settle(self.called_at, succeeded=succeeded)
        if getattr(self.model, "automatic_optimization", False):
            self._schedulers += [config.scheduler for config in self.trainer.lr_scheduler_configs]
        is_users_job = any(each.name == "lr_scheduler_step" and each.place and each.calls for each in self.hooks)
        for scheduler in () if is_users_job else self._schedulers:
            self.optimizers.schedulers.hand_over(scheduler)
        for hook in self.hooks:
            if hook.place and hook.row.startswith(("[Module]", "[DataModule]", "[Callback]")):
                is_present = id(hook.host) not in self._late and (
                    not hook.row.startswith("[Callback]") or any(each is hook.host for each in self.trainer.callbacks)
                )
                name, why = self._strays.get(hook, (hook.name, ""))
                if not why and not getattr(self.model, "automatic_optimization", True) and name in _OCCASIONS:
                    why = ", as optimization is manual"
                self.report_hook(hook, came=succeeded and is_present and self._has_come(name, hook), why=why)

    def _has_come(self, name: str, hook: Hook) -> bool:
        """Whether the run held an occasion for this hook. It cannot tell for those that depend on settings."""
        session, record = self.session, _RECORDS.get(name)
        if hook in self._strays and name in _TRANSFERS:  # Under its right name, it is `transfer/once` that judges it.
            return bool(self.steps)
        if hook in self._strays and name == "val_dataloader":
            return bool(self.steps["train"] and self.trainer.limit_val_batches and not self.trainer.val_dataloaders)
        if name in _OCCASIONS:
            return {
                "any": bool(self.steps),
                "backward": session.backward_passes > self._at_start[0] and bool(self.steps["train"]),
                "update": session.updates > self._at_start[1] and bool(self.steps["train"]),
                "scheduler": bool(self._epochs and self.trainer.lr_scheduler_configs and not self._schedulers),
            }[_OCCASIONS[name]]
        if record is None or record.stage is None or not (_NOTICE.fullmatch(name) or name in _STEPS):
            return False
        if name == "on_train_epoch_start" and self.trainer.ckpt_path and self._epochs < 2:
            return False
        return bool(self.steps[record.stage.short_name]) and not (name == "on_train_batch_end" and self._is_cut_short)


def _passes_on(running: Hook, name: str) -> bool:
    """Whether the trainer calls `name` from inside that hook."""
    is_component = running.row.startswith(("[Strategy]", "[Precision]"))
    return is_component or (running.name == "optimizer_step" and name in _STEPS)


def _is_borrowed(hook: Hook, caller: Hook) -> bool:
    """A step, an object's own hook or another stage's is often called for what it does, with no event implied."""
    stages = [getattr(_RECORDS.get(each.name), "stage", None) for each in (hook, caller)]
    return hook.name in _STEPS or (hook.host is caller.host and caller.name not in _STEPS) or stages[0] != stages[1]

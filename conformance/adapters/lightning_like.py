"""The adapter for any trainer with Lightning's API. A subclass says where that API's classes are."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch

from conformance.adapters import lightning_idioms, lightning_loading, lightning_parts, lightning_readings
from conformance.contract import Capabilities, Profile, ProfileRow, Progress, Ranking, Reported, Unsupported
from conformance.kit import Kit
from conformance.scenario import STAGES, Call, Scenario
from conformance.scenario.idioms import Idioms
from spec import REGISTRY, Owner

# The trainer may add callbacks of its own, whose rows say nothing about the suite's.
_HOOK_ROW = re.compile(r"\[(?:Lightning)?(Module|DataModule|Callback(?=\]Probe)|Strategy|Precision)\].*\.(\w+)")
_FETCH_ROW = re.compile(r"\[\w+Loop\]\.(train|val|sanity|test|predict)_(?:\w+_)?next")
OVERRIDES = ("the profiler's start and stop, and the accelerator's get_device_stats, to see their calls",)
REPORTS: frozenset[Reported] = frozenset({"train_loss", "epoch_loss", "val_loss", "val_metric"})
_QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


@dataclass
class Classes:
    """The trainer's own classes. `owners` leaves out a component that cannot be replaced."""

    trainer: Any
    owners: dict[Owner, type]
    combined_loader: Any
    profiler: type
    logger: type
    device_monitor: type
    callbacks: Any = None
    """The module that has `ModelCheckpoint`, `EarlyStopping` and the other built-in callbacks."""
    mixed_precision: Any = None
    checkpoint_io: Any = None
    """The module that has `TorchCheckpointIO` and `AsyncCheckpointIO`."""
    file_logger: Any = None
    saving: Any = None
    """The module that has `save_hparams_to_tags_csv`."""

    def hooks(self) -> frozenset[str]:
        return frozenset(str(site) for site in REGISTRY.sites() if hasattr(self.owners.get(site.owner), site.hook.name))


class LightningLikeAdapter:
    classes: Classes

    def describe(self) -> Capabilities:
        raise NotImplementedError

    def profile_rows(self, profiler: Any) -> Iterable[tuple[str, int, float]]:
        """Return the name, the calls and the total time of each row that the profiler holds."""
        raise NotImplementedError

    def subjects(self, row_name: str) -> tuple[str, ...]:
        """Return the hook or the fetch that a row of that name times."""
        if hook_row := _HOOK_ROW.fullmatch(row_name):
            return (f"{hook_row[1].lower()}.{hook_row[2]}",)
        if fetch_row := _FETCH_ROW.fullmatch(row_name):
            return (f"fetch.{fetch_row[1].replace('sanity', 'val')}",)
        return ()

    def build(self, kit: Kit, owner: Owner, index: int = 0) -> Any:
        """Return a new instance of the trainer's class for `owner`, with the suite's hooks."""
        return kit.graft(owner, self.classes.owners[owner], index)()

    def trainer_arguments(self, kit: Kit, call: Call) -> dict[str, Any]:
        """Return the arguments of a new trainer for the call."""
        scenario = kit.scenario
        arguments: dict[str, Any] = {
            **_QUIET,
            **call.settings.as_arguments(),
            "accelerator": "cpu",
            "default_root_dir": str(kit.folder),
            "callbacks": [self.build(kit, Owner.CALLBACK, index) for index in range(scenario.callbacks)],
            "logger": (scenario.logger or scenario.reports)
            and lightning_parts.forwarding_logger(self.classes.logger, kit, REPORTS),
        }
        if scenario.file_logger:
            arguments["logger"] = self.classes.file_logger(str(kit.folder / "kept"))
        if scenario.checkpointing and scenario.checkpointing.default_folder:
            arguments["default_root_dir"] = str(kit.folder / "kept")
        if scenario.device_stats:
            arguments["callbacks"] = [*arguments["callbacks"], self.classes.device_monitor()]
        if scenario.ranks > 1:
            arguments |= {"strategy": "ddp", "devices": scenario.ranks}
        if scenario.components:
            arguments |= {"strategy": self.build(kit, Owner.STRATEGY), "plugins": [self.build(kit, Owner.PRECISION)]}
        if scenario.console:
            arguments |= {"enable_progress_bar": True, "enable_model_summary": True}
        if call.settings.max_epochs < 0 and not scenario.reads_estimated_steps:  # Users leave it out, or give -1.
            del arguments["max_epochs"]
        schedules_windows = any(callback.name == "GradientAccumulationScheduler" for callback in scenario.built_ins)
        if scenario.later_window or schedules_windows:  # Some releases refuse even its default beside a schedule.
            del arguments["accumulate_grad_batches"]
        arguments["callbacks"] += lightning_parts.built_in_callbacks(self.classes.callbacks, kit, call)
        saves = bool(scenario.checkpointing) or any("Checkpoint" in callback.name for callback in scenario.built_ins)
        arguments |= self.precision_arguments(kit) | {"enable_checkpointing": saves}
        if scenario.checkpointing and scenario.checkpointing.full_disk:
            arguments["plugins"] = [lightning_parts.failing_background_saving(self.classes.checkpoint_io)]
        elif scenario.checkpointing and scenario.checkpointing.background:
            removes_files = scenario.checkpointing.save_top_k > 0
            saving = lightning_parts.slow_background_saving(self.classes.checkpoint_io, removes_files=removes_files)
            arguments["plugins"] = [*arguments.get("plugins", ()), saving]
        idioms = scenario.idioms or Idioms()
        if idioms.second_logger:
            arguments["logger"] = [arguments["logger"], lightning_idioms.second_logger(self.classes.logger, kit)]
        return arguments | (idioms.trainer or {})

    def precision_arguments(self, kit: Kit) -> dict[str, Any]:
        if kit.scenario.precision == "16-mixed":  # By name, a trainer may refuse it on the CPU.
            return {"plugins": [self.classes.mixed_precision("16-mixed", "cpu", kit.network.build_scaler())]}
        return {"precision": kit.scenario.precision} if kit.scenario.precision else {}

    def _module(self, kit: Kit) -> Any:
        """Return a new module, with the suite's network and hooks."""
        module = self.build(kit, Owner.MODULE)
        module.network = kit.network
        module.automatic_optimization = not kit.scenario.manual
        if kit.scenario.reports:
            _log_losses(type(module))
        if kit.scenario.built_ins:  # The trainer's own callbacks look for these.
            type(module).backbone = property(lambda self: self.network.backbone)
            module.batch_size = 1
        if kit.scenario.idioms:
            lightning_idioms.adapt_module(module, kit.scenario.idioms, kit)
        return module

    def run(self, scenario: Scenario, kit: Kit) -> Profile | None:
        controls = kit.controls = _Controls(self.classes, kit)
        profiler = lightning_parts.watched_profiler(self.classes.profiler, kit) if scenario.profiled else None
        if scenario.unwatched_profiler:
            profiler = self.classes.profiler()
        for call in kit.calls():
            if call.new_module:
                controls.module = self._module(kit)
            arguments = {**self.trainer_arguments(kit, call), "profiler": profiler} if call.new_trainer else None
            datamodule = self.build(kit, Owner.DATAMODULE) if scenario.provider == "datamodule" else None
            if datamodule is not None and scenario.idioms:
                lightning_idioms.set_attributes(datamodule, scenario.idioms)
            kit.attempt(partial(controls.make_call, call, arguments, datamodule))
        if profiler is None:
            return None
        # A release can have rows for hooks that the registry does not declare.
        known = {*map(str, kit.registry.sites()), *(f"fetch.{stage}" for stage in STAGES)}
        return Profile(
            rows=tuple(
                ProfileRow(
                    name=name, subjects=tuple(known.intersection(self.subjects(name))), calls=calls, total_time=seconds
                )
                for name, calls, seconds in self.profile_rows(profiler)
            )
        )


class _Controls:
    """Makes the calls, and is the `Controls` through which hook bodies reach the trainer."""

    trainer: Any = None
    module: Any = None

    def __init__(self, classes: Classes, kit: Kit) -> None:
        self._classes = classes
        self._kit = kit
        self._callbacks: list[Any] = []
        self._built_ins: list[Any] = []

    def make_call(self, call: Call, trainer_arguments: dict[str, Any] | None, datamodule: Any) -> Any:
        """Build what the call needs anew, call its entry point, and read what the scenario asks for afterwards."""
        kit = self._kit
        earlier = self.ranking() if call.resume_from else None
        follows_fault = call.resume_from and call.despite_error and self.trainer.interrupted
        if trainer_arguments is not None:
            callbacks = self._classes.callbacks
            self._built_ins = [lightning_parts.construct(callbacks, wanted, kit) for wanted in kit.scenario.built_ins]
            trainer_arguments["callbacks"] += self._built_ins
        if kit.scenario.hyperparameters and call.new_module:
            self.module, datamodule = self._with_hyperparameters(call, datamodule)
        if kit.scenario.callbacks_from_module:
            self._callbacks = self._callbacks if trainer_arguments is None else trainer_arguments.pop("callbacks")
            type(self.module).configure_callbacks = lambda module: self._callbacks
        if trainer_arguments is not None:
            self.trainer = self._classes.trainer(**trainer_arguments)
            if kit.scenario.device_stats:
                lightning_parts.watch_measurements(self.trainer.accelerator, kit)
        if call.entry_point == "save_checkpoint":
            self.save_checkpoint(**({"weights_only": True} if call.weights_only else {}))
            if kit.scenario.idioms:
                lightning_readings.read_counts(kit)
            return None
        stages = {"fit": ("train", "val"), "validate": ("val",)}.get(call.entry_point, (call.entry_point,))
        entry_point: Callable[..., Any] = getattr(self.trainer, call.entry_point)
        checkpoint = str(kit.checkpoint_path) if call.resume else None
        if call.resume_from == "found":
            checkpoint = "last"
        elif call.resume_from and follows_fault and not getattr(earlier, call.resume_from):
            raise Unsupported("The trainer had saved nothing by the time of the fault.")
        elif call.resume_from:
            checkpoint = str(getattr(earlier, call.resume_from)) if call.new_trainer else call.resume_from
        if not call.keeps_predictions:
            entry_point = partial(entry_point, return_predictions=False)
        if call.named_by:
            checkpoint = self._name_otherwise(call, checkpoint)
        module = None if call.named_by == "nothing" and call.entry_point != "fit" else self.module
        returned = entry_point(module, *map(kit.loaders, stages), datamodule=datamodule, ckpt_path=checkpoint)
        self._read_after(call, returned)
        return returned

    def _read_after(self, call: Call, returned: Any) -> None:
        """Hand the kit what the scenario wants to know of the trainer once a call has ended."""
        kit = self._kit
        for callback in self._built_ins:
            if hasattr(callback, "time_elapsed"):
                lightning_parts.read_timer(callback, kit)
        if kit.scenario.checkpointing and kit.scenario.checkpointing.exported:
            lightning_parts.read_exported_ranking(self.trainer.checkpoint_callback, kit)
        if kit.scenario.idioms:
            lightning_readings.read_attributes(self.trainer, self.module, kit)
        if kit.scenario.idioms and call.predict:
            lightning_readings.read_predictions(returned, kit)

    def _with_hyperparameters(self, call: Call, datamodule: Any) -> tuple[Any, Any]:
        """Return a module and a datamodule that save hyperparameters, and have the hooks of the plain ones."""
        kit = self._kit
        kind = lightning_loading.module_class(type(self.module), kit)
        if datamodule is not None:
            datamodule = lightning_loading.datamodule(type(datamodule), kit, call)
        if call.rebuilt:
            return lightning_loading.rebuilt_module(kind, kit, call, self._classes.saving), datamodule
        return lightning_loading.new_module(kind, kit), datamodule

    def _name_otherwise(self, call: Call, checkpoint: str | None) -> str | None:
        """Name the checkpoint in the call's other way, and return what is left to pass as `ckpt_path`."""
        if call.named_by in ("attribute", "both"):
            if not getattr(getattr(type(self.trainer), "ckpt_path", None), "fset", None):
                raise Unsupported("The trainer's `ckpt_path` cannot be set.")
            self.trainer.ckpt_path = checkpoint if call.named_by == "attribute" else str(self._kit.folder / "other")
        if call.named_by == "number":
            (self._kit.folder / "hpc_ckpt_9.ckpt").touch()
            shutil.copy(self._kit.checkpoint_path, self._kit.folder / "hpc_ckpt_10.ckpt")
            return "hpc"
        return checkpoint if call.named_by == "both" else None

    def callback_states(self) -> Mapping[str, Any]:
        own = [
            callback
            for callback in getattr(self.trainer, "callbacks", ())
            if not type(callback).__name__.startswith("Probe")
        ]
        return {type(callback).__name__: callback.state_dict() for callback in own if hasattr(callback, "state_dict")}

    def counters(self) -> tuple[int, int]:
        return self.trainer.current_epoch, self.trainer.global_step

    def progress(self) -> Progress:
        trainer = self.trainer
        flags = ("training", "sanity_checking", "validating", "testing", "predicting")
        stages = zip(flags, ("train", "sanity", "val", "test", "predict"), strict=True)
        stage = next((stage for flag, stage in stages if getattr(trainer, flag)), None)
        counted = {"train": "training", "sanity": "sanity_val"}.get(stage or "", stage)
        batches = getattr(trainer, f"num_{counted}_batches", [])
        return Progress(stage, trainer.is_last_batch, tuple(batches) if isinstance(batches, list) else (batches,))

    def log(self, name: str, value: Any, **options: Any) -> None:
        self.module.log(name, value, **options)

    def metrics(self) -> Mapping[str, Any]:
        return dict(self.trainer.callback_metrics) if self.trainer else {}

    def optimize(self, loss: Any, clip_norm: float | None) -> None:
        optimizer = self.module.optimizers()
        optimizer.zero_grad()
        self.module.manual_backward(loss)
        if clip_norm:
            self.module.clip_gradients(optimizer, gradient_clip_val=clip_norm, gradient_clip_algorithm="norm")
        optimizer.step()

    def combine(self, loaders: Iterable[Any], mode: str) -> Any:
        return self._classes.combined_loader(list(loaders), mode)

    def request_stop(self) -> None:
        self.trainer.should_stop = True

    def save_checkpoint(self, **options: Any) -> None:
        self.trainer.save_checkpoint(str(self._kit.checkpoint_path), **options)

    def checkpoints(self) -> Iterable[Path]:
        return (self._kit.folder / "kept").rglob("*.ckpt")

    def saved_weights(self, checkpoint: Path) -> Any:
        return torch.load(checkpoint, weights_only=False)["state_dict"]

    def ranking(self) -> Ranking:
        if self.trainer is None:
            return Ranking(None, None)
        savers = self.trainer.checkpoint_callbacks
        best = next((saver for saver in savers if saver.save_top_k), savers[0])
        last = next((saver for saver in savers if saver.save_last), best)
        return Ranking(best.best_model_path, best.best_model_score, last.last_model_path)

    def estimated_steps(self) -> float:
        return float(self.trainer.estimated_stepping_batches)

    def call_hook(self, name: str, *args: Any) -> Any:
        return self.trainer.call_hook(name, *args)


def _log_losses(probe: Any) -> None:
    """Have the steps log their loss, as a user's would."""

    def logging(step: Callable[..., Any], per_step: tuple[str, ...], per_epoch: tuple[str, ...]) -> Callable[..., Any]:
        @wraps(step)
        def logged(self: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
            outputs = step(self, batch, *args, **kwargs)
            for name in (*per_step, *per_epoch):
                when = {"on_step": name in per_step, "on_epoch": name in per_epoch}
                self.log(name, outputs["loss"], batch_size=len(batch["id"]), sync_dist=True, **when)
            return outputs

        return logged

    probe.training_step = logging(probe.training_step, ("train_loss",), ("epoch_loss",))
    probe.validation_step = logging(probe.validation_step, (), ("val_loss", "val_metric"))

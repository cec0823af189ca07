"""The adapter for TorchTNT's `AutoUnit`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchtnt
from torch.utils.data import DataLoader, DistributedSampler
from torchtnt.framework.auto_unit import AutoUnit
from torchtnt.framework.callback import Callback
from torchtnt.framework.callbacks.dcp_saver import DistributedCheckpointSaver
from torchtnt.framework.evaluate import evaluate
from torchtnt.framework.fit import fit
from torchtnt.framework.predict import predict
from torchtnt.framework.state import ActivePhase, EntryPoint
from torchtnt.framework.train import train
from torchtnt.utils.early_stop_checker import EarlyStopChecker
from torchtnt.utils.env import init_from_env
from torchtnt.utils.timer import Timer

from conformance.adapters.shared import (
    BATCH_END,
    EPOCH_END,
    TRANSFER,
    StepModule,
    interval_across_epochs,
    refuse_what_is_fixed,
)
from conformance.contract import Capabilities, Feature, Profile, ProfileRow, Unsupported
from conformance.kit import Kit
from conformance.scenario import Call, Scenario

_STAGES = {"train": "train", "eval": "validation", "predict": "predict"}
_MOMENTS = ("start", "epoch_start", "step_start", "step_end", "epoch_end", "end")
_CALLBACK_HOOKS = {
    f"on_{phase}_{moment}": f"callback.on_{stage}_{moment.replace('step', 'batch')}"
    for phase, stage in _STAGES.items()
    for moment in _MOMENTS
}
_STEPS = {
    ActivePhase.TRAIN: "module.training_step",
    ActivePhase.EVALUATE: "module.validation_step",
    ActivePhase.PREDICT: "module.predict_step",
}
_ON_EXCEPTION = "callback.on_exception"
# A row's name, after the unit's own. The loop's `next(data_iter)` rows time nothing when the unit fetches.
_SUBJECTS = {
    "train.next(data_iter)": "fetch.train",
    "evaluate.next(data_iter)": "fetch.val",
    "predict.next(data_iter)": "fetch.predict",
    "forward": "module.predict_step",
    **{f"{phase}.move_data_to_device": TRANSFER for phase in ("train", "evaluate", "predict")},
}


class TorchTNTAdapter:
    def describe(self) -> Capabilities:
        return Capabilities(
            name="torchtnt",
            version=torchtnt.__version__,
            hooks=frozenset({*_CALLBACK_HOOKS.values(), *_STEPS.values(), TRANSFER, _ON_EXCEPTION}),
            features=frozenset(
                {
                    *(Feature.VALIDATION, Feature.VALIDATE, Feature.PREDICT, Feature.VALIDATION_EVERY_N_EPOCHS),
                    *(Feature.BATCH_LIMITS, Feature.EVALUATION_LIMITS, Feature.STEP_LIMIT, Feature.STOP_REQUESTS),
                    *(Feature.ACCUMULATION, Feature.CLIPPING, Feature.CLIPPING_BY_VALUE),
                    *(Feature.EPOCH_SCHEDULERS, Feature.STEP_SCHEDULERS, Feature.SEVERAL_CALLBACKS, Feature.PROFILER),
                    *(Feature.VALIDATION_WITHIN_EPOCHS, Feature.VALIDATION_ACROSS_EPOCHS, Feature.REPEATED_CALLS),
                    *(Feature.CHECKPOINTS, Feature.LOADER_STATE, Feature.COUNTERS, Feature.RANKS),
                    Feature.EARLY_STOPPING,
                }
            ),
            reports=frozenset({"train_loss"}),
            sized_lookahead=1,
            unsized_lookahead=1,
            transfers_lookahead=True,
            validates_before_epoch_end=False,
            validates_cut_short_epoch=True,
        )

    def run(self, scenario: Scenario, kit: Kit) -> Profile | None:
        timer = Timer() if scenario.profiled else None
        if scenario.ranks > 1:
            init_from_env(device_type="cpu", pg_backend="gloo")
        for call in kit.calls():
            refuse_what_is_fixed(call, saves_at={BATCH_END, EPOCH_END})
            if scenario.early_stop and call.resume and interval_across_epochs(call):
                raise Unsupported("The trainer's checker does not remember that it has stopped a run.")
            if call.new_trainer:
                unit = kit.controls = _Unit(kit, call)
            if call.entry_point == "save_checkpoint":
                kit.attempt(lambda: None)  # The saver has done so at the end of training.
                continue
            callbacks = [_callback(kit, index) for index in range(scenario.callbacks)]
            if kit.saves_after_call:
                callbacks.append(DistributedCheckpointSaver(str(kit.checkpoint_path)))
            loaders = {stage: _loader(kit, stage) for stage in ("train", "val", "predict")}
            start = partial(_entry_point(unit, call, loaders), callbacks=callbacks, timer=timer)
            kit.attempt(partial(unit.resume, loaders["train"], start) if call.resume else start)
        return None if timer is None else _profile(timer, scenario)


class _Unit(AutoUnit):  # type: ignore[misc]
    def __init__(self, kit: Kit, call: Call) -> None:
        self._kit = kit
        self._call = call
        settings = call.settings
        clipping = "clip_grad_value" if settings.gradient_clip_algorithm == "value" else "clip_grad_norm"
        super().__init__(
            module=StepModule(kit),
            strategy="ddp" if kit.scenario.ranks > 1 else None,
            device=torch.device("cpu"),
            step_lr_interval=kit.scenario.scheduler or "epoch",
            gradient_accumulation_steps=settings.accumulate_grad_batches,
            **{clipping: settings.gradient_clip_val},
        )
        if stop := kit.scenario.early_stop:  # As an attribute of the unit, it is saved in checkpoints.
            thresholds = {name: getattr(stop, name) for name in ("stopping_threshold", "divergence_threshold")}
            self.checker = EarlyStopChecker(stop.mode, stop.patience, stop.min_delta, **thresholds)

    def configure_optimizers_and_lr_scheduler(self, module: torch.nn.Module) -> tuple[Any, Any]:
        return self._kit.optimizer(), self._kit.scheduler()

    def move_data_to_device(self, state: Any, data: Any, non_blocking: bool) -> Any:
        self._state = state
        model: Any = getattr(self.module, "module", self.module)
        model.evaluation_stage = "predict" if state.active_phase is ActivePhase.PREDICT else "validation"
        own = partial(super().move_data_to_device, state, non_blocking=non_blocking)
        return self._kit.hook(TRANSFER, default=own)(data)

    def compute_loss(self, state: Any, data: Any) -> tuple[Any, Any]:
        outputs = self.module(data)
        return outputs["loss"], outputs

    def request_stop(self) -> None:
        self._state.stop()

    def on_train_step_end(self, state: Any, data: Any, step: int, results: Any) -> None:
        self._kit.reported("train_loss", results.loss.item(), step)

    def on_eval_epoch_end(self, state: Any) -> None:
        is_watched = self._kit.scenario.early_stop and state.entry_point is EntryPoint.FIT
        if is_watched and self.checker.check(torch.tensor([self._kit.network.score()])):
            state.stop()

    def counters(self) -> tuple[int, int]:
        return self.train_progress.num_epochs_completed, self.train_progress.num_steps_completed

    def save_checkpoint(self) -> None:
        moment = self._call.save_at
        assert moment is not None
        folder = str(self._kit.checkpoint_path)
        saver = DistributedCheckpointSaver(folder, save_every_n_train_steps=1, save_every_n_epochs=1)
        (saver.on_train_step_end if "batch" in moment.site else saver.on_train_epoch_end)(self._state, self)

    def resume(self, loader: Any, start: Callable[[], None]) -> None:
        DistributedCheckpointSaver.restore_from_latest(str(self._kit.checkpoint_path), self, train_dataloader=loader)
        start()


def _callback(kit: Kit, index: int) -> Any:
    """Return a TorchTNT callback whose methods call the suite's hooks."""

    def method(site: str) -> Callable[..., None]:
        hook = kit.hook(site, index=index)
        return lambda self, state, unit, *exception: hook(*exception)

    sites = {**_CALLBACK_HOOKS, "on_exception": _ON_EXCEPTION}
    return type("Probe", (Callback,), {name: method(site) for name, site in sites.items()})()


def _loader(kit: Kit, stage: str) -> Any:
    """Return the stage's loader, sharded here since the trainer leaves that to its user."""
    if kit.scenario.ranks == 1 or (dataset := kit.dataset(stage)) is None:
        return kit.loaders(stage)
    if len(dataset) % kit.scenario.ranks:
        raise Unsupported("The trainer leaves sharding, and so padding, to its user.")
    return DataLoader(dataset, sampler=DistributedSampler(dataset, shuffle=False))


def _entry_point(unit: _Unit, call: Call, loaders: dict[str, Any]) -> Callable[..., None]:
    """Return TorchTNT's function for the call, with all its arguments but the callbacks and the timer."""
    settings = call.settings
    limit = call.settings.batch_limit
    if call.entry_point == "validate":
        return partial(evaluate, unit, loaders["val"], max_steps_per_epoch=limit("val"))
    if call.entry_point == "predict":
        return partial(predict, unit, loaders["predict"], max_steps_per_epoch=limit("predict"))
    length = {"max_epochs": settings.max_epochs, "max_steps": settings.max_steps if settings.max_steps >= 0 else None}
    if not call.val:
        return partial(train, unit, loaders["train"], max_steps_per_epoch=limit("train"), **length)
    if limit("val") == 0:
        raise Unsupported("The trainer turns validation off by its interval, not by a limit of zero.")
    interval = interval_across_epochs(call)
    return partial(
        fit,
        unit,
        loaders["train"],
        loaders["val"],
        max_train_steps_per_epoch=limit("train"),
        max_eval_steps_per_epoch=limit("val"),
        evaluate_every_n_steps=interval,
        evaluate_every_n_epochs=None if interval else settings.check_val_every_n_epoch,
        **length,
    )


def _profile(timer: Any, scenario: Scenario) -> Profile:
    # One row times `compute_loss`, in training and in evaluation.
    steps = [_STEPS[ActivePhase.TRAIN]] * any(call.train for call in scenario.calls)
    steps += [_STEPS[ActivePhase.EVALUATE]] * any(call.val for call in scenario.calls)
    subjects: dict[str, tuple[str, ...]] = {
        f"{_Unit.__name__}.{name}": (subject,) for name, subject in _SUBJECTS.items()
    }
    subjects[f"{_Unit.__name__}.compute_loss"] = tuple(steps)
    return Profile(
        rows=tuple(
            ProfileRow(name=name, subjects=subjects.get(name, ()), calls=len(times), total_time=sum(times))
            for name, times in timer.recorded_durations.items()
        )
    )

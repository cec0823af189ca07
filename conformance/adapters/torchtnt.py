"""The adapter for TorchTNT's `AutoUnit`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchtnt
from torchtnt.framework.auto_unit import AutoUnit
from torchtnt.framework.callback import Callback
from torchtnt.framework.evaluate import evaluate
from torchtnt.framework.fit import fit
from torchtnt.framework.predict import predict
from torchtnt.framework.state import ActivePhase
from torchtnt.framework.train import train
from torchtnt.utils.timer import Timer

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
_TRANSFER = "module.transfer_batch_to_device"
_ON_EXCEPTION = "callback.on_exception"
# A row's name, after the unit's own. The loop's `next(data_iter)` rows time nothing when the unit fetches.
_SUBJECTS = {
    "train.next(data_iter)": "fetch.train",
    "evaluate.next(data_iter)": "fetch.val",
    "predict.next(data_iter)": "fetch.predict",
    "forward": "module.predict_step",
    **{f"{phase}.move_data_to_device": _TRANSFER for phase in ("train", "evaluate", "predict")},
}


class TorchTNTAdapter:
    def describe(self) -> Capabilities:
        return Capabilities(
            name="torchtnt",
            version=torchtnt.__version__,
            hooks=frozenset({*_CALLBACK_HOOKS.values(), *_STEPS.values(), _TRANSFER, _ON_EXCEPTION}),
            features=frozenset(
                {
                    *(Feature.VALIDATION, Feature.VALIDATE, Feature.PREDICT, Feature.VALIDATION_EVERY_N_EPOCHS),
                    *(Feature.BATCH_LIMITS, Feature.EVALUATION_LIMITS, Feature.STEP_LIMIT, Feature.STOP_REQUESTS),
                    *(Feature.ACCUMULATION, Feature.CLIPPING, Feature.CLIPPING_BY_VALUE),
                    *(Feature.EPOCH_SCHEDULERS, Feature.STEP_SCHEDULERS, Feature.SEVERAL_CALLBACKS, Feature.PROFILER),
                }
            ),
            sized_lookahead=1,
            unsized_lookahead=1,
            transfers_lookahead=True,
            validates_before_epoch_end=False,
            validates_cut_short_epoch=True,
        )

    def run(self, scenario: Scenario, kit: Kit) -> Profile | None:
        timer = Timer() if scenario.profiled else None
        for call in kit.calls():
            unit = kit.controls = _Unit(kit, call)
            callbacks = [_callback(kit, index) for index in range(scenario.callbacks)]
            kit.attempt(partial(_entry_point(unit, call, kit), callbacks=callbacks, timer=timer))
        return None if timer is None else _profile(timer, scenario)


class _Predictor(torch.nn.Module):
    """`AutoUnit` predicts by calling the module."""

    def __init__(self, kit: Kit) -> None:
        super().__init__()
        self.network = kit.network
        self._step = kit.hook(_STEPS[ActivePhase.PREDICT])

    def forward(self, batch: Any) -> Any:
        return self._step(batch)


class _Unit(AutoUnit):  # type: ignore[misc]
    def __init__(self, kit: Kit, call: Call) -> None:
        self._kit, settings = kit, call.settings
        clipping = "clip_grad_value" if settings.gradient_clip_algorithm == "value" else "clip_grad_norm"
        super().__init__(
            module=_Predictor(kit),
            device=torch.device("cpu"),
            step_lr_interval=kit.scenario.scheduler or "epoch",
            gradient_accumulation_steps=settings.accumulate_grad_batches,
            **{clipping: settings.gradient_clip_val},
        )

    def configure_optimizers_and_lr_scheduler(self, module: torch.nn.Module) -> tuple[Any, Any]:
        return self._kit.optimizer(), self._kit.scheduler()

    def move_data_to_device(self, state: Any, data: Any, non_blocking: bool) -> Any:
        self._state = state
        own = partial(super().move_data_to_device, state, non_blocking=non_blocking)
        return self._kit.hook(_TRANSFER, default=own)(data)

    def compute_loss(self, state: Any, data: Any) -> tuple[Any, Any]:
        outputs = self._kit.hook(_STEPS[state.active_phase])(data)
        return outputs["loss"], outputs

    def request_stop(self) -> None:
        self._state.stop()


def _callback(kit: Kit, index: int) -> Any:
    def method(site: str) -> Callable[..., None]:
        hook = kit.hook(site, index=index)
        return lambda self, state, unit, *exception: hook(*exception)

    sites = {**_CALLBACK_HOOKS, "on_exception": _ON_EXCEPTION}
    return type("Probe", (Callback,), {name: method(site) for name, site in sites.items()})()


def _entry_point(unit: _Unit, call: Call, kit: Kit) -> Callable[..., None]:
    settings, limit = call.settings, call.settings.batch_limit
    if settings.max_steps >= 0 and settings.accumulate_grad_batches > 1:
        raise Unsupported("The trainer's step limit counts batches, not optimizer steps.")
    if call.entry_point == "validate":
        return partial(evaluate, unit, kit.loaders("val"), max_steps_per_epoch=limit("val"))
    if call.entry_point == "predict":
        return partial(predict, unit, kit.loaders("predict"), max_steps_per_epoch=limit("predict"))
    length = {"max_epochs": settings.max_epochs, "max_steps": settings.max_steps if settings.max_steps >= 0 else None}
    if not call.val:
        return partial(train, unit, kit.loaders("train"), max_steps_per_epoch=limit("train"), **length)
    if limit("val") == 0:
        raise Unsupported("The trainer turns validation off by its interval, not by a limit of zero.")
    return partial(
        fit,
        unit,
        kit.loaders("train"),
        kit.loaders("val"),
        max_train_steps_per_epoch=limit("train"),
        max_eval_steps_per_epoch=limit("val"),
        evaluate_every_n_epochs=settings.check_val_every_n_epoch,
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

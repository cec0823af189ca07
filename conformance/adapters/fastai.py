"""The adapter for fastai's `Learner`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import fastai
import numpy as np
import torch
from fastai.callback.core import Callback, CancelFitException, CancelValidException
from fastai.callback.schedule import ParamScheduler
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.optimizer import OptimWrapper

from conformance.adapters.shared import (
    EPOCH_END,
    EVALUATION_STAGE,
    TRANSFER,
    StepModule,
    best_only,
    kept_folder,
    methods,
    plain_early_stop,
    predictions,
    refuse_what_is_fixed,
)
from conformance.contract import Capabilities, Feature, Ranking, Unsupported
from conformance.kit import Kit
from conformance.scenario import Call, Scenario

_CALLBACK_HOOKS = {
    "before_fit": "callback.on_train_start",
    "before_epoch": "callback.on_train_epoch_start",
    "before_backward": "callback.on_before_backward",
    "after_backward": "callback.on_after_backward",
    "before_step": "callback.on_before_optimizer_step",
    "after_epoch": "callback.on_train_epoch_end",
    "after_fit": "callback.on_train_end",
}
_IS_BETTER = {"min": np.less, "max": np.greater}
_EVALUATIONS = ("validation", "predict")
_STAGE_HOOKS = [
    *(f"callback.on_{stage}_batch_{side}" for stage in ("train", *_EVALUATIONS) for side in ("start", "end")),
    *(f"callback.on_{stage}_{side}" for stage in _EVALUATIONS for side in ("start", "end")),
    *(f"module.{stage}_step" for stage in ("training", *_EVALUATIONS)),
]


class FastaiAdapter:
    def describe(self) -> Capabilities:
        return Capabilities(
            name="fastai",
            version=fastai.__version__,
            hooks=frozenset({*_CALLBACK_HOOKS.values(), *_STAGE_HOOKS, TRANSFER}),
            features=frozenset(
                {
                    *(Feature.VALIDATION, Feature.VALIDATE, Feature.PREDICT, Feature.RETURNED_PREDICTIONS),
                    *(Feature.ACCUMULATION, Feature.CLIPPING, Feature.EPOCH_SCHEDULERS, Feature.STEP_SCHEDULERS),
                    *(Feature.STOP_REQUESTS, Feature.SEVERAL_CALLBACKS, Feature.CHECKPOINTS, Feature.COUNTERS),
                    *(Feature.REPEATED_CALLS, Feature.EARLY_STOPPING, Feature.RANKED_CHECKPOINTS),
                    Feature.ENDS_WITH_BEST,
                }
            ),
            batches="tuple",
            reports=frozenset({"train_loss", "val_loss", "val_metric"}),
            resumes_within_epoch=False,
            overrides=(
                "Learner._set_device, a private method, is the transfer hook",
                "the adapter remembers a checkpoint's epoch for `start_epoch`, since the file does not hold it",
            ),
            reasons={
                Feature.RANKS: "The trainer's distributed loader needs CUDA.",
                Feature.PROFILER: "The trainer has no profiler.",
            },
        )

    def run(self, scenario: Scenario, kit: Kit) -> None:
        kit.checkpoint_path = kit.folder / "saved.pth"
        controls = kit.controls = _Controls(kit)
        for call in kit.calls():
            refuse_what_is_fixed(call, saves_at={EPOCH_END})
            if scenario.scheduler and any(loader.claims for loader in call.train):
                raise Unsupported("The trainer's schedules follow the share of the loader's stated length.")
            kit.attempt(partial(controls.make_call, call))


class _Learner(Learner):  # type: ignore[misc]
    def _set_device(self, b: Any) -> Any:
        return self.transfer(b, default=super()._set_device)


class _Model(StepModule):
    def forward(self, batch: Any) -> Any:
        outputs = super().forward(batch)
        return outputs["loss"] if "loss" in outputs else predictions(outputs)


def _own_loss(prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return prediction.float().mean()


class _Controls:
    def __init__(self, kit: Kit) -> None:
        self._kit = kit
        self._saved_epochs = 0

    def make_call(self, call: Call) -> Any:
        kit = self._kit
        if call.new_trainer:
            self._build()
        learner = self._learner
        self._call = call
        self._stopping = False
        if call.entry_point == "save_checkpoint":
            return self.save_checkpoint()
        learner.dls = DataLoaders(*(_or_empty(kit.loaders(stage)) for stage in ("train", "val")), device="cpu")
        learner.model.evaluation_stage = stage = EVALUATION_STAGE[call.entry_point]
        if call.resume:
            learner.load(kit.checkpoint_path.stem)
        callbacks = [
            _callback(kit, stage if call.val or not call.train else None, index) for index in range(self._count)
        ]
        last = {"order": 100, "after_batch": self._batch_ended, "after_epoch": self._epoch_ended}
        callbacks.append(type("Last", (Callback,), last | {"before_validate": self._skip_missing_validation})())
        if call.entry_point == "predict":
            return learner.get_preds(dl=kit.loaders("predict"), cbs=callbacks)[0].split(1)
        if call.entry_point == "validate":
            return learner.validate(cbs=callbacks)
        start = self._saved_epochs * call.resume
        return learner.fit(call.settings.max_epochs, cbs=[*self._training_callbacks(), *callbacks], start_epoch=start)

    def _build(self) -> None:
        kit = self._kit

        def score(prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
            return torch.tensor(kit.network.score())

        self._count = kit.scenario.callbacks
        self._best = None
        if ranked := best_only(kit.scenario):
            self._best = SaveModelCallback("score", _IS_BETTER[ranked.mode], fname=f"{kept_folder(kit).name}/best")
        elif kit.scenario.ends_with_best:
            self._best = SaveModelCallback("score", _IS_BETTER["min"])
        self._learner = _Learner(
            DataLoaders([], [], device="cpu"),
            _Model(kit),
            loss_func=_own_loss,
            opt_func=OptimWrapper(opt=kit.optimizer()),
            lr=kit.learning_rate,
            metrics=[_own_loss, score],
            path=kit.folder,
            model_dir=".",
        )
        self._learner.transfer = lambda batch, default: kit.hook(TRANSFER, default=default)(batch)
        self._learner.recorder.smooth_loss.beta = 0  # No smoothing.
        self._learner.logger = lambda row: None
        self._learner.remove_cbs([callback for callback in self._learner.cbs if callback.name == "progress"])

    def _training_callbacks(self) -> list[Any]:
        """Return fastai's own callbacks for the call's ranking, stopping, accumulation, clipping and schedule."""
        kit = self._kit
        settings = self._call.settings
        window = settings.accumulate_grad_batches

        def rate(progress: float) -> float:
            batches = round(progress * settings.max_epochs * self._learner.n_iter)
            elapsed = batches // (self._learner.n_iter if kit.scenario.scheduler == "epoch" else window)
            return float(kit.learning_rate * kit.decay**elapsed)

        callbacks = [self._best] if self._best else []
        if stop := plain_early_stop(kit.scenario):
            callbacks.append(EarlyStoppingCallback("score", _IS_BETTER[stop.mode], stop.min_delta, stop.patience))
        if window > 1:
            callbacks.append(GradientAccumulation(window * kit.scenario.batch_size))
        if settings.gradient_clip_val:
            callbacks.append(GradientClip(settings.gradient_clip_val))
        if kit.scenario.scheduler:
            callbacks.append(ParamScheduler({"lr": rate}))
        return callbacks

    def counters(self) -> tuple[int, int]:
        return self._learner.epoch, self._learner.train_iter

    def request_stop(self) -> None:
        self._stopping = True

    def save_checkpoint(self) -> None:
        self._saved_epochs = self._learner.epoch + 1
        self._learner.save(self._kit.checkpoint_path.stem)

    def checkpoints(self) -> list[Path]:
        return list(kept_folder(self._kit).iterdir())

    def saved_weights(self, checkpoint: Path) -> Any:
        return torch.load(checkpoint)

    def ranking(self) -> Ranking:
        return Ranking(next(iter(self.checkpoints()), None), self._best and self._best.best)

    def _skip_missing_validation(self) -> None:
        if self._call.train and not self._call.val:
            raise CancelValidException

    def _batch_ended(self) -> None:
        if self._learner.training:
            self._kit.reported("train_loss", self._learner.recorder.losses[-1])
            if self._stopping:
                raise CancelFitException

    def _epoch_ended(self) -> None:
        # `validate` ends its epoch after an exception too, and so does an epoch that `start_epoch` skips.
        if self._call.val and self._kit.scenario.reports and len(self._learner.final_record) >= 3:
            for name, value in zip(("val_loss", "val_metric"), self._learner.final_record[-3:-1], strict=True):
                self._kit.reported(name, value)
        if self._stopping:
            raise CancelFitException


def _or_empty(loader: Any) -> Any:
    return [] if loader is None else loader


def _callback(kit: Kit, evaluation_stage: str | None, index: int) -> Any:
    """Return a fastai callback whose events call the suite's hooks."""

    def around_batch(side: str) -> Callable[[Any], None]:
        def method(self: Any) -> None:
            stage = "train" if self.training else evaluation_stage
            kit.hook(f"callback.on_{stage}_batch_{side}", index=index)(batch=self.xb, batch_idx=self.iter)

        return method

    sites = dict(_CALLBACK_HOOKS)
    if evaluation_stage:
        sites["before_validate"] = f"callback.on_{evaluation_stage}_start"
        sites["after_validate"] = f"callback.on_{evaluation_stage}_end"
    # After `GradientAccumulation`, which cancels the step of a batch that does not close its window.
    own = {"order": GradientAccumulation.order + 1, "before_batch": around_batch("start")}
    return type(f"Probe{index}", (Callback,), methods(kit, sites, index) | own | {"after_batch": around_batch("end")})()

"""The adapter for skorch's `NeuralNet`."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import skorch
import torch
from skorch.callbacks import (
    Callback,
    Checkpoint,
    EarlyStopping,
    GradientNormClipping,
    LoadInitState,
    LRScheduler,
    PassthroughScoring,
)
from skorch.helper import predefined_split
from skorch.history import DistributedHistory, History

from conformance.adapters.shared import (
    EPOCH_END,
    EVALUATION_STAGE,
    StepModule,
    best_only,
    kept_folder,
    methods,
    plain_early_stop,
    predictions,
    refuse_what_is_fixed,
)
from conformance.contract import Capabilities, Feature, Ranking
from conformance.kit import Kit
from conformance.scenario import Call, Scenario

_CALLBACK_HOOKS = {
    "on_train_begin": "callback.on_train_start",
    "on_epoch_begin": "callback.on_train_epoch_start",
    "on_grad_computed": "callback.on_after_backward",
    "on_epoch_end": "callback.on_train_epoch_end",
    "on_train_end": "callback.on_train_end",
}
_BATCH_HOOKS = [f"callback.on_{stage}_batch_{side}" for stage in ("train", "validation") for side in ("start", "end")]
_STEPS = ("module.training_step", "module.validation_step", "module.predict_step")


class SkorchAdapter:
    def describe(self) -> Capabilities:
        return Capabilities(
            name="skorch",
            version=skorch.__version__,
            hooks=frozenset({*_CALLBACK_HOOKS.values(), *_BATCH_HOOKS, *_STEPS}),
            features=frozenset(
                {
                    *(Feature.VALIDATION, Feature.PREDICT, Feature.RETURNED_PREDICTIONS, Feature.STOP_REQUESTS),
                    *(Feature.CLIPPING, Feature.EPOCH_SCHEDULERS, Feature.STEP_SCHEDULERS, Feature.SEVERAL_CALLBACKS),
                    *(Feature.CHECKPOINTS, Feature.COUNTERS, Feature.REPEATED_CALLS, Feature.RANKS),
                    *(Feature.EARLY_STOPPING, Feature.RANKED_CHECKPOINTS, Feature.ENDS_WITH_BEST),
                }
            ),
            batches="tuple",
            reports=frozenset({"train_loss", "epoch_loss", "val_loss"}),
            resumes_within_epoch=False,
            reasons={Feature.PROFILER: "The trainer has no profiler."},
        )

    def run(self, scenario: Scenario, kit: Kit) -> None:
        for call in kit.calls():
            refuse_what_is_fixed(call, saves_at={EPOCH_END})
            if call.new_trainer:
                kit.controls = _Controls(kit, call)
            kit.attempt(partial(kit.controls.make_call, call))


class _Model(StepModule):
    def forward(self, batch: Any) -> Any:
        outputs = super().forward(batch)
        return outputs["loss"] if "loss" in outputs else predictions(outputs)


class _OwnLoss(torch.nn.Module):
    def forward(self, loss: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return loss


class _Controls:
    def __init__(self, kit: Kit, call: Call) -> None:
        self._kit = kit
        self._loaders = dict[Any, Any]()
        self._stopping = self._saving = False
        self._checkpoint = Checkpoint(monitor=self._is_save_due, dirname=str(kit.checkpoint_path), event_name=None)
        ranked = best_only(kit.scenario)
        self._scoring = PassthroughScoring("score", lower_is_better=not ranked or ranked.mode == "min")
        events = {"on_batch_end": self._batch_ended, "on_epoch_end": self._epoch_ended}
        build = _accelerated_net if kit.scenario.ranks > 1 else skorch.NeuralNet
        self._net = build(
            _Model(kit),
            criterion=_OwnLoss,
            optimizer=self._optimizer,
            iterator_train=self._loader_of,
            iterator_valid=self._loader_of,
            callbacks=[*self._callbacks(call), type("Last", (Callback,), events)()],
            verbose=0,
        ).initialize()

    def _callbacks(self, call: Call) -> list[Any]:
        kit = self._kit
        scenario = self._kit.scenario
        callbacks = [LoadInitState(self._checkpoint)] * call.resume
        callbacks += [_callback(kit, index) for index in range(scenario.callbacks)]
        if call.settings.gradient_clip_val:
            callbacks.append(GradientNormClipping(call.settings.gradient_clip_val))
        # One policy works from the last rate and one from its count, and going on can upset either.
        if scenario.scheduler == "epoch":
            callbacks.append(LRScheduler("StepLR", step_size=1, gamma=kit.decay))
        elif scenario.scheduler:
            callbacks.append(LRScheduler("LambdaLR", lr_lambda=lambda steps: kit.decay**steps, step_every="batch"))
        callbacks += [self._scoring, self._checkpoint]
        if scenario.ends_with_best:
            callbacks.append(Checkpoint("score_best", dirname=str(kit.folder / "best"), load_best=True))
        if scenario.checkpointing:
            weights_only = dict.fromkeys(("f_optimizer", "f_criterion", "f_history", "event_name"))
            callbacks.append(Checkpoint("score_best", dirname=str(kept_folder(kit)), **weights_only))
        if stop := plain_early_stop(scenario):
            callbacks.append(EarlyStopping("score", stop.patience, stop.min_delta, "abs", stop.mode == "min"))
        return callbacks

    def make_call(self, call: Call) -> Any:
        net = self._net
        if call.entry_point == "save_checkpoint":
            return self._checkpoint.save_model(net)
        net.module_.evaluation_stage = EVALUATION_STAGE[call.entry_point]
        if call.entry_point == "predict":
            if call.resume:
                net.load_params(checkpoint=self._checkpoint)
            return list(net.forward_iter(self._dataset("predict")))
        net.train_split = predefined_split(self._dataset("val")) if call.val else None
        # skorch trains for the epochs that it is given, however many its history holds.
        done = len(History.from_file(self._checkpoint.f_history_)) if call.resume else 0
        net.partial_fit(self._dataset("train"), epochs=call.settings.max_epochs - done)
        return None

    def checkpoints(self) -> list[Path]:
        return list(kept_folder(self._kit).iterdir())

    def saved_weights(self, checkpoint: Path) -> Any:
        return torch.load(checkpoint)

    def ranking(self) -> Ranking:
        return Ranking(next(iter(self.checkpoints()), None), self._scoring.best_score_)

    def counters(self) -> tuple[int, int]:
        batches = [batch for epoch in self._net.history for batch in epoch["batches"]]
        return len(self._net.history) - 1, sum("train_loss" in batch for batch in batches) // self._kit.scenario.ranks

    def request_stop(self) -> None:
        self._stopping = True

    def save_checkpoint(self) -> None:
        self._saving = True

    def _optimizer(self, parameters: Any, lr: float) -> torch.optim.Optimizer:
        return self._kit.optimizer()

    def _dataset(self, stage: str) -> Any:
        loader = self._kit.loaders(stage)
        self._loaders[loader.dataset] = loader
        return loader.dataset

    def _loader_of(self, dataset: Any, batch_size: int) -> Any:
        return self._loaders[dataset]

    def _is_save_due(self, net: Any) -> bool:
        due = self._saving
        self._saving = False
        return due

    def _batch_ended(self, net: Any, *, training: bool, **others: Any) -> None:
        if training and self._kit.scenario.ranks == 1:
            self._kit.reported("train_loss", net.history[-1, "batches", -1, "train_loss"])
        elif not training and self._kit.scenario.counts_updates:
            net.history.record_batch("score", self._kit.network.score())

    def _epoch_ended(self, net: Any, **others: Any) -> None:
        for ours, theirs in (("epoch_loss", "train_loss"), ("val_loss", "valid_loss")):
            if theirs in net.history[-1]:
                self._kit.reported(ours, net.history[-1, theirs])
        if self._stopping:
            self._stopping = False
            raise KeyboardInterrupt  # That is how skorch's own `EarlyStopping` ends a fit.


def _accelerated_net(*args: Any, **options: Any) -> Any:
    """Return a net for several ranks, as skorch's guide to accelerate sets one up."""
    from accelerate import Accelerator  # type: ignore[import-not-found, import-untyped, unused-ignore]
    from skorch.hf import AccelerateMixin

    accelerator = Accelerator(cpu=True)
    store = torch.distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    history = DistributedHistory(store=store, rank=accelerator.process_index, world_size=accelerator.num_processes)
    net = type("AcceleratedNet", (AccelerateMixin, skorch.NeuralNet), {})
    # On the CPU, accelerate cannot prepare a criterion that is a module without weights.
    options["criterion"] = lambda: _OwnLoss().forward
    return net(*args, accelerator=accelerator, history=history, **options)


def _callback(kit: Kit, index: int) -> Any:
    """Return a skorch callback whose methods call the suite's hooks."""

    def around_batch(side: str) -> Callable[..., None]:
        def method(self: Any, net: Any, *, batch: Any, training: bool, **others: Any) -> None:
            kit.hook(f"callback.on_{'train' if training else 'validation'}_batch_{side}", index=index)(batch=batch)

        return method

    batch_methods = {"on_batch_begin": around_batch("start"), "on_batch_end": around_batch("end")}
    return type(f"Probe{index}", (Callback,), methods(kit, _CALLBACK_HOOKS, index) | batch_methods)()

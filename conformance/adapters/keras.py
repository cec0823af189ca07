"""The adapter for Keras's `Model.fit`, on the torch back end and with Keras's own optimizer."""

from __future__ import annotations

import importlib
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py  # type: ignore[import-not-found, import-untyped, unused-ignore]
import torch
from torch.utils.data import default_collate

from conformance.adapters.shared import (
    BATCH_END,
    EPOCH_END,
    EVALUATION_STAGE,
    best_only,
    kept_folder,
    methods,
    plain_early_stop,
    predictions,
    refuse_other_settings,
    refuse_what_is_fixed,
)
from conformance.contract import AdapterError, Capabilities, Feature, Ranking, Unsupported
from conformance.kit import Kit
from conformance.scenario import Call, Scenario

os.environ.setdefault("KERAS_BACKEND", "torch")  # Keras reads it on import.
keras: Any = importlib.import_module("keras")

_CALLBACK_HOOKS = {
    "on_train_begin": "callback.on_train_start",
    "on_epoch_begin": "callback.on_train_epoch_start",
    "on_epoch_end": "callback.on_train_epoch_end",
    "on_train_end": "callback.on_train_end",
    "on_test_begin": "callback.on_validation_start",
    "on_test_end": "callback.on_validation_end",
    "on_predict_begin": "callback.on_predict_start",
    "on_predict_end": "callback.on_predict_end",
}
_BATCH_HOOKS = {
    f"on_{theirs}_batch_{side}": f"callback.on_{ours}_batch_{side.replace('begin', 'start')}"
    for theirs, ours in (("train", "train"), ("test", "validation"), ("predict", "predict"))
    for side in ("begin", "end")
}
_STEPS = ("module.training_step", "module.validation_step", "module.predict_step")


class KerasAdapter:
    def describe(self) -> Capabilities:
        if keras.backend.backend() != "torch":
            raise AdapterError("The suite's model is a torch module. Set KERAS_BACKEND=torch.")
        return Capabilities(
            name="keras",
            version=keras.__version__,
            hooks=frozenset({*_CALLBACK_HOOKS.values(), *_BATCH_HOOKS.values(), *_STEPS}),
            features=frozenset(
                {
                    *(Feature.VALIDATION, Feature.VALIDATE, Feature.PREDICT, Feature.RETURNED_PREDICTIONS),
                    *(Feature.VALIDATION_EVERY_N_EPOCHS, Feature.BATCH_LIMITS, Feature.EVALUATION_LIMITS),
                    *(Feature.ACCUMULATION, Feature.CLIPPING, Feature.CLIPPING_BY_VALUE, Feature.STOP_REQUESTS),
                    *(Feature.EPOCH_SCHEDULERS, Feature.STEP_SCHEDULERS, Feature.SEVERAL_CALLBACKS),
                    *(Feature.CHECKPOINTS, Feature.COUNTERS, Feature.REPEATED_CALLS, Feature.RANKS),
                    *(Feature.EARLY_STOPPING, Feature.RANKED_CHECKPOINTS, Feature.ENDS_WITH_BEST),
                }
            ),
            batches="tuple",
            reports=frozenset({"train_loss", "epoch_loss", "val_loss"}),
            evaluates_with_gradients=True,
            overrides=("the model is built beforehand and computes its own loss, so Keras takes no batch to build it",),
            reasons={Feature.PROFILER: "The trainer has no profiler of its callbacks."},
        )

    def run(self, scenario: Scenario, kit: Kit) -> None:
        if scenario.ranks > 1:
            keras.distribution.initialize()
            keras.distribution.set_distribution(keras.distribution.DataParallel())
        for call in kit.calls():
            refuse_what_is_fixed(call, saves_at={BATCH_END, EPOCH_END})
            if call.new_trainer:
                kit.controls = _Controls(kit, call)
            kit.attempt(kit.controls.entry_point(call))


class _Model(keras.Model):  # type: ignore[misc]
    def __init__(self, kit: Kit) -> None:
        super().__init__()
        self.wrapper = keras.layers.TorchModuleWrapper(kit.network)
        self.step_of: Callable[[str], Any] = lambda stage: kit.hook(f"module.{stage}_step")
        self.evaluation_stage = "validation"
        self.built = True

    def call(self, inputs: Any, training: bool = False) -> Any:
        outputs = self.step_of("training" if training else self.evaluation_stage)(torch.as_tensor(inputs).long())
        return outputs["loss"] if "loss" in outputs else predictions(outputs)

    def compute_loss(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None, training: bool = True) -> Any:
        return y_pred


class _Controls:
    def __init__(self, kit: Kit, call: Call) -> None:
        self._kit = kit
        self._first = call
        settings = call.settings
        if kit.scenario.scheduler == "step" and settings.accumulate_grad_batches > 1:
            raise Unsupported("The trainer's schedules count batches, not optimizer steps.")
        self._epoch = 0
        self._saving = False
        self._backup = kit.folder / "backup"
        self._best = None
        if ranked := best_only(kit.scenario):
            options: dict[str, Any] = {"save_best_only": True, "save_weights_only": True, "mode": ranked.mode}
            self._best = keras.callbacks.ModelCheckpoint(kept_folder(kit) / "best.weights.h5", "score", **options)
        rate: Any = kit.learning_rate
        if kit.scenario.scheduler == "step":
            rate = keras.optimizers.schedules.ExponentialDecay(rate, 1, kit.decay)
        clipping = "clipvalue" if settings.gradient_clip_algorithm == "value" else "global_clipnorm"
        window = settings.accumulate_grad_batches if settings.accumulate_grad_batches > 1 else None
        options = {clipping: settings.gradient_clip_val, "gradient_accumulation_steps": window}
        self._model = _Model(kit)
        self._model.compile(keras.optimizers.SGD(rate, kit.momentum, **options), jit_compile=False)

    def entry_point(self, call: Call) -> Callable[[], Any]:
        """Return a function that makes the call."""
        kit = self._kit
        model = self._model
        limit = partial(_steps, call)
        if call.entry_point == "save_checkpoint":
            return self._keep_backup
        model.evaluation_stage = EVALUATION_STAGE[call.entry_point]
        callbacks = [_callback(kit, index) for index in range(kit.scenario.callbacks)]
        last = keras.callbacks.LambdaCallback(on_epoch_end=self._epoch_ended, on_train_batch_end=self._batch_ended)
        if not call.train:
            return partial(self._evaluate, call, {"callbacks": callbacks, "verbose": 0})
        refuse_other_settings(call, call if not self._first.train else self._first)
        first = keras.callbacks.LambdaCallback(on_epoch_begin=self._epoch_begun, on_epoch_end=self._add_score)
        return partial(
            model.fit,
            _data(kit, "train"),
            epochs=call.settings.max_epochs,
            steps_per_epoch=limit("train"),
            validation_data=_data(kit, "val"),
            validation_steps=limit("val"),
            validation_freq=call.settings.check_val_every_n_epoch,
            callbacks=[first, *callbacks, *self._own_callbacks(call), last],
            shuffle=False,
            verbose=0,
        )

    def _own_callbacks(self, call: Call) -> list[Any]:
        """Return Keras's own callbacks for the call's ranking, schedule, stopping and checkpoints."""
        kit = self._kit
        callbacks = [self._best] if self._best else []
        if kit.scenario.scheduler == "epoch":
            callbacks.append(keras.callbacks.LearningRateScheduler(lambda n: kit.learning_rate * kit.decay**n))
        if stop := plain_early_stop(kit.scenario):
            callbacks.append(keras.callbacks.EarlyStopping("score", stop.min_delta, stop.patience, mode=stop.mode))
        if kit.scenario.ends_with_best:
            patience = call.settings.max_epochs
            callbacks.append(keras.callbacks.EarlyStopping("score", 0, patience, mode="min", restore_best_weights=True))
        if call.resume or call.save_at or kit.saves_after_call:
            # It resumes from whatever its folder holds, and writes over that.
            shutil.rmtree(self._backup, ignore_errors=True)
            if call.resume:
                shutil.copytree(kit.checkpoint_path, self._backup)
            every = 1 if call.save_at and call.save_at.site == BATCH_END else "epoch"
            callbacks.append(keras.callbacks.BackupAndRestore(str(self._backup), every, delete_checkpoint=False))
        return callbacks

    def _evaluate(self, call: Call, options: dict[str, Any]) -> Any:
        kit = self._kit
        model = self._model
        if call.resume:
            model.optimizer.build(model.trainable_variables)
            model.load_weights(next(kit.checkpoint_path.glob("*.weights.h5")))
        if call.entry_point == "predict":
            outputs = model.predict(_data(kit, "predict"), steps=_steps(call, "predict"), **options)
            return torch.as_tensor(outputs).split(1)
        return kit.reported("val_loss", model.evaluate(_data(kit, "val"), steps=_steps(call, "val"), **options))

    def counters(self) -> tuple[int, int]:
        return self._epoch, int(self._model.optimizer.iterations)

    def request_stop(self) -> None:
        self._model.stop_training = True

    def save_checkpoint(self) -> None:
        self._saving = True

    def checkpoints(self) -> list[Path]:
        return list(kept_folder(self._kit).iterdir())

    def saved_weights(self, checkpoint: Path) -> Any:
        with h5py.File(checkpoint) as file:
            names: list[str] = []
            file.visit(names.append)
            return {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}

    def ranking(self) -> Ranking:
        return Ranking(next(iter(self.checkpoints()), None), self._best and self._best.best)

    def _keep_backup(self) -> None:
        shutil.copytree(self._backup, self._kit.checkpoint_path, dirs_exist_ok=True)
        self._saving = False

    def _epoch_begun(self, epoch: int, logs: Any) -> None:
        self._epoch = epoch

    def _add_score(self, epoch: int, logs: Any) -> None:
        if "val_loss" in logs:
            logs["score"] = self._kit.network.score()

    def _batch_ended(self, batch: int, logs: Any) -> None:
        self._kit.reported("train_loss", logs["loss"])
        if self._saving:
            self._keep_backup()

    def _epoch_ended(self, epoch: int, logs: Any) -> None:
        for ours, theirs in (("epoch_loss", "loss"), ("val_loss", "val_loss")):
            if theirs in logs:
                self._kit.reported(ours, logs[theirs])
        if self._saving:
            self._keep_backup()


class _Batches(keras.utils.PyDataset):  # type: ignore[misc]
    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, number: int) -> Any:
        return tuple(default_collate([self._dataset[number]]))


def _data(kit: Kit, stage: str) -> Any:
    """Return the stage's data in a form that Keras takes.

    Keras shares out a `PyDataset` among ranks, and refuses a torch loader there.
    """
    if kit.scenario.ranks == 1 or (dataset := kit.dataset(stage)) is None:
        return kit.loaders(stage)
    return _Batches(dataset)


def _steps(call: Call, stage: str) -> int | None:
    """Return the stage's limit as Keras's number of steps, or decline one that it cannot keep to."""
    limit = call.settings.batch_limit(stage)
    if limit is not None and call.loaders(stage) and not 0 < limit <= call.loaders(stage)[0].batches:
        raise Unsupported("The trainer has an exact number of steps, which cannot be zero or more than there is.")
    # Only from a loader's length does it know when to start it again.
    unknown = [loader.batches for loader in call.loaders(stage) if loader.claims or not loader.sized]
    if limit and stage == "train" and unknown and unknown[0] < limit * call.settings.max_epochs:
        raise Unsupported("The trainer asks for data that lasts for the steps of all epochs.")
    return limit


def _callback(kit: Kit, index: int) -> Any:
    """Return a Keras callback whose methods call the suite's hooks."""

    def around_batch(site: str) -> Callable[..., None]:
        return lambda self, batch, logs=None: kit.hook(site, index=index)(batch_idx=batch)

    own = methods(kit, _CALLBACK_HOOKS, index) | {name: around_batch(site) for name, site in _BATCH_HOOKS.items()}
    return type(f"Probe{index}", (keras.callbacks.Callback,), own)()

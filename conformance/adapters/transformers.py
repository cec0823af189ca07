"""The adapter for the `Trainer` of Hugging Face Transformers, from 4.51 on."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file  # type: ignore[import-not-found, unused-ignore]
from torch.utils.data import SequentialSampler, default_collate
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

from conformance.adapters.shared import (
    BATCH_END,
    EPOCH_END,
    EVALUATION_STAGE,
    TRANSFER,
    VALIDATION_END,
    StepModule,
    best_only,
    interval_across_epochs,
    kept_folder,
    methods,
    plain_early_stop,
    predictions,
    refuse_other_settings,
    refuse_what_is_fixed,
)
from conformance.contract import Capabilities, Feature, Ranking, Unsupported
from conformance.kit import Kit
from conformance.scenario import Call, Scenario
from conformance.trainer_events import TRANSFORMERS

_CALLBACK_HOOKS = {name: f"callback.{event.hook}" for name, event in TRANSFORMERS.items() if event.is_exact}
_SAMPLES_IN_ORDER = hasattr(TrainingArguments, "train_sampling_strategy")


class TransformersAdapter:
    def describe(self) -> Capabilities:
        stages = ("validation", "predict")
        evaluation = (site for stage in stages for site in (f"module.{stage}_step", f"callback.on_{stage}_batch_end"))
        return Capabilities(
            name="transformers",
            version=transformers.__version__,
            hooks=frozenset({*_CALLBACK_HOOKS.values(), *evaluation, "module.training_step", TRANSFER}),
            features=frozenset(
                {
                    *(Feature.VALIDATION, Feature.VALIDATE, Feature.PREDICT, Feature.RETURNED_PREDICTIONS),
                    *(Feature.STEP_LIMIT, Feature.STOP_REQUESTS, Feature.ACCUMULATION, Feature.CLIPPING),
                    *(Feature.STEP_SCHEDULERS, Feature.SEVERAL_CALLBACKS, Feature.OPEN_SIGNATURES),
                    *(Feature.VALIDATION_WITHIN_EPOCHS, Feature.VALIDATION_ACROSS_EPOCHS, Feature.REPEATED_CALLS),
                    *(Feature.CHECKPOINTS, Feature.COUNTERS, Feature.RANKS),
                    *(Feature.EARLY_STOPPING, Feature.RANKED_CHECKPOINTS, Feature.ENDS_WITH_BEST),
                }
            ),
            reports=frozenset({"train_loss", "val_loss", "val_metric"}),
            sized_lookahead=1,
            unsized_lookahead=1,
            validates_before_epoch_end=False,
            validates_cut_short_epoch=True,
            averages_short_window=True,
            overrides=(
                "Trainer._prepare_inputs, a private method, is the transfer hook; the loader's own move has none",
                *["Trainer._get_train_sampler, a private method, keeps the data in order"] * (not _SAMPLES_IN_ORDER),
            ),
            reasons={Feature.PROFILER: "The trainer has no profiler of its hooks."},
        )

    def run(self, scenario: Scenario, kit: Kit) -> None:
        if scenario.transfer == "reshape":
            raise Unsupported("The trainer's batches are always dictionaries.")
        for call in kit.calls():
            refuse_what_is_fixed(call, saves_at={BATCH_END, EPOCH_END, VALIDATION_END})
            _refuse_what_it_lacks(call)
            if call.new_trainer:
                kit.controls = _Controls(kit, call)
            kit.attempt(partial(kit.controls.make_call, call))


def _refuse_what_it_lacks(call: Call) -> None:
    settings = call.settings
    window = call.settings.accumulate_grad_batches
    if not call.train:
        if call.resume:
            raise Unsupported("The trainer loads checkpoints for training only.")
        return
    if not call.train[0].sized and settings.max_steps < 0:
        raise Unsupported("The trainer needs a step limit to train on data without a length.")
    if settings.max_steps > settings.max_epochs * math.ceil(call.train[0].batches / window):
        raise Unsupported("The trainer's step limit takes the place of its limit on epochs.")
    if call.train[0].claims and (call.resume or settings.max_steps >= 0):
        raise Unsupported("The trainer works out its epochs, and its place in one, from the loader's stated length.")
    if window > 1 and call.stop_at:
        raise Unsupported("The trainer fetches an accumulation window at once, and stops after optimizer steps.")
    if window > 1 and (interval_across_epochs(call) or (call.save_at and "batch" in call.save_at.site)):
        raise Unsupported("The trainer validates and saves after optimizer steps, not after batches.")


class _Controls:
    def __init__(self, kit: Kit, call: Call) -> None:
        self._kit = kit
        self._first = call
        self._model = (_OpenModel if kit.scenario.steps == "open" else _Model)(kit)
        self._arguments = _arguments(call, kit)
        self._optimizers = (kit.optimizer(), kit.scheduler())
        self._datasets = {"train_dataset": kit.dataset("train"), "eval_dataset": kit.dataset("val")}
        self._trainer: Any = None
        self._saving = False
        self._epochs_ended = 0

    def _build(self) -> None:
        kit = self._kit
        events = {"on_log": self._logged, "on_save": self._saved, "on_epoch_end": self._epoch_ended}
        callbacks = [_callback(kit, self._model, index) for index in range(kit.scenario.callbacks)]
        if stop := plain_early_stop(kit.scenario):
            if stop.min_delta:
                raise Unsupported("The trainer measures a least change from the best score, however small its lead.")
            callbacks.append(EarlyStoppingCallback(stop.patience))
        has_metrics = kit.scenario.reports or kit.scenario.counts_updates
        self._trainer = trainer = _Trainer(
            model=self._model,
            args=self._arguments,
            data_collator=self._with_labels if has_metrics or kit.scenario.steps == "open" else default_collate,
            compute_metrics=self._metrics if has_metrics else None,
            optimizers=self._optimizers,
            callbacks=[*callbacks, type("Listener", (TrainerCallback,), events)()],
            **self._datasets,
        )
        trainer.hook = kit.hook

    def _with_labels(self, samples: list[Any]) -> Any:
        """Collate the samples, and add labels unless they are for prediction.

        The trainer computes an evaluation's loss, and counts a window's items, only where there are labels.
        """
        labels = {"labels": torch.zeros(len(samples), dtype=torch.int64)}
        return default_collate(samples) | ({} if self._model.evaluation_stage == "predict" else labels)

    def _metrics(self, result: Any) -> dict[str, float]:
        return {"mean": float(result.predictions.mean()), "score": self._kit.network.score()}

    def make_call(self, call: Call) -> Any:
        kit = self._kit
        if call.entry_point == "save_checkpoint":
            return None  # It was saved with the last epoch.
        refuse_other_settings(call, self._first)
        self._epochs_ended = 0
        if call.new_trainer:
            self._build()
        self._model.evaluation_stage = EVALUATION_STAGE[call.entry_point]
        if call.entry_point == "predict":
            return torch.as_tensor(self._trainer.predict(kit.dataset("predict")).predictions).split(1)
        if call.entry_point == "validate":
            return self._trainer.evaluate(kit.dataset("val"))
        return self._trainer.train(resume_from_checkpoint=str(kit.checkpoint_path) if call.resume else None)

    def counters(self) -> tuple[int, int]:
        state = self._trainer.state
        return max(int(state.epoch or 0), self._epochs_ended), state.global_step

    def _epoch_ended(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        """`state.epoch` is a share of the stated length, so it stays short of a whole number if data ends early."""
        self._epochs_ended = math.ceil(state.epoch or 0)

    def request_stop(self) -> None:
        self._trainer.control.should_training_stop = True

    def save_checkpoint(self) -> None:
        self._trainer.control.should_save = self._saving = True

    def _saved(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        # The trainer saves at its last step too, which is not the checkpoint that a hook asked for.
        if self._saving or self._kit.saves_after_call:
            self._saving = False
            self._kit.checkpoint_path = Path(args.output_dir, f"checkpoint-{state.global_step}")

    def checkpoints(self) -> list[Path]:
        return list(kept_folder(self._kit).glob("checkpoint-*"))

    def saved_weights(self, checkpoint: Path) -> Any:
        return load_file(checkpoint / "model.safetensors")

    def ranking(self) -> Ranking:
        """Return the best checkpoint, and the latest one, which the trainer keeps beside it."""
        state = self._trainer.state
        others = (path for path in self.checkpoints() if str(path) != state.best_model_checkpoint)
        latest = next((path for path in others if path.name == f"checkpoint-{state.global_step}"), None)
        return Ranking(state.best_model_checkpoint, state.best_metric, latest)

    def _logged(self, args: Any, state: Any, control: Any, logs: Any, **others: Any) -> None:
        for ours, theirs in (("train_loss", "loss"), ("val_loss", "eval_loss"), ("val_metric", "eval_mean")):
            if theirs in logs:
                self._kit.reported(ours, logs[theirs], state.global_step)


class _Trainer(Trainer):  # type: ignore[misc]
    hook: Callable[..., Any]

    def _prepare_inputs(self, inputs: Any) -> Any:
        return self.hook(TRANSFER, default=super()._prepare_inputs)(inputs)

    def _get_train_sampler(self, *dataset: Any) -> Any:
        if _SAMPLES_IN_ORDER:
            return super()._get_train_sampler(*dataset)
        return SequentialSampler(self.train_dataset)


class _Model(StepModule):
    def forward(self, id: torch.Tensor, labels: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        outputs = super().forward({"id": id})
        if self.training or labels is not None:
            return {"loss": outputs["loss"], "logits": outputs["loss"].detach().repeat(len(id))}
        return {"logits": predictions(outputs)}


class _OpenModel(_Model):
    def forward(self, id: torch.Tensor, labels: torch.Tensor | None = None, **unused: Any) -> Any:  # type: ignore[override]
        return super().forward(id, labels)


def _callback(kit: Kit, model: _Model, index: int) -> Any:
    """Return a `TrainerCallback` whose events call the suite's hooks."""

    def on_pre_optimizer_step(self: Any, *progress: Any, optimizer: Any, **others: Any) -> None:
        kit.hook(_CALLBACK_HOOKS["on_pre_optimizer_step"], index=index)(optimizer)

    def on_prediction_step(self: Any, *progress: Any, **others: Any) -> None:
        kit.hook(f"callback.on_{model.evaluation_stage}_batch_end", index=index)()

    own = {method.__name__: method for method in (on_pre_optimizer_step, on_prediction_step)}
    return type(f"Probe{index}", (TrainerCallback,), methods(kit, _CALLBACK_HOOKS, index) | own)()


def _arguments(call: Call, kit: Kit) -> Any:
    """Return the call's settings as `TrainingArguments`."""
    settings = call.settings
    scenario = kit.scenario
    workers = {loader.workers for loader in (*call.train, *call.val, *call.predict)}
    interval = interval_across_epochs(call) if call.train else None
    ranked = best_only(scenario)
    if ranked and (interval or call.save_at):
        raise Unsupported("The adapter has the trainer rank the checkpoints of epochs' ends only.")
    watcher = ranked or scenario.early_stop
    saving = "epoch" if kit.saves_after_call or ranked else "no"
    if scenario.ends_with_best:  # The trainer asks for the same strategy as in evaluation, and for no more.
        saving = "steps" if interval else "epoch"
    evaluating = "epoch" if call.train and call.val else "no"
    if interval:
        evaluating = "steps"
    return TrainingArguments(
        output_dir=str(kept_folder(kit)),
        use_cpu=True,
        ddp_backend="gloo" if scenario.ranks > 1 else None,
        num_train_epochs=settings.max_epochs,
        max_steps=settings.max_steps,
        per_device_train_batch_size=scenario.batch_size,
        per_device_eval_batch_size=scenario.batch_size,
        dataloader_num_workers=max(workers),
        gradient_accumulation_steps=settings.accumulate_grad_batches,
        max_grad_norm=settings.gradient_clip_val or 0,
        lr_scheduler_type="constant",
        eval_strategy=evaluating,
        eval_steps=interval,
        save_strategy=saving,
        save_total_limit=1 if ranked else None,
        metric_for_best_model="score" if watcher or scenario.ends_with_best else None,
        greater_is_better=bool(watcher and watcher.mode == "max"),
        load_best_model_at_end=scenario.ends_with_best,
        restore_callback_states_from_checkpoint=bool(scenario.early_stop),
        logging_strategy="steps" if scenario.reports else "no",
        logging_steps=settings.log_every_n_steps,
        report_to="none",
        disable_tqdm=True,
        **({"train_sampling_strategy": "sequential"} if _SAMPLES_IN_ORDER else {}),
    )

"""The adapter for the `Trainer` of Hugging Face Transformers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch.utils.data import default_collate
from transformers import Trainer, TrainerCallback, TrainingArguments

from conformance.contract import Capabilities, Feature, Unsupported
from conformance.kit import Kit
from conformance.scenario import Call, Scenario

# `on_step_begin` has no counterpart: it runs once for each optimizer step, not for each batch.
_CALLBACK_HOOKS = {
    "on_train_begin": "callback.on_train_start",
    "on_epoch_begin": "callback.on_train_epoch_start",
    "on_pre_optimizer_step": "callback.on_before_optimizer_step",
    "on_substep_end": "callback.on_train_batch_end",
    "on_step_end": "callback.on_train_batch_end",
    "on_epoch_end": "callback.on_train_epoch_end",
    "on_train_end": "callback.on_train_end",
    "on_evaluate": "callback.on_validation_end",
    "on_predict": "callback.on_predict_end",
}
_EVALUATION_STAGE = {"fit": "validation", "validate": "validation", "predict": "predict"}
_TRANSFER = "module.transfer_batch_to_device"


class TransformersAdapter:
    def describe(self) -> Capabilities:
        stages = set(_EVALUATION_STAGE.values())
        evaluation = (each for stage in stages for each in (f"module.{stage}_step", f"callback.on_{stage}_batch_end"))
        return Capabilities(
            name="transformers",
            version=transformers.__version__,
            hooks=frozenset({*_CALLBACK_HOOKS.values(), *evaluation, "module.training_step", _TRANSFER}),
            features=frozenset(
                {
                    *(Feature.VALIDATION, Feature.VALIDATE, Feature.PREDICT, Feature.RETURNED_PREDICTIONS),
                    *(Feature.STEP_LIMIT, Feature.STOP_REQUESTS, Feature.ACCUMULATION, Feature.CLIPPING),
                    *(Feature.STEP_SCHEDULERS, Feature.SEVERAL_CALLBACKS),
                }
            ),
            sized_lookahead=1,
            unsized_lookahead=1,
            validates_before_epoch_end=False,
            validates_cut_short_epoch=True,
            averages_short_window=True,
            overrides=(
                "Trainer._prepare_inputs, a private method, is the transfer hook; the loader's own move has none",
            ),
            reasons={Feature.PROFILER: "The trainer has no profiler of its hooks."},
        )

    def run(self, scenario: Scenario, kit: Kit) -> None:
        if scenario.transfer == "reshape":
            raise Unsupported("The trainer's batches are always dictionaries.")
        for call in kit.calls():
            if call.train and not call.train[0].sized and call.settings.max_steps < 0:
                raise Unsupported("The trainer needs a step limit to train on data without a length.")
            kit.attempt(partial(self._make_call, call, kit))

    def _make_call(self, call: Call, kit: Kit) -> Any:
        stage = _EVALUATION_STAGE[call.entry_point]
        optimizer = kit.optimizer()
        trainer = _Trainer(
            model=_Model(kit, stage),
            args=_arguments(call, kit),
            data_collator=default_collate,
            train_dataset=kit.dataset("train"),
            eval_dataset=kit.dataset("val"),
            optimizers=(optimizer, kit.scheduler()),
            callbacks=[_callback(kit, stage, index) for index in range(kit.scenario.callbacks)],
        )
        trainer.transfer = kit.hook(_TRANSFER, default=super(_Trainer, trainer)._prepare_inputs)
        kit.controls = SimpleNamespace(request_stop=lambda: setattr(trainer.control, "should_training_stop", True))
        if call.entry_point == "predict":
            return torch.as_tensor(trainer.predict(kit.dataset("predict")).predictions).split(1)
        return trainer.train() if call.train else trainer.evaluate()


class _Trainer(Trainer):  # type: ignore[misc]
    transfer: Callable[..., Any]

    def _prepare_inputs(self, inputs: Any) -> Any:
        return self.transfer(inputs)


class _Model(torch.nn.Module):
    def __init__(self, kit: Kit, evaluation_stage: str) -> None:
        super().__init__()
        self.network = kit.network
        self._steps = {True: kit.hook("module.training_step"), False: kit.hook(f"module.{evaluation_stage}_step")}

    def forward(self, id: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self._steps[self.training]({"id": id})
        return {"loss": outputs["loss"]} if self.training else {"logits": outputs.get("id", [torch.zeros(1)])[0]}


def _callback(kit: Kit, evaluation_stage: str, index: int) -> Any:
    def method(site: str) -> Callable[..., None]:
        hook = kit.hook(site, index=index)
        if site.endswith("optimizer_step"):
            return lambda self, *progress, optimizer, **others: hook(optimizer)
        return lambda self, *progress, **others: hook()

    sites = {**_CALLBACK_HOOKS, "on_prediction_step": f"callback.on_{evaluation_stage}_batch_end"}
    return type(f"Probe{index}", (TrainerCallback,), {name: method(site) for name, site in sites.items()})()


def _arguments(call: Call, kit: Kit) -> Any:
    settings = call.settings
    workers = {loader.workers for loader in (*call.train, *call.val, *call.predict)}
    return TrainingArguments(
        output_dir=str(kit.folder),
        use_cpu=True,
        num_train_epochs=settings.max_epochs,
        max_steps=settings.max_steps,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        train_sampling_strategy="sequential",
        dataloader_num_workers=max(workers),
        gradient_accumulation_steps=settings.accumulate_grad_batches,
        max_grad_norm=settings.gradient_clip_val or 0,
        lr_scheduler_type="constant",
        eval_strategy="epoch" if call.train and call.val else "no",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )

"""The adapter for MMEngine's `Runner`, with its epoch-based loop."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import partial
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mmengine
import torch
from mmengine.dataset import DefaultSampler
from mmengine.dist import broadcast_object_list
from mmengine.evaluator import BaseMetric
from mmengine.hooks import CheckpointHook, EarlyStoppingHook, Hook
from mmengine.model import BaseDataPreprocessor, BaseModel, MMDistributedDataParallel
from mmengine.optim import OptimWrapper
from mmengine.runner import EpochBasedTrainLoop, Runner
from mmengine.structures import BaseDataElement
from torch.utils.data import DataLoader

from conformance.adapters.shared import (
    EPOCH_END,
    EVALUATION_STAGE,
    TRANSFER,
    VALIDATION_END,
    best_only,
    kept_folder,
    methods,
    refuse_other_settings,
    refuse_what_is_fixed,
)
from conformance.contract import Capabilities, Feature, Ranking, Unsupported
from conformance.kit import Kit
from conformance.scenario import Call, Scenario

_STAGES = {"train": "train", "val": "validation", "test": "test"}
_SIDES = {"before": "start", "after": "end"}
_CALLBACK_HOOKS = {
    f"{when}_{theirs}{part}": f"callback.on_{ours}{part}_{side}"
    for theirs, ours in _STAGES.items()
    for when, side in _SIDES.items()
    for part in ("", "_epoch")
}
_BATCH_HOOKS = {
    f"{when}_{theirs}_iter": f"callback.on_{ours}_batch_{side}"
    for theirs, ours in _STAGES.items()
    for when, side in _SIDES.items()
}
_RULES = {"min": "less", "max": "greater"}
_STEPS = ("module.training_step", "module.validation_step", "module.test_step")


class MMEngineAdapter:
    saves_at: Container[str] = (EPOCH_END, VALIDATION_END)

    def describe(self) -> Capabilities:
        return Capabilities(
            name="mmengine",
            version=mmengine.__version__,
            hooks=frozenset({*_CALLBACK_HOOKS.values(), *_BATCH_HOOKS.values(), *_STEPS, TRANSFER}),
            features=frozenset(
                {
                    *(Feature.VALIDATION, Feature.VALIDATE, Feature.TEST, Feature.VALIDATION_EVERY_N_EPOCHS),
                    *(Feature.ACCUMULATION, Feature.CLIPPING, Feature.CLIPPING_BY_VALUE, Feature.STOP_REQUESTS),
                    *(Feature.EPOCH_SCHEDULERS, Feature.STEP_SCHEDULERS, Feature.SEVERAL_CALLBACKS),
                    *(Feature.CHECKPOINTS, Feature.COUNTERS, Feature.REPEATED_CALLS, Feature.RANKS),
                    *(Feature.EARLY_STOPPING, Feature.RANKED_CHECKPOINTS),
                }
            ),
            reports=frozenset({"train_loss", "val_loss", "val_metric"}),
            resumes_within_epoch=False,
            overrides=(
                "Runner._log_env, a private method, does nothing, since it starts compilers to log versions",
                "the visualizer's add_scalars, to see what is logged",
            ),
            bridges=("checkpoints are loaded with TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1",),
            reasons={
                Feature.STEP_LIMIT: "A step limit belongs to the trainer's other loop, which has its own adapter.",
                Feature.PROFILER: "The trainer has no profiler of its hooks.",
            },
        )

    def build(self, kit: Kit, call: Call) -> Controls:
        return Controls(kit, call)

    def run(self, scenario: Scenario, kit: Kit) -> None:
        if scenario.ranks > 1:
            torch.distributed.init_process_group("gloo")  # The runner's own launcher selects a GPU.
        bridge = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"} if scenario.bridged else {}
        with patch.dict(os.environ, bridge), ExitStack() as cleanup:
            for call in kit.calls():
                refuse_what_is_fixed(call, self.saves_at)
                if scenario.scheduler == "step" and call.settings.accumulate_grad_batches > 1:
                    raise Unsupported("The trainer's schedulers count batches, not optimizer steps.")
                if call.settings.accumulate_grad_batches > 1 and any(loader.claims for loader in call.train):
                    raise Unsupported("The trainer finds a run's last window from the loader's stated length.")
                if not all(loader.sized for stage in _STAGES for loader in call.loaders(stage)):
                    raise Unsupported("The trainer's epoch-based loops need a dataset with a length.")
                if call.new_trainer:
                    kit.controls = self.build(kit, call)
                    cleanup.callback(kit.controls.close)
                kit.attempt(partial(kit.controls.make_call, call))


class _Runner(Runner):  # type: ignore[misc]
    def _log_env(self, env_cfg: Any) -> None:
        pass


class _Preprocessor(BaseDataPreprocessor):  # type: ignore[misc]
    transfer: Callable[[Any], Any]

    def forward(self, data: Any, training: bool = False) -> Any:
        return {"batch": self.transfer(data)}


class _Model(BaseModel):  # type: ignore[misc]
    def __init__(self, kit: Kit, *, is_new: bool) -> None:
        super().__init__(data_preprocessor=_Preprocessor())
        if is_new:  # The runner has each part of a new model set its first weights.
            part: Any = torch.nn.Module()
            part.init_weights = kit.network.reset_weights
            self.part = part
        self.data_preprocessor.transfer = kit.hook(TRANSFER, default=self.data_preprocessor.cast_data)
        self.network = kit.network
        self.evaluation_stage = "validation"
        self._kit = kit

    def forward(self, batch: Any, mode: str) -> Any:
        loss = self._kit.hook(f"module.{'training' if mode == 'loss' else self.evaluation_stage}_step")(batch)["loss"]
        if mode == "loss":
            return {"loss": loss}
        sample = {"value": float(loss), "score": self.network.score()}
        samples = [sample] * (len(batch["id"]) if self._kit.scenario.reports else 1)
        return [*samples, BaseDataElement(loss={"loss": loss})]  # The loop averages a last element of this form.


class _Mean(BaseMetric):  # type: ignore[misc]
    results: list[dict[str, float]]

    def process(self, data_batch: Any, data_samples: Any) -> None:
        self.results.extend(data_samples)

    def compute_metrics(self, results: list[dict[str, float]]) -> dict[str, float]:
        return {name: sum(result[name] for result in results) / max(1, len(results)) for name in ("value", "score")}


class Controls:
    def __init__(self, kit: Kit, call: Call) -> None:
        self._kit = kit
        self._first = call
        scenario = kit.scenario
        settings = call.settings
        self._model = model = _Model(kit, is_new=call.new_module)
        # A runner is built with its training loop, so it needs the fit that it will make, in this call or a later one.
        _, *later = dropwhile(lambda other: other is not call, scenario.calls)
        own_calls = (call, *takewhile(lambda other: not other.new_trainer, later))
        self._fit = next((own for own in own_calls if own.train), None)
        every = settings.log_every_n_steps
        name = uuid.uuid4().hex  # Loggers and message hubs are global, by name.
        reporter = type("Reporter", (Hook,), {"after_val_epoch": self._validated})()
        self._runner = _Runner(
            MMDistributedDataParallel(module=model) if scenario.ranks > 1 else model,
            work_dir=str(kit.folder),
            experiment_name=name,
            launcher="pytorch" if scenario.ranks > 1 else "none",
            custom_hooks=[
                *(self._callback(index) for index in range(scenario.callbacks)),
                reporter,
                *_stopper(scenario),
            ],
            default_hooks={
                "checkpoint": self._checkpoint_hook(call),
                "logger": {"type": "LoggerHook", "interval": every} if scenario.reports else None,
            },
            log_processor={"window_size": every},
            log_level="ERROR",
            randomness={"seed": 0},
            env_cfg={"dist_cfg": {"backend": "gloo"}},
            load_from=str(kit.checkpoint_path) if call.resume else None,
            resume=call.resume and bool(call.train),
            **(self._training(self._fit) if self._fit else {}),
            **self._evaluation("val", call),
            **self._evaluation("test", call),
        )
        self._runner.visualizer.add_scalars = self._logged

    def _callback(self, index: int) -> Any:
        kit = self._kit

        def around_batch(site: str) -> Callable[..., None]:
            hook = kit.hook(site, index=index)
            return lambda _, runner, batch_idx, data_batch, **others: hook(batch=data_batch, batch_idx=batch_idx)

        own = methods(kit, _CALLBACK_HOOKS, index) | {name: around_batch(site) for name, site in _BATCH_HOOKS.items()}
        return type(f"Probe{index}", (Hook,), own)()

    def _checkpoint_hook(self, call: Call) -> dict[str, Any] | None:
        saves = self._kit.saves_after_call or (call.save_at and call.save_at.site == EPOCH_END)
        options: dict[str, Any] = {"interval": 1} if saves else {}
        if ranked := best_only(self._kit.scenario):
            folder = str(kept_folder(self._kit))
            options |= {"save_best": "metric/score", "rule": _RULES[ranked.mode], "out_dir": folder}
        return {"type": "CheckpointHook", "save_last": False, **options} if options else None

    def _loader(self, stage: str) -> Any:
        if self._kit.scenario.ranks == 1:
            return self._kit.loaders(stage)
        dataset = self._kit.dataset(stage)
        return DataLoader(dataset, sampler=DefaultSampler(dataset, shuffle=False, seed=0))

    def _training(self, call: Call) -> dict[str, Any]:
        """Return the runner's arguments for training."""
        kit = self._kit
        settings = call.settings
        limit = settings.gradient_clip_val
        by_value = settings.gradient_clip_algorithm == "value"
        clipping = {"type": "value", "clip_value": limit} if by_value else {"max_norm": limit}
        schedule = {"type": "ExponentialLR", "gamma": kit.decay, "by_epoch": kit.scenario.scheduler == "epoch"}
        return {
            # The loader is asked for when training starts, which may be in a later call.
            "train_dataloader": [],
            "train_cfg": {"type": lambda runner, dataloader: self._training_loop(runner, call)},
            "optim_wrapper": OptimWrapper(kit.optimizer(), settings.accumulate_grad_batches, limit and clipping),
            "param_scheduler": schedule if kit.scenario.scheduler else None,
        }

    def _training_loop(self, runner: Any, call: Call) -> Any:
        epochs = call.settings.max_epochs
        every = call.settings.check_val_every_n_epoch
        return EpochBasedTrainLoop(runner, self._loader("train"), epochs, val_interval=every)

    def _evaluation(self, stage: str, call: Call) -> dict[str, Any]:
        """Return the runner's arguments for the stage, if the call has a loader for it."""
        if not call.loaders(stage):
            return {}
        folders = [str(self._kit.folder / "collected")]
        broadcast_object_list(folders)  # Ranks hand in their results through one folder.
        metric = _Mean(prefix="metric", collect_dir=folders[0])
        return {f"{stage}_dataloader": self._loader(stage), f"{stage}_cfg": {}, f"{stage}_evaluator": [metric]}

    def make_call(self, call: Call) -> None:
        runner = self._runner
        if call.entry_point == "save_checkpoint":
            self._use_latest_checkpoint()
            return
        refuse_other_settings(call, self._fit or call)
        if (call.val, call.test) != (self._first.val, self._first.test):
            raise Unsupported("The trainer's data is fixed when it is built.")
        self._model.evaluation_stage = EVALUATION_STAGE[call.entry_point]
        self._trains = bool(call.train)
        {"fit": runner.train, "validate": runner.val, "test": runner.test}[call.entry_point]()

    def close(self) -> None:
        """Close the log file, which each runner opens and keeps open."""
        for handler in self._runner.logger.handlers:
            handler.close()

    def counters(self) -> tuple[int, int]:
        return (self._runner.epoch, self._runner.iter) if self._trains else (0, 0)

    def request_stop(self) -> None:
        self._runner.train_loop.stop_training = True

    def save_checkpoint(self) -> None:
        """`CheckpointHook` saves at each epoch's end. At any other hook, a user calls the runner's method."""
        if self._first.save_at and self._first.save_at.site == EPOCH_END:
            self._use_checkpoint_of(self._runner.epoch + 1)
        else:
            self._runner.save_checkpoint(str(self._kit.checkpoint_path.parent), self._kit.checkpoint_path.name)

    def _use_latest_checkpoint(self) -> None:
        self._use_checkpoint_of(self._runner.epoch)

    def _use_checkpoint_of(self, epoch: int) -> None:
        """Point the kit at the file that `CheckpointHook` saves after that epoch."""
        (hook,) = (hook for hook in self._runner.hooks if isinstance(hook, CheckpointHook))
        self._kit.checkpoint_path = Path(hook.out_dir, f"epoch_{epoch}.pth")

    def checkpoints(self) -> list[Path]:
        return list(kept_folder(self._kit).rglob("best_*.pth"))

    def saved_weights(self, checkpoint: Path) -> Any:
        return torch.load(checkpoint, weights_only=False)["state_dict"]

    def ranking(self) -> Ranking:
        return Ranking(*map(self._runner.message_hub.get_info, ("best_ckpt", "best_score")))

    def _logged(self, scalars: Any, step: int, **others: Any) -> None:
        if "lr" in scalars:
            self._kit.reported("train_loss", scalars["loss"], step)

    def _validated(self, runner: Any, metrics: Any) -> None:
        for ours, theirs in (("val_loss", "loss"), ("val_metric", "metric/value")):
            if theirs in metrics:
                self._kit.reported(ours, metrics[theirs])


def _stopper(scenario: Scenario) -> list[Any]:
    """Return the hook for the scenario's early stopping, as a list that is empty without one."""
    if not (stop := scenario.early_stop):
        return []
    if stop.divergence_threshold is not None:
        raise Unsupported("The trainer's early stopping has no such threshold.")
    if not scenario.calls[0].train:
        raise Unsupported("The trainer's early stopping needs the training loop in every call.")
    options = {"patience": stop.patience, "stopping_threshold": stop.stopping_threshold}
    return [EarlyStoppingHook("metric/score", _RULES[stop.mode], stop.min_delta, **options)]

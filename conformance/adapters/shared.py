"""What the adapters of trainers with an API of their own have in common."""

from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

import torch

from conformance.contract import Unsupported
from conformance.kit import Kit
from conformance.scenario import Call, Scenario
from conformance.scenario.builtins import Checkpointing, EarlyStop

TRANSFER = "module.transfer_batch_to_device"
EPOCH_END = "callback.on_train_epoch_end"
BATCH_END = "callback.on_train_batch_end"
VALIDATION_END = "callback.on_validation_end"
EVALUATION_STAGE = {"fit": "validation", "validate": "validation", "test": "test", "predict": "predict"}


class StepModule(torch.nn.Module):
    """A model whose forward pass is the suite's step, for trainers that call the model."""

    def __init__(self, kit: Kit) -> None:
        super().__init__()
        self.network = kit.network
        self.evaluation_stage = "validation"
        self._hook = kit.hook

    def forward(self, batch: Any) -> Any:
        return self._hook("module.training_step" if self.training else f"module.{self.evaluation_stage}_step")(batch)


def predictions(outputs: Mapping[str, Any]) -> torch.Tensor:
    """Return what a predict step returned, as one tensor."""
    tensor: torch.Tensor = outputs.get("id", [torch.zeros(1)])[0]
    return tensor


def methods(kit: Kit, sites: Mapping[str, str], index: int) -> dict[str, Callable[..., None]]:
    """Return, for each of a callback's method names, a method that calls its hook without arguments."""

    def method(hook: Callable[..., Any]) -> Callable[..., None]:
        return lambda *ignored, **others: hook()

    return {name: method(kit.hook(site, index=index)) for name, site in sites.items()}


def interval_across_epochs(call: Call) -> int | None:
    """Return the batches between two validations, for a trainer that counts them from the start of the run."""
    settings = call.settings
    loader = call.train[0]
    interval = settings.val_check_interval
    if not (call.val and isinstance(interval, int)):
        return None
    length = min(loader.batches, settings.batch_limit("train") or loader.batches)
    if settings.check_val_every_n_epoch and (length % interval or settings.check_val_every_n_epoch > 1):
        raise Unsupported("The trainer counts its validation interval from the start of the run.")
    return interval


def refuse_other_settings(call: Call, first: Call) -> None:
    """Decline a later fit with other settings or data, on a trainer that fixes them when it is built."""
    if call.entry_point == "fit" and (call.settings, call.train, call.val) != (first.settings, first.train, first.val):
        raise Unsupported("The trainer's settings and data are fixed when it is built.")


def refuse_what_is_fixed(call: Call, saves_at: Container[str]) -> None:
    """Decline a new module on an old trainer, and a save at any hook but these."""
    if call.new_module and not call.new_trainer:
        raise Unsupported("The trainer is built around one model.")
    if call.save_at and call.save_at.site not in saves_at:
        raise Unsupported(f"The trainer cannot save at {call.save_at.site}.")


def plain_early_stop(scenario: Scenario) -> EarlyStop | None:
    """Return the scenario's early stopping, or decline if it needs more than a patience and a least change."""
    stop = scenario.early_stop
    if stop and (stop.stopping_threshold, stop.divergence_threshold) != (None, None):
        raise Unsupported("The trainer's early stopping has no such threshold.")
    if stop and not stop.patience:
        raise Unsupported("The trainer's patience counts from 1.")
    if stop and scenario.diverges_at is not None:
        raise Unsupported("The trainer's early stopping leaves a score of NaN to another callback.")
    return stop


def best_only(scenario: Scenario) -> Checkpointing | None:
    """Return the scenario's checkpointing, or decline if it needs more than one run's best checkpoint.

    It is for a trainer that keeps one best checkpoint, under a name that a new run is meant to write over.
    """
    ranked = scenario.checkpointing
    (_, *later) = scenario.calls
    is_new_run = (call.resume_from or (call.new_trainer and not call.resume) for call in later)
    if ranked and (ranked != Checkpointing(mode=ranked.mode) or any(is_new_run)):
        raise Unsupported("The trainer's ranking keeps one run's best checkpoint, and no more.")
    return ranked


def kept_folder(kit: Kit) -> Path:
    folder = kit.folder / "kept"
    folder.mkdir(exist_ok=True)
    return folder

"""Sorts a profile's self times into the phases of a run."""

import re
from collections.abc import Iterable

from reference_trainer.profilers.rows import Row

PHASES = (
    "fetch",
    "transfer",
    "forward",
    "backward",
    "optimizer",
    "logging",
    "checkpoints",
    "callbacks",
    "trainer",
    "other",
)

WAITING_ROW = "[Trainer].wait_for_ranks"
"""Its phase, "waiting", exists only in the profile of one rank among several."""

METHODS = {
    "fetch": ("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader"),
    "transfer": (
        *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
        *("convert_input", "batch_to_device", "wait_for_transfer"),
    ),
    "forward": ("training_step", "validation_step", "test_step", "predict_step"),
    "backward": ("backward",),
    "optimizer": (
        *("configure_optimizers", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"),
        *("configure_gradient_clipping", "clip_gradients"),
    ),
    "checkpoints": (
        *("save_checkpoint", "on_save_checkpoint", "state_dict"),
        *("load_checkpoint", "on_load_checkpoint", "load_state_dict"),
        *("load_model_state_dict", "load_optimizer_state_dict"),
    ),
}

_PHASE_OF_METHOD = {method: phase for phase, methods in METHODS.items() for method in methods}
_PHASE_OF_OWNER = {"Callback": "callbacks", "Module": "other", "DataModule": "other", "Trainer": "trainer"}
_TRAINERS = re.compile(r"\[(Trainer|Module|DataModule|Callback|Strategy|Precision|Logger|\w+Loop)\].*\.(\w+)")


def is_trainers(name: str) -> bool:
    """Whether the trainer opens spans of this name, as opposed to its user."""
    return _TRAINERS.fullmatch(name) is not None


def split(tree: Iterable[Row]) -> dict[str, float]:
    seconds = dict.fromkeys(PHASES, 0.0)
    phases: dict[tuple[str, ...], str] = {}
    for row in tree:
        phase = phases[row.path] = _own_phase(row.name) or phases.get(row.path[:-1], "other")
        seconds[phase] = seconds.get(phase, 0.0) + row.self_time
    return seconds


def _own_phase(name: str) -> str | None:
    """`None` for a span that belongs to the phase around it."""
    parts = _TRAINERS.fullmatch(name)
    if parts is None:
        return None
    if name == WAITING_ROW:
        return "waiting"
    owner, method = parts.groups()
    if owner == "Logger":
        return "logging"
    if owner.endswith("Loop"):
        return "fetch"
    return _PHASE_OF_METHOD.get(method) or _PHASE_OF_OWNER.get(owner)

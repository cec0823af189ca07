"""What other trainers call the moments of the lifecycle. Their adapters and the watcher both read these tables."""

from typing import NamedTuple


class TrainerEvent(NamedTuple):
    """One of a trainer's own events."""

    hook: str
    """The nearest callback hook of the registry."""
    is_exact: bool = True
    """False if the hook can be due without this event, or another of the table, taking place."""
    is_in_every_run: bool = True
    """Whether each training run has it, in the lifecycle's order."""


TRANSFORMERS = {
    "on_train_begin": TrainerEvent("on_train_start"),
    "on_epoch_begin": TrainerEvent("on_train_epoch_start"),
    # It runs once for each optimizer step, so not for the later batches of a window.
    "on_step_begin": TrainerEvent("on_train_batch_start", is_exact=False),
    "on_pre_optimizer_step": TrainerEvent("on_before_optimizer_step", is_in_every_run=False),
    "on_substep_end": TrainerEvent("on_train_batch_end", is_in_every_run=False),
    "on_step_end": TrainerEvent("on_train_batch_end"),
    "on_epoch_end": TrainerEvent("on_train_epoch_end"),
    "on_train_end": TrainerEvent("on_train_end"),
    "on_evaluate": TrainerEvent("on_validation_end", is_in_every_run=False),
    "on_predict": TrainerEvent("on_predict_end", is_in_every_run=False),
}

IGNITE = {
    "STARTED": "start",
    "EPOCH_STARTED": "epoch_start",
    "ITERATION_STARTED": "batch_start",
    "ITERATION_COMPLETED": "batch_end",
    "EPOCH_COMPLETED": "epoch_end",
    "COMPLETED": "end",
}
"""An engine serves any stage, so these are the ends of the hooks' names: `on_<stage>_<moment>`."""

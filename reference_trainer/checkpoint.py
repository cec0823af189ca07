"""Gathers a checkpoint from its owners, and hands one back to them."""

from __future__ import annotations

import copy
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reference_trainer.checkpoint_files import FORMAT, FORMAT_KEY
from reference_trainer.data.loader_state import LoaderState
from reference_trainer.errors import MisconfigurationException
from reference_trainer.progress import Progress
from spec import Owner

if TYPE_CHECKING:
    from reference_trainer.run import Run

Checkpoint = dict[str, Any]


def gather(run: Run, *, weights_only: bool) -> Checkpoint:
    trainer, hooks = run.trainer, run.hooks
    checkpoint: Checkpoint = {
        FORMAT_KEY: FORMAT,
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "state_dict": hooks.strategy_lightning_module_state_dict(),
    }
    if not weights_only:
        checkpoint["progress"] = trainer._progress.resume_point()
        if loader_state := trainer._loader_state.snapshot():
            checkpoint["train_loader_state"] = loader_state
        checkpoint["epoch_sums"] = run.training_log.partial_sums() if checkpoint["progress"]["batches"] else []
        # A plateau scheduler that is still due a step when the run resumes needs the value that it monitors.
        checkpoint["callback_metrics"] = dict(trainer.callback_metrics)
        checkpoint["callbacks"] = _states(run, Owner.CALLBACK)
        checkpoint["optimizer_states"] = [hooks.strategy_optimizer_state(each) for each in trainer.optimizers]
        checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
        checkpoint |= _states(run, Owner.PRECISION)
        _announce(run, "on_save_checkpoint", Owner.PRECISION, checkpoint)
    checkpoint |= _states(run, Owner.DATAMODULE)
    if not weights_only:
        _announce(run, "on_save_checkpoint", Owner.CALLBACK, checkpoint)
    _announce(run, "on_save_checkpoint", Owner.MODULE, checkpoint)
    return checkpoint


def require_training_state(checkpoint: Checkpoint, path: Path) -> None:
    if "progress" not in checkpoint:
        cause = "was saved with `weights_only=True`" if FORMAT_KEY in checkpoint else "comes from another trainer"
        raise MisconfigurationException(
            f"`fit` cannot resume from {path}, which {cause}. To train on from its weights, load its `state_dict` "
            "into the module and call `fit` without `ckpt_path`."
        )


def restore_user_state(run: Run, checkpoint: Checkpoint) -> None:
    """The first half of loading, before the module moves to its device."""
    _announce(run, "on_load_checkpoint", Owner.MODULE, checkpoint)
    run.hooks.strategy_load_model_state_dict(checkpoint, run.module.strict_loading)
    _load_states(run, Owner.DATAMODULE, checkpoint)
    if "callbacks" in checkpoint:
        if unclaimed := checkpoint["callbacks"].keys() - {each.state_key for each in run.trainer.callbacks}:
            warnings.warn(f"The checkpoint has state for callbacks that are absent: {sorted(unclaimed)}.", stacklevel=2)
        _announce(run, "on_load_checkpoint", Owner.CALLBACK, checkpoint)
        _load_states(run, Owner.CALLBACK, checkpoint["callbacks"])


def restore_precision(run: Run, checkpoint: Checkpoint) -> None:
    _announce(run, "on_load_checkpoint", Owner.PRECISION, checkpoint)
    _load_states(run, Owner.PRECISION, checkpoint)


def restore_training_state(run: Run, checkpoint: Checkpoint) -> None:
    """The second half, once `fit` has optimizers to restore."""
    trainer = run.trainer
    for key, configured in (("optimizer_states", trainer.optimizers), ("lr_schedulers", trainer.lr_scheduler_configs)):
        if len(checkpoint[key]) != len(configured):
            raise MisconfigurationException(
                f"The checkpoint has {len(checkpoint[key])} `{key}`, but `configure_optimizers` now gives "
                f"{len(configured)}. Configure the same ones, or load only the weights."
            )
    progress = Progress(**checkpoint["progress"])
    if progress.epoch > trainer.max_epochs >= 0:
        raise MisconfigurationException(
            f"The checkpoint has completed {progress.epoch} epochs, more than `max_epochs={trainer.max_epochs}`. "
            "Raise `max_epochs`."
        )
    run.hooks.strategy_load_optimizer_state_dict(checkpoint)
    for config, state in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=True):
        config.scheduler.load_state_dict(state)
    trainer._progress = progress
    trainer._loader_state = LoaderState(progress, checkpoint.get("train_loader_state"))
    run.training_log.carry_over(checkpoint["epoch_sums"], trainer.registry)
    trainer.callback_metrics.update(checkpoint["callback_metrics"])


def _announce(run: Run, key: str, owner: Owner, checkpoint: Checkpoint) -> None:
    for _, call in run.hooks.each(key, owner):
        call(checkpoint)


def _state_key(instance: Any) -> str:
    return getattr(instance, "state_key", type(instance).__qualname__)


def _states(run: Run, owner: Owner) -> Checkpoint:
    states = {}
    for instance, state_dict in run.hooks.each("state_dict", owner):
        if state := state_dict():
            states[_state_key(instance)] = state
    return states


def _load_states(run: Run, owner: Owner, states: Checkpoint) -> None:
    for instance, load_state_dict in run.hooks.each("load_state_dict", owner):
        if state := states.get(_state_key(instance)):
            load_state_dict(copy.deepcopy(state))

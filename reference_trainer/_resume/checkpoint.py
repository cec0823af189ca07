"""Gathers a checkpoint from its owners, and hands one back to them."""

from __future__ import annotations

import copy
import io
import pickle
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from reference_trainer._base.errors import CheckpointError
from reference_trainer._base.position import Progress
from reference_trainer._base.states import TrainerFn
from reference_trainer._checkpoint_io.files import FORMAT, FORMAT_KEY
from reference_trainer._resume.lightning_layout import LIGHTNING_VERSION, from_lightning, to_lightning
from reference_trainer._resume.resume import gather_process_state, restore_process_state
from reference_trainer.hyperparameters import HasHyperparameters
from spec import Owner

if TYPE_CHECKING:
    from reference_trainer._dispatch.dispatcher import Dispatcher
    from reference_trainer.trainer.entry_point import Run

Checkpoint = dict[str, Any]

_OWN_LOOP = "hookspec"
"""The key in `loops` for what this trainer needs in order to resume, and Lightning has no place for."""
_ADDED_COUNTERS = ("updates", "update_pending", "validation_rows")


def gather(run: Run, *, weights_only: bool) -> Checkpoint:
    trainer, hooks = run.trainer, run.hooks
    progress = trainer._progress.resume_point()
    checkpoint: Checkpoint = {
        FORMAT_KEY: FORMAT,
        "pytorch-lightning_version": LIGHTNING_VERSION,
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "state_dict": hooks.strategy_lightning_module_state_dict(),
        "loops": to_lightning(Progress(**progress), automatic=run.module.automatic_optimization),
    }
    if not weights_only:
        checkpoint["loops"][_OWN_LOOP] = {
            # The first release refuses names in `progress` that it does not know.
            "progress": {name: value for name, value in progress.items() if name not in _ADDED_COUNTERS},
            "added_progress": {name: progress[name] for name in _ADDED_COUNTERS},
            # A program that stops itself may well be resumed. One that a signal interrupted has yet to stop.
            "stop_requested": bool(run.signals.heard or run.signals.received) and trainer._stop_requests.by_program,
            "callbacks": {each.state_key: state for each in trainer.callbacks if (state := each._resume_state())},
            "measured_after": dict(trainer._metrics.measured_after),
            **gather_process_state(run, Progress(**progress)),
            # A plateau scheduler that is still due a step when the run resumes needs the value that it monitors.
            "callback_metrics": dict(trainer.callback_metrics),
        }
        checkpoint["callbacks"] = _states(run, Owner.CALLBACK)
        checkpoint["optimizer_states"] = [hooks.strategy_optimizer_state(each) for each in trainer.optimizers]
        checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
        checkpoint |= _states(run, Owner.PRECISION)
        announce(hooks, "on_save_checkpoint", Owner.PRECISION, checkpoint)
    checkpoint |= _hyperparameters(run.module) | _hyperparameters(run.datamodule) | _states(run, Owner.DATAMODULE)
    if not weights_only:
        announce(hooks, "on_save_checkpoint", Owner.CALLBACK, checkpoint)
    announce(hooks, "on_save_checkpoint", Owner.MODULE, checkpoint)
    return checkpoint


def _hyperparameters(owner: HasHyperparameters | None) -> Checkpoint:
    if owner is None or not owner.hparams:
        return {}
    saved = owner.hparams
    if isinstance(saved, dict):
        saved = {name: value for name, value in saved.items() if _can_be_saved(name, value)}
    return {owner.CHECKPOINT_HYPER_PARAMS_NAME: owner._hparams_name, owner.CHECKPOINT_HYPER_PARAMS_KEY: saved}


class _Rehearsal(pickle.Pickler):
    """Skips tensors: a hyperparameter may be a whole network."""

    def persistent_id(self, obj: Any) -> str | None:
        return "tensor" if isinstance(obj, Tensor) else None


def _can_be_saved(name: str, value: Any) -> bool:
    try:
        _Rehearsal(io.BytesIO()).dump(value)
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError) as error:
        warnings.warn(f"The hyperparameter {name!r} is left out of checkpoints: {error}", stacklevel=1)
        return False
    return True


def require_training_state(run: Run, checkpoint: Checkpoint, path: Path) -> None:
    if not {"loops", "optimizer_states", "lr_schedulers"} <= checkpoint.keys():
        cause = "was saved with `weights_only=True`" if "loops" in checkpoint else "comes from another trainer"
        raise CheckpointError(
            f"`fit` cannot resume from {path}, which {cause}. To train on from its weights, load them with "
            "`load_from_checkpoint` and call `fit` without `ckpt_path`."
        )
    try:
        epochs, limit = _read_progress(run, checkpoint).epoch, run.trainer.max_epochs
    except (AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(f"`fit` cannot resume from {path}, whose `loops` it cannot read: {error!r}") from error
    if epochs > limit >= 0:
        raise CheckpointError(
            f"{path} has completed {epochs} epochs, more than `max_epochs={limit}`. Raise `max_epochs`."
        )


def _read_progress(run: Run, checkpoint: Checkpoint) -> Progress:
    if own := checkpoint["loops"].get(_OWN_LOOP):
        saved = own["progress"]
        added = own.get("added_progress", {"updates": saved["global_step"], "update_pending": saved["window_pending"]})
        return Progress(**saved, **added)
    trainer = run.trainer
    return from_lightning(
        checkpoint, accumulation=trainer.accumulate_grad_batches, batch_limit=trainer.limit_train_batches
    )


def _load_weights(run: Run, checkpoint: Checkpoint) -> None:
    """torch copies the weights that fit before it refuses the rest, so keep the old ones if some may not."""
    current, saved = _plain_tensors(run.module.state_dict()), _plain_tensors(checkpoint["state_dict"])
    fits = current.keys() == saved.keys() and all(each.shape == saved[name].shape for name, each in current.items())
    kept = {} if fits else {name: each.to("cpu", copy=True) for name, each in current.items()}
    try:
        run.hooks.strategy_load_model_state_dict(checkpoint, run.module.strict_loading)
    except RuntimeError as error:
        if not str(error).startswith("Error(s) in loading state_dict"):
            raise
        for name, each in kept.items():
            current[name].copy_(each)
        raise CheckpointError(f"{run.trainer.ckpt_path} does not fit this module. {error}") from error


def _plain_tensors(weights: Checkpoint) -> dict[str, Tensor]:
    return {name: each for name, each in weights.items() if type(each) is Tensor and not each.is_meta}


def restore_user_state(run: Run, checkpoint: Checkpoint) -> None:
    """The first half of loading, before the module moves to its device."""
    announce(run.hooks, "on_load_checkpoint", Owner.MODULE, checkpoint)
    _load_weights(run, checkpoint)
    load_states(run.hooks, Owner.DATAMODULE, checkpoint)
    if "callbacks" in checkpoint:
        unclaimed = checkpoint["callbacks"].keys() - {each.state_key for each in run.trainer.callbacks}
        if unclaimed and run.fn is TrainerFn.FITTING:
            warnings.warn(f"The checkpoint has state for callbacks that are absent: {sorted(unclaimed)}.", stacklevel=2)
        announce(run.hooks, "on_load_checkpoint", Owner.CALLBACK, checkpoint)
        load_states(run.hooks, Owner.CALLBACK, checkpoint["callbacks"])
    states = checkpoint["loops"].get(_OWN_LOOP, {}).get("callbacks", {}) if run.fn is TrainerFn.FITTING else {}
    for callback in run.trainer.callbacks:
        if callback.state_key in states:
            callback._load_resume_state(states[callback.state_key])


def restore_precision(run: Run, checkpoint: Checkpoint) -> None:
    announce(run.hooks, "on_load_checkpoint", Owner.PRECISION, checkpoint)
    load_states(run.hooks, Owner.PRECISION, checkpoint)


def restore_training_state(run: Run, checkpoint: Checkpoint) -> None:
    """The second half, once `fit` has optimizers to restore."""
    trainer = run.trainer
    for key, configured in (("optimizer_states", trainer.optimizers), ("lr_schedulers", trainer.lr_scheduler_configs)):
        if len(checkpoint[key]) != len(configured):
            raise CheckpointError(
                f"{trainer.ckpt_path} has {len(checkpoint[key])} `{key}`, but `configure_optimizers` now gives "
                f"{len(configured)}. Configure the same ones, or load only the weights."
            )
    own = checkpoint["loops"].get(_OWN_LOOP, {})
    try:
        run.hooks.strategy_load_optimizer_state_dict(checkpoint)
    except ValueError as error:
        if "parameter group" not in str(error):
            raise
        raise CheckpointError(
            f"{trainer.ckpt_path} does not fit the optimizers: {error}. If training added a parameter group, have "
            "`configure_optimizers` give it too."
        ) from error
    for config, state in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=True):
        config.scheduler.load_state_dict(state)
    seed_so_far, trainer._progress = trainer._progress.sampler_seed, _read_progress(run, checkpoint)
    if seed_so_far is not None and trainer._progress.sampler_seed not in (None, seed_so_far):
        run.training_data.forget()  # `estimated_stepping_batches` had it shared out with this run's own seed.
    restore_process_state(run, own)
    trainer.callback_metrics.update(own.get("callback_metrics", {}))
    trainer._metrics.measured_after.update(own.get("measured_after", {}))
    if own.get("stop_requested"):
        trainer.should_stop = True


def announce(hooks: Dispatcher, key: str, owner: Owner, checkpoint: Checkpoint) -> None:
    for _, call in hooks.each(key, owner):
        call(checkpoint)


def _state_key(instance: Any) -> str:
    return getattr(instance, "state_key", type(instance).__qualname__)


def _states(run: Run, owner: Owner) -> Checkpoint:
    states = {}
    for instance, state_dict in run.hooks.each("state_dict", owner):
        if state := state_dict():
            states[_state_key(instance)] = state
    return states


def load_states(hooks: Dispatcher, owner: Owner, states: Checkpoint) -> None:
    for instance, load_state_dict in hooks.each("load_state_dict", owner):
        if state := states.get(_state_key(instance)):
            load_state_dict(copy.deepcopy(state))

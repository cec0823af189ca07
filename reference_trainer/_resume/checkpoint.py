"""Gathers a checkpoint from its owners, and hands one back to them."""

from __future__ import annotations

import io
import pickle
import warnings
from typing import Any

from torch import Tensor, float64

from reference_trainer._base.errors import CheckpointError
from reference_trainer._base.position import Position
from reference_trainer._base.shards import is_sharded
from reference_trainer._base.states import TrainerFn
from reference_trainer._base.strictness import loads_strictly
from reference_trainer._checkpoint_io.files import FORMAT, FORMAT_KEY
from reference_trainer._dispatch.states import Checkpoint, announce, gather_states, load_states
from reference_trainer._resume.lightning_layout import LIGHTNING_VERSION, from_lightning, to_lightning
from reference_trainer._resume.resume import Resume
from reference_trainer._session import Session
from reference_trainer.callbacks.callback import KeepsResumeState
from reference_trainer.callbacks.weight_averaging import WeightAveraging
from reference_trainer.hyperparameters import HasHyperparameters, argument_name
from spec import Owner

_OWN_LOOP = "hookspec"
"""The key in `loops` for what this trainer needs in order to resume, and Lightning has no place for."""


def gather(session: Session, resume: Resume, *, weights_only: bool) -> Checkpoint:
    """Return a checkpoint of this moment, in Lightning's layout, after the saving hooks have seen it."""
    hooks = session.hooks
    position = session.position
    settings = session.settings
    if not weights_only:
        resume.logs.send_due_row()
    checkpoint: Checkpoint = {
        FORMAT_KEY: FORMAT,
        "pytorch-lightning_version": LIGHTNING_VERSION,
        "epoch": position.epoch,
        "global_step": position.global_step,
        "state_dict": hooks.strategy_lightning_module_state_dict(),
        "loops": to_lightning(position.resume_point(), automatic=session.module.automatic_optimization),
    }
    if not weights_only:
        built_ins = {key: callback.resume_state() for key, callback in _with_resume_state(session).items()}
        checkpoint["loops"][_OWN_LOOP] = resume.state_dict() | {"callbacks": built_ins}
        checkpoint["callbacks"] = gather_states(hooks, Owner.CALLBACK)
        checkpoint["optimizer_states"] = [
            hooks.strategy_optimizer_state(optimizer) for optimizer in settings.optimizers
        ]
        checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in settings.lr_scheduler_configs]
        checkpoint |= gather_states(hooks, Owner.PRECISION)
        announce(hooks, "on_save_checkpoint", Owner.PRECISION, checkpoint)
    checkpoint |= _hyperparameters(session.module) | _hyperparameters(session.datamodule)
    checkpoint |= gather_states(hooks, Owner.DATAMODULE)
    if not weights_only:
        announce(hooks, "on_save_checkpoint", Owner.CALLBACK, checkpoint)
    elif session.fn == TrainerFn.FITTING:  # A later call may have loaded other weights.
        for host in hooks.hosts(Owner.CALLBACK):
            if isinstance(host.instance, WeightAveraging):
                checkpoint["state_dict"] = host.instance.weights_to_save(checkpoint["state_dict"])
    announce(hooks, "on_save_checkpoint", Owner.MODULE, checkpoint)
    return checkpoint


def _callbacks(session: Session) -> dict[str, Any]:
    return {host.instance.state_key: host.instance for host in session.hooks.hosts(Owner.CALLBACK)}


def _with_resume_state(session: Session) -> dict[str, KeepsResumeState]:
    return {key: callback for key, callback in _callbacks(session).items() if isinstance(callback, KeepsResumeState)}


def _hyperparameters(owner: HasHyperparameters | None) -> Checkpoint:
    """Return the checkpoint's entries for the hyperparameters of a module or a datamodule."""
    if owner is None or not owner.hparams:
        return {}
    saved = owner.hparams
    if isinstance(saved, dict):
        saved = {name: value for name, value in saved.items() if _can_be_saved(name, value)}
    entries = {owner.CHECKPOINT_HYPER_PARAMS_NAME: argument_name(owner), owner.CHECKPOINT_HYPER_PARAMS_KEY: saved}
    if type(saved).__module__.startswith("omegaconf."):  # Or Lightning would rebuild the argument as a plain dict.
        entries[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = type(saved)
    return entries


class _ProbingPickler(pickle.Pickler):
    """Tries out whether a value can be pickled. It skips tensors, since a hyperparameter may be a whole network."""

    def persistent_id(self, obj: Any) -> str | None:
        return "tensor" if isinstance(obj, Tensor) else None


def _can_be_saved(name: str, value: Any) -> bool:
    try:
        _ProbingPickler(io.BytesIO()).dump(value)
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError) as error:
        warnings.warn(f"The hyperparameter {name!r} is left out of checkpoints: {error}", stacklevel=1)
        return False
    return True


def require_training_state(session: Session, checkpoint: Checkpoint, path: str) -> None:
    """Raise `CheckpointError` unless `fit` can resume from this checkpoint."""
    if not {"loops", "optimizer_states", "lr_schedulers"} <= checkpoint.keys():
        cause = "was saved with `weights_only=True`" if "loops" in checkpoint else "comes from another trainer"
        raise CheckpointError(
            f"`fit` cannot resume from {path}, which {cause}. To train on from its weights, load them with "
            "`load_from_checkpoint` and call `fit` without `ckpt_path`."
        )
    position = Position()
    try:
        position.load_state_dict(_own_state(session, checkpoint))
    except (AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(f"`fit` cannot resume from {path}, whose `loops` it cannot read: {error!r}") from error
    epochs = position.epoch
    limit = session.settings.epoch_limit
    if epochs > limit >= 0:
        raise CheckpointError(
            f"{path} has completed {epochs} epochs, more than `max_epochs={limit}`. Raise `max_epochs`."
        )


def _own_state(session: Session, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return this trainer's entry in `loops`, or make one from Lightning's counters."""
    settings = session.settings
    own = checkpoint["loops"].get(_OWN_LOOP)
    window = settings.accumulate_grad_batches
    limit = settings.limit_train_batches
    return own or {"progress": from_lightning(checkpoint, accumulation=window, batch_limit=limit)}


def _load_weights(session: Session, checkpoint: Checkpoint, path: str) -> None:
    """Load the checkpoint's weights, or leave the module as it was if they do not fit.

    torch copies the weights that fit before it refuses the rest, so the old ones are kept if some may not.
    """
    current = _tensors_in(session.module.state_dict())
    saved = _tensors_in(checkpoint["state_dict"])
    fits = current.keys() == saved.keys() and all(tensor.shape == saved[name].shape for name, tensor in current.items())
    kept = {} if fits else {name: tensor.to("cpu", copy=True) for name, tensor in current.items()}
    try:
        session.hooks.strategy_load_model_state_dict(checkpoint, loads_strictly(session.module))
    except RuntimeError as error:
        if not str(error).startswith("Error(s) in loading state_dict"):
            raise
        for name, tensor in kept.items():
            current[name].copy_(tensor)
        raise CheckpointError(f"{path} does not fit this module. {error}") from error


def _tensors_in(weights: Checkpoint) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in weights.items()
        if (type(value) is Tensor or is_sharded(value)) and not value.is_meta
    }


def restore_user_state(session: Session, checkpoint: Checkpoint, path: str) -> None:
    """Restore the module, the datamodule and the callbacks. This comes before the module moves to its device."""
    announce(session.hooks, "on_load_checkpoint", Owner.MODULE, checkpoint)
    if getattr(session.precision, "dtype", None) is float64:  # Weights of another dtype would round the file's.
        session.module.double()
    _load_weights(session, checkpoint, path)
    load_states(session.hooks, Owner.DATAMODULE, checkpoint)
    if "callbacks" in checkpoint:
        unclaimed = checkpoint["callbacks"].keys() - _callbacks(session).keys()
        if unclaimed and session.fn is TrainerFn.FITTING:
            warnings.warn(f"The checkpoint has state for callbacks that are absent: {sorted(unclaimed)}.", stacklevel=2)
        announce(session.hooks, "on_load_checkpoint", Owner.CALLBACK, checkpoint)
        load_states(session.hooks, Owner.CALLBACK, checkpoint["callbacks"])
    if session.fn is TrainerFn.FITTING:
        states = checkpoint["loops"].get(_OWN_LOOP, {}).get("callbacks", {})
        for key, callback in _with_resume_state(session).items():
            if key in states:
                callback.load_resume_state(states[key])


def restore_precision(session: Session, checkpoint: Checkpoint) -> None:
    announce(session.hooks, "on_load_checkpoint", Owner.PRECISION, checkpoint)
    load_states(session.hooks, Owner.PRECISION, checkpoint)


def restore_training_state(session: Session, resume: Resume, checkpoint: Checkpoint, path: str) -> None:
    """Restore the optimizers, the schedulers and the loops. This comes once `fit` has optimizers."""
    settings = session.settings
    for key, configured in (
        ("optimizer_states", settings.optimizers),
        ("lr_schedulers", settings.lr_scheduler_configs),
    ):
        if len(checkpoint[key]) != len(configured):
            raise CheckpointError(
                f"{path} has {len(checkpoint[key])} `{key}`, but `configure_optimizers` now gives "
                f"{len(configured)}. Configure the same ones, or load only the weights."
            )
    own = _own_state(session, checkpoint)
    resume.added_parameters.add_again(own.get("added_parameters", []), checkpoint["optimizer_states"])
    try:
        if settings.strategy.lightning_restore_optimizer:
            session.hooks.strategy_load_optimizer_state_dict(checkpoint)
    except ValueError as error:
        if "parameter group" not in str(error):
            raise
        raise CheckpointError(
            f"{path} does not fit the optimizers: {error}. Have `configure_optimizers` give the groups that the "
            "run had when it saved."
        ) from error
    for config, state in zip(settings.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=True):
        config.scheduler.load_state_dict(state)
    resume.load_state_dict(own)
    if session.position.global_step:
        for optimizer in settings.optimizers:
            optimizer._opt_called = True  # noqa: SLF001  # Or torch warns of a pending scheduler step as too early.

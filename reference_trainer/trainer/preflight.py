"""Refuses, before the first step, what is already known not to work."""

from __future__ import annotations

import warnings
from collections import Counter

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.states import STAGES, TrainerFn
from reference_trainer._dispatch.misspellings import warn_of_misspelt_hooks
from reference_trainer._dispatch.records import records_of
from reference_trainer._dispatch.signatures import takes_dataloader_iter
from reference_trainer._session import Session
from spec import Calling, Owner


def check_run(session: Session) -> None:
    _check_outdated_hooks(session)
    for host in session.hooks.hosts(Owner.MODULE, Owner.DATAMODULE, Owner.CALLBACK):
        warn_of_misspelt_hooks(host, session.hooks.registry)
    _check_state_keys(session)
    _check_required_hooks(session)
    _warn_of_hidden_hooks(session)
    if session.fn is TrainerFn.FITTING:
        _check_training(session)


def _check_outdated_hooks(session: Session) -> None:
    registry = session.hooks.registry
    for removed in registry.removed:
        for host in session.hooks.hosts(*removed.owners):
            if callable(getattr(host.instance, removed.name, None)):
                message = f"`{host.name}.{removed.name}` is a Lightning 1.x hook, and is never called. "
                message += f"Use {removed.replacement}."
                if removed.refused_in in STAGES[session.fn]:
                    raise MisconfigurationException(message)
                warnings.warn(message, stacklevel=1)
    for hook in records_of(registry).deprecated:
        if hook.replaced_by and session.hooks.is_overridden(hook.key) and session.hooks.is_overridden(hook.replaced_by):
            raise MisconfigurationException(
                f"Both `{hook.name}` and its replacement, `{hook.replaced_by}`, are overridden. Remove `{hook.name}`."
            )


def _check_state_keys(session: Session) -> None:
    state_dict = session.hooks.record("state_dict")
    keys = Counter(
        host.instance.state_key for host in session.hooks.hosts(Owner.CALLBACK) if host.overrides(state_dict)
    )
    if shared := [key for key, count in keys.items() if count > 1]:
        raise MisconfigurationException(
            f"Several stateful callbacks have the `state_key` {shared[0]!r}, so a checkpoint would keep only one "
            "state. Override `state_key` to tell them apart."
        )


def _check_required_hooks(session: Session) -> None:
    name = type(session.module).__name__
    for hook in records_of(session.hooks.registry).required:
        needed = hook.stage == STAGES[session.fn][0]
        if needed and not session.hooks.is_overridden(hook.key) and hook.key not in session.loaders.given:
            fix = "Define it, or pass loaders or a datamodule." if Owner.DATAMODULE in hook.owners else "Define it."
            raise MisconfigurationException(f"`Trainer.{session.fn}` needs `{hook.name}`, which {name} lacks. {fix}")


def _warn_of_hidden_hooks(session: Session) -> None:
    """A datamodule's loaders are meant to replace the module's. That its transfer hooks do so too is easily missed."""
    hosts = session.hooks.hosts(Owner.DATAMODULE, Owner.MODULE)
    for hook in session.hooks.registry.hooks if session.datamodule is not None else ():
        is_shared = hook.calling is Calling.PROVIDER and {Owner.DATAMODULE, Owner.MODULE} <= set(hook.owners)
        if is_shared and hook.stage is None and all(host.overrides(hook) for host in hosts):
            used, hidden = hosts
            warnings.warn(f"`{hidden.name}.{hook.name}` is not called, since {used.name} has one too.", stacklevel=1)


def _check_training(session: Session) -> None:
    settings, module = session.settings, session.module
    pulls_batches = takes_dataloader_iter(module.training_step)
    # Under manual optimization it is the module's own attribute, by which its step splits a sequence.
    if (pulls_batches or module.automatic_optimization) and (getattr(module, "truncated_bptt_steps", 0) or 0) > 0:
        raise MisconfigurationException(
            "`truncated_bptt_steps` is not supported with `dataloader_iter` or automatic optimization. Use manual "
            "optimization (`self.automatic_optimization = False`), and split the batch's sequence in `training_step`."
        )
    if pulls_batches:
        (host,) = session.hooks.hosts(Owner.MODULE)
        for hook in session.hooks.registry.hooks:
            if hook.refuses_dataloader_iter and host.overrides(hook):
                raise MisconfigurationException(
                    f"{host.name} overrides `{hook.name}`, which has no batch to receive when `training_step` takes "
                    "`dataloader_iter`. Move its code into `training_step`."
                )
    if not module.automatic_optimization:
        if settings.gradient_clip_val:
            raise MisconfigurationException(
                "`gradient_clip_val` does not apply to manual optimization. Remove it, and call "
                "`self.clip_gradients` in `training_step`."
            )
        if settings.accumulate_grad_batches != 1:
            raise MisconfigurationException(
                "`accumulate_grad_batches` does not apply to manual optimization. Remove it, and choose in "
                "`training_step` when to step."
            )
    if session.loaders.has("val") and not session.hooks.is_overridden("validation_step"):
        warnings.warn("There is a validation loader but no `validation_step`, so validation is skipped.", stacklevel=1)

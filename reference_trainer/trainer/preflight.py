"""Refuses, before the first step, what is already known not to work."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import TYPE_CHECKING

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.states import TrainerFn
from reference_trainer._dispatch.misspellings import warn_of_misspelt_hooks
from reference_trainer._dispatch.signatures import takes_dataloader_iter
from spec import Default, Owner

if TYPE_CHECKING:
    from reference_trainer.trainer.entry_point import Run


def check_run(run: Run) -> None:
    _check_outdated_hooks(run)
    for host in run.hooks.hosts(Owner.MODULE, Owner.DATAMODULE, Owner.CALLBACK):
        warn_of_misspelt_hooks(host, run.trainer.registry)
    _check_state_keys(run)
    _check_required_hooks(run)
    if run.fn is TrainerFn.FITTING:
        _check_training(run)


def _check_outdated_hooks(run: Run) -> None:
    registry = run.trainer.registry
    for removed in registry.removed:
        for host in run.hooks.hosts(*removed.owners):
            if callable(getattr(host.instance, removed.name, None)):
                message = f"`{host.name}.{removed.name}` is a Lightning 1.x hook, and is never called. "
                message += f"Use {removed.replacement}."
                if removed.refused_in in run.stages:
                    raise MisconfigurationException(message)
                warnings.warn(message, stacklevel=1)
    for hook in registry.hooks:
        if hook.replaced_by and run.hooks.is_overridden(hook.key) and run.hooks.is_overridden(hook.replaced_by):
            raise MisconfigurationException(
                f"Both `{hook.name}` and its replacement, `{hook.replaced_by}`, are overridden. Remove `{hook.name}`."
            )


def _check_state_keys(run: Run) -> None:
    state_dict = run.trainer.registry.hook("state_dict")
    keys = Counter(host.instance.state_key for host in run.hooks.hosts(Owner.CALLBACK) if host.overrides(state_dict))
    if shared := [key for key, count in keys.items() if count > 1]:
        raise MisconfigurationException(
            f"Several stateful callbacks have the `state_key` {shared[0]!r}, so a checkpoint would keep only one "
            "state. Override `state_key` to tell them apart."
        )


def _check_required_hooks(run: Run) -> None:
    name = type(run.module).__name__
    for hook in run.trainer.registry.hooks:
        needed = hook.default is Default.REQUIRED and hook.stage == run.stages[0]
        if needed and not run.hooks.is_overridden(hook.key) and hook.key not in run.sources.given:
            fix = "Define it, or pass loaders or a datamodule." if Owner.DATAMODULE in hook.owners else "Define it."
            raise MisconfigurationException(f"`Trainer.{run.fn}` needs `{hook.name}`, which {name} lacks. {fix}")


def _check_training(run: Run) -> None:
    trainer, module = run.trainer, run.module
    pulls_batches = takes_dataloader_iter(module.training_step)
    # Under manual optimization it is the module's own attribute, by which its step splits a sequence.
    if (pulls_batches or module.automatic_optimization) and (getattr(module, "truncated_bptt_steps", 0) or 0) > 0:
        raise MisconfigurationException(
            "`truncated_bptt_steps` is not supported with `dataloader_iter` or automatic optimization. Use manual "
            "optimization (`self.automatic_optimization = False`), and split the batch's sequence in `training_step`."
        )
    if pulls_batches:
        (host,) = run.hooks.hosts(Owner.MODULE)
        for hook in trainer.registry.hooks:
            if hook.refuses_dataloader_iter and host.overrides(hook):
                raise MisconfigurationException(
                    f"{host.name} overrides `{hook.name}`, which has no batch to receive when `training_step` takes "
                    "`dataloader_iter`. Move its code into `training_step`."
                )
    if not module.automatic_optimization:
        if trainer.gradient_clip_val:
            raise MisconfigurationException(
                "`gradient_clip_val` does not apply to manual optimization. Remove it, and call "
                "`self.clip_gradients` in `training_step`."
            )
        if trainer.accumulate_grad_batches != 1:
            raise MisconfigurationException(
                "`accumulate_grad_batches` does not apply to manual optimization. Remove it, and choose in "
                "`training_step` when to step."
            )
    if run.sources.has("val") and not run.hooks.is_overridden("validation_step"):
        warnings.warn("There is a validation loader but no `validation_step`, so validation is skipped.", stacklevel=1)

"""What happens to one training batch: the step and, if optimization is automatic, the update."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._optim.updates import moves_weights
from reference_trainer._session import Session

Outputs = dict[str, Any]
"""What `on_train_batch_end` gets: the step's dict, or its loss under the key `loss`."""
_LONG_EPOCH = 1000
"""After this many batches, manual optimization is checked without waiting for an end that may never come."""
# These run their closure once, before anything else, so it can as well be run ahead of their step.
_CLOSURE_FIRST = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)


class ManualOptimization:
    """Runs a training step that does its own backward passes and updates."""

    updated = None

    def __init__(self, session: Session) -> None:
        self._hooks = session.hooks
        self._settings = session.settings
        self._position = session.position

    def run_batch(self, step: Callable[..., Any], source: Any, batch_idx: int) -> Outputs:
        """Call `step(source, batch_idx)`, and return the outputs for `on_train_batch_end`."""
        result = step(source, batch_idx)
        self._hooks.strategy_post_training_step()
        outputs = _as_outputs(result)
        if isinstance(outputs.get("loss"), Tensor):
            outputs["loss"] = outputs["loss"].detach()
        if self._position.batches == _LONG_EPOCH:
            self.end_epoch()
        return outputs

    def end_epoch(self) -> None:
        """Warn if no optimizer step has been counted, although the module has optimizers or a `max_steps` to reach."""
        expects_steps = self._settings.max_steps > 0 or any(
            optimizer.param_groups for optimizer in self._settings.optimizers
        )
        if expects_steps and not self._position.global_step:
            warnings.warn(
                "`global_step` is still 0, so `max_steps` and a checkpoint's `every_n_train_steps` are never reached. "
                "Only the steps of what `self.optimizers()` returns are counted.",
                stacklevel=1,
            )

    def apply_pending(self, batch_idx: int) -> None:
        """Do nothing: no gradients are accumulated on the module's behalf."""

    def skip_batch(self, batch_idx: int) -> None:
        """Do nothing: the trainer has no window to open or close."""


class NoOptimization(ManualOptimization):
    """Runs a step for what its forward pass does, such as taking batch statistics."""

    def end_epoch(self) -> None:
        """No step is expected."""


class AutomaticOptimization:
    """Clears gradients, runs the backward pass and steps the one optimizer, with accumulation."""

    def __init__(self, session: Session) -> None:
        self.updated: bool | None = None
        """Whether the latest batch's optimizer step moved the weights, and `None` if it had no such step."""
        self._session = session
        self._hooks = session.hooks
        self._settings = session.settings
        self._position = session.position
        self._direct_update = self._hooks.skipping(
            ["optimizer_step"], self._closure_then_step, "precision.optimizer_step"
        )
        """A shortcut past `optimizer_step` and the hooks that it calls. `None` where one of them has to run."""
        self._global_pre_hooks = _global_pre_hooks()
        self._has_custom_step = self._hooks.is_replaced("optimizer_step")
        self._outputs: Outputs | None = None
        """Where the closure leaves the step's outputs, since an optimizer gets only the loss from it."""
        self._take_optimizer()

    def _take_optimizer(self) -> None:
        """Note the current optimizer, and whether its closure can be run ahead of its step."""
        optimizer = self._settings.optimizers[0]
        self._optimizer = optimizer
        self._tracked = self._session.optimizers[optimizer]
        self._assigned_step = vars(optimizer).get("step")
        self._runs_closure_first = type(optimizer) in _CLOSURE_FIRST and _has_its_own_step(optimizer)

    def run_batch(self, step: Callable[..., Any], source: Any, batch_idx: int) -> Outputs:
        """Call `step(source, batch_idx)`, and return the outputs for `on_train_batch_end`."""
        settings = self._settings
        self._outputs = None
        optimizer = settings.optimizers[0]
        # A hook may have replaced the optimizer, or wrapped its `step`, since the previous batch.
        if optimizer is not self._optimizer or optimizer.__dict__.get("step") is not self._assigned_step:
            self._take_optimizer()
        if not self._position.closes_window:
            self._closure(step, source, batch_idx)
            updated = None
        elif (
            self._direct_update
            and self._runs_closure_first
            and not (settings.gradient_clip_val or self._global_pre_hooks)
            and not optimizer._optimizer_step_pre_hooks  # noqa: SLF001
        ):
            # Nothing comes between the backward pass and the update, so the hooks' layers of calls can be left out.
            self._direct_update(step, source, batch_idx)
            updated = True
        else:
            updated = self._step(partial(self._closure, step, source, batch_idx), batch_idx)
        outputs = self._outputs
        self._outputs = None
        if outputs is None:
            raise MisconfigurationException(
                "`optimizer_step` never ran `optimizer_closure`, so the training step did not run. "
                "Call `optimizer.step(closure=optimizer_closure)`, or the closure itself."
            )
        self.updated = updated and ("loss" in outputs or self._has_gradients())
        return outputs

    def end_epoch(self) -> None:
        """There is nothing to check."""

    def _step(self, closure: Callable[[], Any], batch_idx: int) -> bool:
        """Call the `optimizer_step` hook, and return whether the weights moved.

        Finding that out can wait for the device, so it is done only for a scheduler. Otherwise the answer is `True`.
        """
        step = partial(self._hooks.optimizer_step, self._position.epoch, batch_idx, self._tracked, closure)
        if any(config.interval == "step" for config in self._settings.lr_scheduler_configs):
            scaler = getattr(self._session.precision, "scaler", None)
            moved = moves_weights(step, self._optimizer, scaler, is_custom=self._has_custom_step)
            # A hook may drop gradients that are not finite. A custom step may have cleared them after using them.
            return moved and (self._has_custom_step or self._has_gradients())
        step()
        return True

    def _has_gradients(self) -> bool:
        return any(
            parameter.grad is not None for group in self._optimizer.param_groups for parameter in group["params"]
        )

    def _closure_then_step(self, step: Callable[..., Any], source: Any, batch_idx: int) -> None:
        self._closure(step, source, batch_idx, "on_train_batch_end" in self._hooks.replaced)
        self._optimizer.step()

    def _closure(self, step: Callable[..., Any], source: Any, batch_idx: int, is_read: bool = True) -> Tensor | None:
        """Run the step, clear the gradients if a window begins, and run the backward pass.

        Return the loss and leave it in the outputs, if it `is_read` by an optimizer or by `on_train_batch_end`.
        """
        if not torch.is_grad_enabled():  # Some optimizers run their closure under `no_grad`.
            with torch.enable_grad():
                return self._closure(step, source, batch_idx, is_read)
        hooks = self._hooks
        position = self._position
        optimizer = self._optimizer
        window = self._settings.accumulate_grad_batches
        loss = step(source, batch_idx)
        hooks.strategy_post_training_step()
        outputs: Outputs = {}
        if type(loss) is not Tensor or window != 1:  # The usual case, a bare loss, needs neither call.
            outputs = _as_outputs(loss)
            if loss is not None:
                loss = _loss(outputs, window)
        self._outputs = outputs
        if position.batches % window == 0:
            hooks.on_before_zero_grad(optimizer)
            hooks.optimizer_zero_grad(position.epoch, batch_idx, optimizer)
        if loss is None:
            warnings.warn("`training_step` returned `None`, so its batch has no backward pass.", stacklevel=1)
            return None
        hooks.strategy_backward(loss, optimizer)
        detached: Tensor | None = loss.detach() if is_read else None
        outputs["loss"] = detached
        return detached

    def apply_pending(self, batch_idx: int) -> None:
        """Step on the gradients of a window that the data ended in the middle of."""
        self._position.count_late_step(self._step_without_batch(batch_idx))

    def skip_batch(self, batch_idx: int) -> bool | None:
        """Open or close the window for a batch that is not trained on. Return what `updated` would be."""
        position = self._position
        window = self._settings.accumulate_grad_batches
        opens_window = position.batches % window == 0
        if position.closes_window and not opens_window:
            return self._step_without_batch(batch_idx)
        if opens_window and not position.closes_window:
            self._hooks.on_before_zero_grad(self._optimizer)
            self._hooks.optimizer_zero_grad(position.epoch, batch_idx, self._optimizer)
        return None

    def _step_without_batch(self, batch_idx: int) -> bool:
        """Step on the gradients that there are, and return whether the weights moved."""
        if isinstance(self._optimizer, torch.optim.LBFGS):
            raise MisconfigurationException(
                "LBFGS needs a batch for each step, and this accumulation window ends without one. "
                "Remove `accumulate_grad_batches`."
            )
        self._session.ranks.before_late_update()
        had_gradients = self._has_gradients()
        moved = self._step(lambda: None, batch_idx)
        return had_gradients and moved


def _global_pre_hooks() -> Any:
    """Return torch's live dict of the hooks that run before every optimizer's step. Only a handle leads to it."""
    with register_optimizer_step_pre_hook(lambda *_: None) as handle:
        return handle.hooks_dict_ref()


def _has_its_own_step(optimizer: Any) -> bool:
    """Whether nothing has wrapped `step`, but for a scheduler, which only notes that it ran."""
    step = vars(optimizer).get("step")
    by_scheduler = getattr(step, "__globals__", {}).get("__name__") == "torch.optim.lr_scheduler"
    return step is None or (by_scheduler and step.__wrapped__ is type(optimizer).step)


def _as_outputs(result: Any) -> Outputs:
    """Return what a training step has returned as a dict."""
    if isinstance(result, Tensor):
        return {"loss": result}
    if result is None:
        return {}
    if isinstance(result, Mapping):
        return dict(result)
    raise MisconfigurationException(
        f"`training_step` returned a {type(result).__name__}. "
        "Return the loss tensor, a dict with a `loss` key, or `None`."
    )


def _loss(outputs: Outputs, window: int) -> Tensor:
    """Return the loss for the backward pass: this batch's share of a window of that many batches."""
    loss = outputs.get("loss")
    if not isinstance(loss, Tensor):
        raise MisconfigurationException(
            f"`training_step` returned a dict whose `loss` is {'missing' if loss is None else 'not a tensor'}. "
            'Return `{"loss": <tensor>, ...}`, or `None` to skip the batch.'
        )
    return loss if window == 1 else loss / window

"""Binds a chain of default hooks to the call at its end.

A step passes through a dozen hooks of the strategy, the precision and the module, whose defaults only hand it on.
Where nobody overrides a link of such a chain, and no profiler is there to time it, nothing can tell that it is skipped.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from reference_trainer.module import Module
from reference_trainer.strategies import Precision

if TYPE_CHECKING:
    from reference_trainer.dispatch import Dispatcher
    from reference_trainer.trainer import Trainer

_STEP_CONTEXTS = {
    "training_step": "precision.train_step_context",
    "validation_step": "precision.val_step_context",
    "test_step": "precision.test_step_context",
    "predict_step": "precision.predict_step_context",
}
_TRANSFER = (
    *("precision.convert_input", "on_before_batch_transfer", "strategy.batch_to_device"),
    *("transfer_batch_to_device", "on_after_batch_transfer"),
)
_BACKWARD = (
    *("strategy.backward", "strategy.pre_backward", "precision.pre_backward", "on_before_backward"),
    *("precision.backward", "precision.post_backward", "on_after_backward", "strategy.post_backward"),
)
_UPDATE = (
    *("optimizer_step", "strategy.optimizer_step", "precision.optimizer_step", "on_before_optimizer_step"),
    *("configure_gradient_clipping", "clip_gradients", "precision.clip_gradients"),
)


def take_shortcuts(hooks: Dispatcher, trainer: Trainer, module: Module) -> None:
    hooks.only_moves_batches = hooks.are_unobserved(*_TRANSFER)
    hooks.only_steps_optimizer = hooks.are_unobserved(*_UPDATE)
    if type(trainer.precision_plugin).forward_context is Precision.forward_context:
        for step, context in _STEP_CONTEXTS.items():
            if hooks.are_unobserved(f"strategy.{step}", context):
                setattr(hooks, f"strategy_{step}", getattr(hooks, step))
    if hooks.are_unobserved("optimizer_zero_grad"):
        hooks.optimizer_zero_grad = module.optimizer_zero_grad
    if hooks.are_unobserved(*_BACKWARD):
        _shorten_backward(hooks, trainer, module)


def _shorten_backward(hooks: Dispatcher, trainer: Trainer, module: Module) -> None:
    record, backward = trainer.registry.hook("backward"), hooks.backward
    if hooks.are_unobserved("backward"):
        backward = partial(Module.backward, module)

    def strategy_backward(loss: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        outer, hooks.running = hooks.running, record  # Autograd's own hooks may log.
        try:
            backward(loss, *args, **kwargs)
        finally:
            hooks.running = outer

    hooks.strategy_backward = strategy_backward

"""Binds a chain of default hooks to the call at its end.

A step passes through some thirty hooks whose defaults do nothing, or only hand it on. Where nobody overrides a link of
such a chain, it is skipped, and a profiler is given the whole chain to count at once.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from reference_trainer._base.batches import move_to_device
from reference_trainer.module import Module
from reference_trainer.strategies import Precision

if TYPE_CHECKING:
    from reference_trainer._dispatch.dispatcher import Dispatcher
    from reference_trainer.trainer import Trainer


class Chain(NamedTuple):
    """Hooks by key, each with those that its default calls."""

    calls: dict[str, Any]
    worker: str | None = None
    """The one in which the work happens."""


_TRANSFER = Chain(
    {
        "precision.convert_input": {},
        "on_before_batch_transfer": {},
        "strategy.batch_to_device": {"transfer_batch_to_device": {}, "on_after_batch_transfer": {}},
    },
    "transfer_batch_to_device",
)
_BACKWARD = Chain(
    {
        "strategy.backward": {
            "strategy.pre_backward": {},
            "precision.pre_backward": {"on_before_backward": {}},
            "precision.backward": {"backward": {}},
            "precision.post_backward": {"on_after_backward": {}},
            "strategy.post_backward": {},
        }
    },
    "backward",
)
_BEFORE_UPDATE: dict[str, Any] = {
    "on_before_optimizer_step": {},
    "configure_gradient_clipping": {"clip_gradients": {"precision.clip_gradients": {}}},
}
UPDATE = Chain(
    {"optimizer_step": {"strategy.optimizer_step": {"precision.optimizer_step": _BEFORE_UPDATE}}},
    "precision.optimizer_step",
)
_ZERO_GRAD = Chain({"optimizer_zero_grad": {}}, "optimizer_zero_grad")
_STEPS = {
    step: Chain({f"strategy.{step}": {f"precision.{stage}_step_context": {}}}, f"strategy.{step}")
    for step, stage in (
        ("training_step", "train"),
        ("validation_step", "val"),
        ("test_step", "test"),
        ("predict_step", "predict"),
    )
}


def take_shortcuts(hooks: Dispatcher, trainer: Trainer, module: Module) -> None:
    hooks.only_move = hooks.skipping(_TRANSFER, move_to_device)
    if type(trainer.precision_plugin).forward_context is Precision.forward_context:
        for step, chain in _STEPS.items():
            if hasattr(hooks, step) and (call := hooks.skipping(chain, getattr(hooks, step))):
                setattr(hooks, f"strategy_{step}", call)
    if call := hooks.skipping(_ZERO_GRAD, module.optimizer_zero_grad):
        hooks.optimizer_zero_grad = call
    if call := hooks.skipping(_BACKWARD, _plain_backward(hooks, trainer, module)):
        hooks.strategy_backward = call


def _plain_backward(hooks: Dispatcher, trainer: Trainer, module: Module) -> Any:
    record, backward = trainer.registry.hook("backward"), partial(Module.backward, module)

    def plain_backward(loss: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        outer, hooks.running = hooks.running, record  # Autograd's own hooks may log.
        try:
            backward(loss, *args, **kwargs)
        finally:
            hooks.running = outer

    return plain_backward

"""Binds a chain of default hooks to the call at its end.

A step passes through some thirty hooks whose defaults do nothing, or only hand it on. Where nobody overrides a link of
such a chain, it is skipped, and a profiler is given the whole chain to count at once. `default_calls` marks the links.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from reference_trainer._base.states import STAGES
from reference_trainer._dispatch.dispatcher import Dispatcher
from reference_trainer._session import Session
from reference_trainer.module import explain_failed_backward
from reference_trainer.strategies import Precision
from spec import Default, Stage


def take_shortcuts(session: Session) -> None:
    hooks = session.hooks
    session.transfer.take_hooks()
    if type(session.precision).forward_context is Precision.forward_context:
        for stage in STAGES[session.fn]:
            _shorten_step(hooks, stage)
    zero_grad = session.module.optimizer_zero_grad
    hooks.shorten_together(["on_before_zero_grad", "optimizer_zero_grad"], "optimizer_zero_grad", zero_grad)
    hooks.shorten("strategy.backward", _plain_backward(hooks), worker="backward")


def _shorten_step(hooks: Dispatcher, stage: Stage) -> None:
    """Have the strategy's step be the module's."""
    step = stage.step_name
    is_missing = hooks.record(step).default is Default.REQUIRED and step not in hooks.replaced
    if is_missing or (call := hooks.sole_call(step)) is None:
        return
    key = f"strategy.{step}"
    if stage is Stage.TRAIN:
        hooks.shorten_together([key, "strategy.post_training_step"], key, call, keeps=step)
    else:
        hooks.shorten(key, call, worker=step, keeps=step)


def _plain_backward(hooks: Dispatcher) -> Callable[..., None]:
    record = hooks.record("backward")

    def plain_backward(loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        outer, hooks.running = hooks.running, record  # Autograd's own hooks may log.
        try:
            loss.backward(*args, **kwargs)
        except RuntimeError as error:
            explain_failed_backward(error, loss, has_gradient=bool(args) or "gradient" in kwargs)
            raise
        finally:
            hooks.running = outer

    return plain_backward

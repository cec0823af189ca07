"""Wraps optimizers so that their steps run the hooks, and are counted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch.optim import Optimizer

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.position import Position
from reference_trainer._dispatch.dispatcher import Dispatcher


class TrackedOptimizer:
    """Stands in for an optimizer, `isinstance` included, and sends its `step` through the strategy."""

    def __init__(
        self,
        optimizer: Optimizer,
        hooks: Dispatcher | None = None,
        position: Position | None = None,
        module: Any = None,
    ) -> None:
        """One that a program makes of just an optimizer belongs to no run, and steps it directly."""
        vars(self).update(optimizer=optimizer, _optimizer=optimizer, _hooks=hooks, _position=position, _module=module)

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        if closure is not None and not callable(closure):
            raise MisconfigurationException(f"`optimizer.step` takes a closure, which {closure!r:.100} is not.")
        if self._hooks is None:
            return self.optimizer.step(closure, **kwargs)
        # A closure is the caller's code, so it may log as the caller may.
        closure = _no_loss if closure is None else self._hooks.as_part_of_running(closure)
        self._on_before_step()
        result = self._hooks.strategy_optimizer_step(self.optimizer, closure, **kwargs)
        self._on_after_step()
        return result

    # Programs replace these two, to keep one optimizer's steps out of `global_step`.
    def _on_before_step(self) -> None:
        pass

    def _on_after_step(self) -> None:
        if not self._module.automatic_optimization:
            self._position.count_manual_step()

    @contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        """The module's `toggled_optimizer`. Without `sync_grad`, DDP exchanges no gradients in the block."""
        exchange = nullcontext() if sync_grad else self._module.trainer.strategy.block_backward_sync()
        with exchange, self._module.toggled_optimizer(self.optimizer):
            yield

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `torch.compile` and `copy` look at an instance before it is initialized.
        return type(vars(self).get("optimizer", self))

    def __repr__(self) -> str:
        return f"Lightning{self.optimizer!r}"

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Schedulers replace `step` with a wrapper around the one they found, which must not end up calling itself.
        if name in ("step", "_on_before_step", "_on_after_step"):
            vars(self)[name] = value
        else:
            setattr(self.optimizer, name, value)


def unwrap(optimizer: Optimizer) -> Optimizer:
    inner: Optimizer = optimizer.optimizer if isinstance(optimizer, TrackedOptimizer) else optimizer
    return inner


def _no_loss() -> None:
    return None


class TrackedOptimizers(dict[Any, TrackedOptimizer]):
    """The same stand-in for an optimizer each time, or a compiled step would be compiled again for each batch."""

    def __init__(self, hooks: Dispatcher, position: Position, module: Any) -> None:
        self._collaborators = (hooks, position, module)

    def __missing__(self, optimizer: Any) -> TrackedOptimizer:
        self[optimizer] = tracked = TrackedOptimizer(optimizer, *self._collaborators)
        return tracked

"""The base class of callbacks."""

from __future__ import annotations

from typing import Any

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.paths import Location
from reference_trainer.module import Module
from spec.interfaces import CallbackHooks


class Callback(CallbackHooks):
    """Subclass this, override the hooks you need, and pass an instance to `Trainer(callbacks=...)`."""

    _attached_to: Module | None = None
    _reads_epoch_metrics = False
    """Whether its `on_train_epoch_end` comes after the module's, so that it sees what the module logs there."""

    @property
    def state_key(self) -> str:
        """Where a checkpoint keeps this callback's state. Two stateful callbacks need different keys."""
        return type(self).__qualname__

    def _generate_state_key(self, **settings: Any) -> str:
        return f"{type(self).__qualname__}{settings!r}"

    def log(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        """The same as `pl_module.log`."""
        self._attached_module().log(name, value, *args, **options)

    def log_dict(self, dictionary: Any, *args: Any, **options: Any) -> None:
        """The same as `pl_module.log_dict`."""
        self._attached_module().log_dict(dictionary, *args, **options)

    def _attached_module(self) -> Module:
        if self._attached_to is None:
            raise MisconfigurationException(f"{type(self).__name__} can log only while a trainer is running it.")
        return self._attached_to

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_attached_to"}


class Checkpoint(Callback):
    """The base class of callbacks that save checkpoints. They run after the others, whose state they save."""

    resumes_unasked = False
    """Whether a `fit` without `ckpt_path` goes on as with `"last"`."""

    def last_checkpoints(self) -> list[Location]:
        """Its files, of those among which `ckpt_path="last"` takes the newest."""
        return []


class KeepsResumeState:
    """A built-in callback that needs more for an exact resume than its `state_dict`, whose keys are Lightning's."""

    def resume_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def load_resume_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError


def attach_callback(callback: Callback, module: Module) -> None:
    callback._attached_to = module  # noqa: SLF001


def reads_epoch_metrics(callback: Callback) -> bool:
    return callback._reads_epoch_metrics  # noqa: SLF001

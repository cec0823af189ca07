"""The base class of callbacks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from reference_trainer.errors import MisconfigurationException
from spec.interfaces import CallbackHooks

if TYPE_CHECKING:
    from reference_trainer.module import Module


class Callback(CallbackHooks):
    """Subclass this, override the hooks you need, and pass an instance to `Trainer(callbacks=...)`."""

    _attached_to: Module | None = None

    @property
    def state_key(self) -> str:
        """Where a checkpoint keeps this callback's state. Two stateful callbacks need different keys."""
        return type(self).__qualname__

    def log(self, name: str, value: Any, **options: Any) -> None:
        """The same as `pl_module.log`."""
        self._attached_module().log(name, value, **options)

    def log_dict(self, dictionary: Any, **options: Any) -> None:
        """The same as `pl_module.log_dict`."""
        self._attached_module().log_dict(dictionary, **options)

    def _attached_module(self) -> Module:
        if self._attached_to is None:
            raise MisconfigurationException(f"{type(self).__name__} can log only while a trainer is running it.")
        return self._attached_to

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_attached_to"}

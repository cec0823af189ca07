"""Sees a model that is entered by `model.forward(x)`, of which torch's own wrapper shows only the single layers."""

from collections.abc import Iterable
from types import FunctionType

from torch import nn

from conformance.rehearsing.job.replay import ModelCall
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.patching import Patcher, can_wrap
from conformance.watching.runtime.static import class_attribute
from conformance.watching.sensors.models import children_of


class Forwards:
    def __init__(self, patcher: Patcher) -> None:
        self.running: ModelCall | None = None
        """The outermost call of a followed `forward`, while it lasts."""
        self._patcher = patcher

    def follow(self, modules: Iterable[nn.Module]) -> None:
        """Follow the `forward` of those modules that are made of others."""
        for module in modules:
            kind = type(module)
            forward = class_attribute(kind, "forward")
            is_plain = type(forward) is FunctionType and can_wrap(forward)
            if is_plain and children_of(module) and not self._patcher.has_wrapped(kind, "forward"):
                self._patcher.wrap(kind, "forward", self._before, self._after)

    def _before(self, args: Arguments, kwargs: Keywords) -> ModelCall | None:
        if self.running is not None:
            return None
        self.running = ModelCall.of(args[0], args[1:], kwargs)
        return self.running

    def _after(self, *_: object) -> None:
        self.running = None

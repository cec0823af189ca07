"""The `generate` method of Transformers' models, which gets a row and a phase of its own under any trainer or none."""

from types import ModuleType

from conformance.watching.integration import Integration
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.purposes import Purpose, stated_purpose
from conformance.watching.runtime.static import class_name

_OWNER = "[Generation]"


class Generation(Integration):
    modules = ("transformers.generation.utils",)

    def attach(self, module: ModuleType) -> None:
        self.context.patcher.wrap(module.GenerationMixin, "generate", self._start, self.context.spans.stop)

    def _start(self, args: Arguments, _: object) -> str | None:
        spans = self.context.spans
        if spans.innermost().startswith(_OWNER):  # An assistant model generates for another.
            return None
        if self.context.position.call is None and not spans.is_busy:
            spans.set_evaluating(self._is_evaluation())
        return spans.start(f"{_OWNER}{class_name(args[0])}.generate")

    def _is_evaluation(self) -> bool:
        """Return whether a plain loop generates in a pass that does not train, or in a function named for testing."""
        current = self.sensors.loaders.current
        if current is not None and not current.is_abandoned and not current.is_trained and current.pulled > 1:
            return True
        return stated_purpose() is Purpose.EVALUATION

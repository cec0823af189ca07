"""The settings with which trainers choose the best checkpoint, or stop early."""

from types import ModuleType

from conformance.watching.integration import Integration
from conformance.watching.measures.scores import Monitor
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import attributes_of, class_name

_TRANSFORMERS = "transformers.training_args"


class Monitors(Integration):
    modules = ("pytorch_lightning", "lightning.pytorch", "reference_trainer", _TRANSFORMERS)

    def attach(self, module: ModuleType) -> None:
        patcher = self.context.patcher
        if module.__name__ == _TRANSFORMERS:
            patcher.wrap(module.TrainingArguments, "__post_init__", lambda args, _: args, self._arguments_made)
            return
        for kind in (module.callbacks.EarlyStopping, module.callbacks.ModelCheckpoint):
            if not patcher.has_wrapped(kind, "__init__"):  # One trainer may go by several names.
                patcher.wrap(kind, "__init__", lambda args, _: args, self._callback_made)

    def _callback_made(self, args: Arguments, *_: object) -> None:
        settings = attributes_of(args[0])
        mode = settings.get("mode")
        if type(mode) is str:
            self._emit(args[0], settings.get("monitor"), wants_more=mode == "max")

    def _arguments_made(self, args: Arguments, *_: object) -> None:
        settings = attributes_of(args[0])
        self._emit(args[0], settings.get("metric_for_best_model"), wants_more=settings.get("greater_is_better") is True)

    def _emit(self, owner: object, figure: object, *, wants_more: bool) -> None:
        if type(figure) is str:
            self.context.emit(Monitor(class_name(owner), figure, wants_more, self.context.position.when(here())))

"""Lightning from 1.6 on, and the reference trainer, which has its API. It goes by what a release has."""

from functools import partial
from types import ModuleType
from typing import Any

from conformance.watching.integration import Integration
from conformance.watching.integrations import _lightning_fetches
from conformance.watching.integrations._hooks import wrap_entry_point
from conformance.watching.integrations._lightning_call import ENTRY_POINTS, LightningCall, is_lightning
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.patching import argument
from conformance.watching.runtime.static import is_a
from spec import REGISTRY

_NAMES = {"pytorch_lightning": "pytorch-lightning", "lightning.pytorch": "lightning", "reference_trainer": "reference"}


class Lightning(Integration):
    modules = tuple(_NAMES)
    packages = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities")

    def attach(self, module: ModuleType) -> None:
        trainer = module.Trainer
        if self.context.patcher.has_wrapped(trainer, "fit"):
            return  # One trainer may go by several names.
        for entry_point in ENTRY_POINTS:
            wrap_entry_point(self, trainer, entry_point, partial(self._begin, module, entry_point))
        self.context.time(trainer, "save_checkpoint", "[Trainer].save_checkpoint")
        if is_lightning(trainer):
            self.context.patcher.wrap(trainer, "_run", partial(self._before_run, module), _after_run)
            _lightning_fetches.attach(self.context, module)

    def _begin(self, library: Any, entry_point: str, arguments: dict[str, Any]) -> LightningCall:
        trainer = arguments["self"]
        call = LightningCall(self, library, trainer, entry_point)
        if is_lightning(library.Trainer):
            self.context.position.name_trainer(_NAMES[library.__name__], library.__version__)
            return call
        self.context.position.name_trainer("reference", REGISTRY.version)
        model = arguments.get("model")
        datamodule = next((given for given in arguments.values() if is_a(given, library.LightningDataModule)), None)
        call.find_hooks(trainer.lightning_module if model is None else model, datamodule)
        return call

    def _before_run(self, library: Any, args: Arguments, kwargs: Keywords) -> tuple[LightningCall, bool]:
        """Find the hooks. Only now does Lightning know the module and the datamodule. A spawned rank begins here."""
        trainer = args[0]
        call = self.context.position.call
        is_spawned = False
        if not (isinstance(call, LightningCall) and call.trainer is trainer and call.model is None):
            is_spawned = True
            call = self._begin(library, trainer.state.fn.value, {"self": trainer})
            call.begin()
        call.find_hooks(argument(args, kwargs, 1, "model"), trainer.datamodule)
        return call, is_spawned


def _after_run(token: tuple[LightningCall, bool], _: object, error: BaseException | None) -> None:
    call, is_spawned = token
    if is_spawned:
        call.end(succeeded=error is None)
    else:
        call.finish(succeeded=error is None)

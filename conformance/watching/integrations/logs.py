"""The calls in which trainers and loggers are handed a program's figures."""

from types import ModuleType

from conformance.watching.integration import Integration
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.patching import argument

_CONNECTOR = "trainer.connectors.logger_connector.logger_connector"
_ROWS = {
    f"pytorch_lightning.{_CONNECTOR}": (("_LoggerConnector", "LoggerConnector"), "log_metrics", "metrics"),
    f"lightning.pytorch.{_CONNECTOR}": (("_LoggerConnector", "LoggerConnector"), "log_metrics", "metrics"),
    "transformers.trainer": (("Trainer",), "log", "logs"),
}
"""By a module: the names that its class has had, the method, and its parameter for a dict."""
_REFERENCE = "reference_trainer._metrics.store"
_TENSORBOARD = "torch.utils.tensorboard.writer"


class Logs(Integration):
    modules = (*_ROWS, _REFERENCE, _TENSORBOARD)

    def attach(self, module: ModuleType) -> None:
        patcher = self.context.patcher
        if module.__name__ == _TENSORBOARD:
            patcher.wrap(module.SummaryWriter, "add_scalar", self._before_scalar)
            return
        if module.__name__ == _REFERENCE:
            for name in ("epoch_row", "take_epoch_row"):
                patcher.wrap(module.Collection, name, lambda *_: True, self._after_row)
            return
        names, method, parameter = _ROWS[module.__name__]

        def before_row(args: Arguments, kwargs: Keywords) -> None:
            self.sensors.modules.listener.figures_logged(argument(args, kwargs, 1, parameter))

        for kind in filter(None, map(vars(module).get, names)):
            if not patcher.has_wrapped(kind, method):
                patcher.wrap(kind, method, before_row)

    def _after_row(self, _: object, row: object, error: BaseException | None) -> None:
        self.sensors.modules.listener.figures_logged(row)

    def _before_scalar(self, args: Arguments, kwargs: Keywords) -> None:
        tag = argument(args, kwargs, 1, "tag")
        if type(tag) is str:
            self.sensors.modules.listener.figures_logged({tag: argument(args, kwargs, 2, "scalar_value")})

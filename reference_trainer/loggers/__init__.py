"""Where logged metrics go."""

from reference_trainer._base.refusals import refusing
from reference_trainer.loggers.csv_logs import CSVLogger
from reference_trainer.loggers.logger import Logger
from reference_trainer.loggers.tensorboard import TensorBoardLogger

__all__ = ["CSVLogger", "Logger", "TensorBoardLogger"]

__getattr__ = refusing(
    __name__,
    {
        "CometLogger LitLogger MLFlowLogger NeptuneLogger WandbLogger": (
            "Use `CSVLogger` or `TensorBoardLogger`, or subclass `Logger` and call the service in `log_metrics`."
        )
    },
)

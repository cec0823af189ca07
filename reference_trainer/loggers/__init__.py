"""Where logged metrics go."""

from reference_trainer._base.refusals import refusing
from reference_trainer.loggers.csv_logs import CSVLogger
from reference_trainer.loggers.logger import Logger
from reference_trainer.loggers.mlflow import MLFlowLogger
from reference_trainer.loggers.tensorboard import TensorBoardLogger
from reference_trainer.loggers.wandb import WandbLogger

__all__ = ["CSVLogger", "Logger", "MLFlowLogger", "TensorBoardLogger", "WandbLogger"]

__getattr__ = refusing(
    __name__,
    {
        "CometLogger LitLogger NeptuneLogger": (
            "Use Lightning's, after `replace_lightning()`, or subclass `Logger` and call the service in `log_metrics`."
        )
    },
)

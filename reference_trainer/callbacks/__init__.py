"""Code that listens to a run from outside the module."""

from reference_trainer._base.refusals import refusing
from reference_trainer.callbacks.callback import Callback, Checkpoint
from reference_trainer.callbacks.device_stats import DeviceStatsMonitor
from reference_trainer.callbacks.early_stopping import EarlyStopping
from reference_trainer.callbacks.lr_monitor import LearningRateMonitor
from reference_trainer.callbacks.model_checkpoint import ModelCheckpoint
from reference_trainer.callbacks.model_summary import ModelSummary, RichModelSummary
from reference_trainer.callbacks.progress import ProgressBar, RichProgressBar, TQDMProgressBar
from reference_trainer.callbacks.timer import Timer

__all__ = [
    "Callback",
    "Checkpoint",
    "DeviceStatsMonitor",
    "EarlyStopping",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "ProgressBar",
    "RichModelSummary",
    "RichProgressBar",
    "TQDMProgressBar",
    "Timer",
]

__getattr__ = refusing(
    __name__,
    {
        "BackboneFinetuning BaseFinetuning BasePredictionWriter BatchSizeFinder EMAWeightAveraging "
        "GradientAccumulationScheduler LambdaCallback LearningRateFinder ModelPruning OnExceptionCheckpoint "
        "SpikeDetection StochasticWeightAveraging ThroughputMonitor WeightAveraging": (
            "Write a `Callback` that does what you need."
        )
    },
)

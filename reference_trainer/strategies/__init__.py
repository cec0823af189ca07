"""The components between the loops and the module: where a step runs, and in which number format."""

from reference_trainer._base.refusals import refusing
from reference_trainer.strategies.ddp import DDPStrategy
from reference_trainer.strategies.fsdp import FSDPStrategy
from reference_trainer.strategies.model_parallel import ModelParallelStrategy
from reference_trainer.strategies.parallel import ParallelStrategy
from reference_trainer.strategies.precision import MixedPrecision, Precision, TruePrecision
from reference_trainer.strategies.strategy import SingleDeviceStrategy, Strategy

__all__ = [
    "DDPStrategy",
    "FSDPStrategy",
    "MixedPrecision",
    "ModelParallelStrategy",
    "ParallelStrategy",
    "Precision",
    "SingleDeviceStrategy",
    "Strategy",
    "TruePrecision",
]

__getattr__ = refusing(__name__, {"DeepSpeedStrategy XLAStrategy": 'Use `strategy="auto"` or `strategy="fsdp"`.'})

"""The components between the loops and the module: where a step runs, and in which number format."""

from reference_trainer.strategies.precision import MixedPrecision, Precision, TruePrecision
from reference_trainer.strategies.strategy import SingleDeviceStrategy, Strategy

__all__ = ["MixedPrecision", "Precision", "SingleDeviceStrategy", "Strategy", "TruePrecision"]

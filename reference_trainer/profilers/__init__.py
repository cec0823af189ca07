"""Where a run's time goes."""

from reference_trainer.profilers.profiler import PassThroughProfiler, Profiler
from reference_trainer.profilers.simple import Row, SimpleProfiler

__all__ = ["PassThroughProfiler", "Profiler", "Row", "SimpleProfiler"]

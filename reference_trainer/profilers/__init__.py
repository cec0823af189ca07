"""Where a run's time goes."""

from reference_trainer.profilers.profile import Profile
from reference_trainer.profilers.profiler import PassThroughProfiler, Profiler
from reference_trainer.profilers.pytorch import PyTorchProfiler
from reference_trainer.profilers.rows import Row
from reference_trainer.profilers.simple import SimpleProfiler

__all__ = ["PassThroughProfiler", "Profile", "Profiler", "PyTorchProfiler", "Row", "SimpleProfiler"]

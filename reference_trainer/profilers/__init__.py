"""Where a run's time goes."""

from reference_trainer._base.refusals import refusing
from reference_trainer.profilers import old_pickles  # noqa: F401
from reference_trainer.profilers.advanced import AdvancedProfiler
from reference_trainer.profilers.profiler import PassThroughProfiler, Profiler
from reference_trainer.profilers.pytorch import PyTorchProfiler
from reference_trainer.profilers.simple import SimpleProfiler
from spec.profiling.profile import Profile
from spec.profiling.rows import Row

__all__ = ["AdvancedProfiler", "PassThroughProfiler", "Profile", "Profiler", "PyTorchProfiler", "Row", "SimpleProfiler"]

__getattr__ = refusing(__name__, {"XLAProfiler": "Use `SimpleProfiler` or `PyTorchProfiler`."})

"""The profilers that `Trainer(profiler=...)` knows by name."""

from reference_trainer.profilers import Profiler, PyTorchProfiler, SimpleProfiler

PROFILERS: dict[str, type[Profiler]] = {"simple": SimpleProfiler, "pytorch": PyTorchProfiler}

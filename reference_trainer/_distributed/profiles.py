"""Opens and closes an entry point on all ranks together, and brings their profiles to the first."""

from __future__ import annotations

from reference_trainer._distributed.host_group import Ranks
from reference_trainer.profilers import PassThroughProfiler, Profiler, SimpleProfiler


def begin(ranks: Ranks, profiler: Profiler, local_rank: int, occasion: str) -> bool:
    """Whether every rank has a profiler. Only then may they meet for its sake."""
    profiler.join_ranks(ranks.rank, local_rank)
    is_profiled = all(ranks.meet(occasion, type(profiler) is not PassThroughProfiler))
    ranks.profiler = profiler
    return is_profiled


def finish(ranks: Ranks, profiler: Profiler, occasion: str) -> None:
    ranks.profiler = PassThroughProfiler()  # The entry point's span has closed.
    if all(ranks.meet(occasion, isinstance(profiler, SimpleProfiler))):
        assert isinstance(profiler, SimpleProfiler)
        profiler.describe_ranks(ranks.gather(occasion, profiler.snapshot()))

"""What `watch` makes of the time of a sharded run."""

from reference_trainer.profilers import SimpleProfiler
from spec.profiling.phases import EXCHANGE_ROW, GATHER_ROW, GATHERED_ROW, WAITING_ROW
from tests.distributed.forks import on_ranks
from tests.sharding.programs import Network, fsdp, sharded
from tests.watch.helpers import calls, watched


def test_the_profile_has_the_trainers_own_rows_and_the_wait_for_the_start():
    def work():
        profiler = SimpleProfiler(filename="profile")
        watch = watched(lambda: sharded(fsdp(), max_epochs=1, profiler=profiler).fit(Network()))
        return calls(watch), {row.name: row.calls for row in profiler.rows()}

    for seen, own in on_ranks(work):
        for row in (GATHER_ROW, GATHERED_ROW, EXCHANGE_ROW):
            assert seen[row] == own[row] > 0
        assert seen[WAITING_ROW] == own[WAITING_ROW] + 1

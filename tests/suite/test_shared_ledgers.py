"""Workers use each other's evidence."""

from dataclasses import replace

from conformance.execution.runner import Runner
from conformance.execution.shared_ledgers import SharedLedgers
from conformance.scenario import Call, Loader, Scenario, Settings
from conformance.trace import Kind


class Counting(Runner):
    runs = 0

    def run(self, scenario):
        self.runs += 1
        return super().run(scenario)


def fitting(batches):
    return Scenario("fit", (Call("fit", train=(Loader(batches),), settings=Settings(max_epochs=1)),))


def test_a_scenario_that_one_worker_has_run_is_not_run_by_another(tmp_path):
    runner = Counting("reference")
    first, second = (SharedLedgers(runner, tmp_path).run(fitting(3)) for _ in range(2))
    assert runner.runs == 1
    assert (second.events, second.outcomes) == (first.events, first.outcomes)


def test_scenarios_that_differ_in_one_detail_have_their_own_evidence(tmp_path):
    shared = SharedLedgers(Runner("reference"), tmp_path)
    ledgers = [shared.run(each) for each in (fitting(3), fitting(4), replace(fitting(3), name="other"))]
    seen = [(each.scenario.name, len(each.select(Kind.STEP))) for each in ledgers]
    assert seen == [("fit", 3), ("fit", 4), ("other", 3)]

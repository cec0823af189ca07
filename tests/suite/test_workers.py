import multiprocessing

from conformance.execution.runner import Runner
from conformance.scenario import Loader
from conformance.scenario.matrix import fit, scenario
from tests.suite.callback_trainer.adapter import CallbackAdapter


class KeepsItsLoader(CallbackAdapter):
    def make_call(self, trainer, call, kit):
        self.loader = kit.loaders("train")
        trainer.fit(self.loader, None, 1, 1, None, False)
        self.workers = set(multiprocessing.active_children())


def test_loader_workers_end_with_their_scenario():
    adapter, earlier = KeepsItsLoader(), set(multiprocessing.active_children())
    Runner(adapter).run(scenario("persistent", fit(Loader(2, workers=1, persistent_workers=True))))
    assert [worker.is_alive() for worker in adapter.workers - earlier] == [False]

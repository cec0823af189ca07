"""The call tree is the run's, whatever other threads have open."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from reference_trainer.profilers import SimpleProfiler, simple
from spec import REGISTRY, Hook
from tests.programs import trainer
from tests.trainer.helpers import Sized, module
from tests.trainer.test_profile_accounting import Clock, Listening, figures

STEP = "[Module]Regression.training_step"


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(simple, "perf_counter", injected := Clock())
    return injected


@pytest.fixture
def elsewhere():
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.mark.parametrize("kind", [SimpleProfiler, Listening])
@pytest.mark.parametrize("maker_runs", [True, False])
@pytest.mark.parametrize(("opens", "closes"), [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3)])
def test_a_span_of_another_thread_has_a_total_and_no_self_time(clock, elsewhere, kind, maker_runs, opens, closes):
    """The moments are: before the run, in each of its two steps, and after it."""
    profiler, moments = kind() if maker_runs else elsewhere(kind), iter(range(4))

    def moment():
        if call := {opens: profiler.start, closes: profiler.stop}.get(next(moments)):
            elsewhere(call, "download")
        clock.wait(1)

    moment()
    trainer(profiler=profiler).fit(module(training_step=lambda self, batch: moment() or self.loss(batch)), Sized(2))
    moment()
    found, profile = figures(profiler), profiler.snapshot()
    assert (found["download"], found[STEP], profile.wall_time) == ((1, closes - opens, 0), (2, 2, 2), 2)
    assert {row.path[0] for row in profile.tree() if row.name == STEP} == {"[Trainer].fit"}
    assert profiler.current_actions == {}


def test_after_a_run_elsewhere_the_tree_follows_its_maker_again(clock, elsewhere):
    profiler = SimpleProfiler()
    elsewhere(trainer(profiler=profiler).fit, module(), Sized(1))
    elsewhere(profiler.start, "upload")
    profiler.timed("plot", clock.wait)(2)
    profiler.stop("upload")
    assert (figures(profiler)["upload"], figures(profiler)["plot"]) == ((1, 2, 0), (1, 2, 2))


def test_a_hook_that_another_thread_calls_stays_beside_the_tree(clock, elsewhere):
    model = module(
        on_thing=lambda self: clock.wait(1), on_train_start=lambda self: elsewhere(self.trainer.call_hook, "on_thing")
    )
    fitted = trainer(profiler="simple", registry=REGISTRY.extended(Hook(name="on_thing", doc=".", owners=["module"])))
    fitted.fit(model, Sized(1))
    found = figures(fitted.profiler)
    assert (found["[Module]Regression.on_thing"], found["[Module]Regression.on_train_start"]) == ((1, 1, 0), (1, 1, 1))


def test_a_run_takes_the_tree_from_a_thread_that_is_saving(clock, elsewhere):
    profiler = SimpleProfiler()
    elsewhere(profiler.start, "[Trainer].save_checkpoint")
    trainer(profiler=profiler).fit(module(on_train_start=lambda self: clock.wait(1)), Sized(1))
    elsewhere(profiler.stop, "[Trainer].save_checkpoint")
    assert (figures(profiler)["[Trainer].save_checkpoint"], profiler.snapshot().wall_time) == ((1, 1, 0), 1)

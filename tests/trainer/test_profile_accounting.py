"""The profile's figures: they add up, they point at the cause, and they take constant memory."""

import copy
import pickle
import random
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from reference_trainer.loggers import Logger
from reference_trainer.profilers import Profile, Profiler, SimpleProfiler, simple
from spec import REGISTRY, Phase, load_registry
from spec.profiling.recorder import FURTHER_SPANS, MOST_OWN_NAMES
from tests.programs import Regression, trainer, with_hooks
from tests.trainer.helpers import Sized, callback, module

HOOK, INNER_HOOK = "[Module]M.on_train_start", "[Module]M.training_step"


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def wait(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(simple, "perf_counter", injected := Clock())
    return injected


class Listening(SimpleProfiler):
    """Overriding `start` turns the shortcuts off."""

    def start(self, action_name):
        super().start(action_name)


def figures(profiler):
    return {row.name: (row.calls, row.total_time, row.self_time) for row in profiler.rows()}


def run_with_delay(place, delay, profiler):
    def at(here):
        if here == place:
            delay()

    class Loader(Sized):
        def __iter__(self):
            at("start")
            return (at("dataset") or batch for batch in super().__iter__())

    def training_step(self, batch):
        at("step")
        self.log("loss", loss := self.loss(batch))
        return loss

    model = module(training_step=training_step, on_after_batch_transfer=lambda self, batch, _: at("transfer") or batch)
    saver = callback(
        state_dict=lambda self: at("state") or {"a": 1},
        on_train_epoch_end=lambda self, trainer, module: at("callback") or trainer.save_checkpoint("saved.ckpt"),
    )
    logger = with_hooks(Logger, log_metrics=lambda self, metrics, step: at("logger"))()
    trainer(profiler=profiler, callbacks=[callback(), saver], logger=logger, log_every_n_steps=1).fit(model, Loader(2))
    return profiler


PLACES = {
    "dataset": ("[TrainingEpochLoop].train_dataloader_next", "fetch"),
    "start": ("[TrainingEpochLoop].train_dataloader_iter", "fetch"),
    "transfer": ("[Module]Regression.on_after_batch_transfer", "transfer"),
    "step": ("[Module]Regression.training_step", "forward"),
    "state": ("[Callback]Callback#2.state_dict", "checkpoints"),
    "callback": ("[Callback]Callback#2.on_train_epoch_end", "callbacks"),
    "logger": ("[Logger]Logger.log_metrics", "logging"),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_planted_delay_is_the_top_row_and_the_top_phase(place, monkeypatch):
    skipped = Clock()  # Real time runs too, but no stall of the machine can match an hour.
    monkeypatch.setattr(simple, "perf_counter", lambda: time.perf_counter() + skipped.now)
    profiler = run_with_delay(place, lambda: skipped.wait(3600), SimpleProfiler())
    split = profiler.snapshot().split()
    assert (profiler.rows()[0].name, max(split, key=split.get)) == PLACES[place]
    assert profiler.rows()[0].self_time == pytest.approx(skipped.now, rel=0.05)
    assert any(PLACES[place][0] in line and "100.0%" in line for line in profiler.summary().splitlines())


def test_self_times_and_phases_add_up_to_the_entry_points():
    fitted = trainer(profiler="simple", max_epochs=2)
    before = time.perf_counter()
    fitted.fit(Regression(), Sized(3), Sized(2))
    fitted.save_checkpoint("saved.ckpt")
    fitted.predict(dataloaders=Sized(2), ckpt_path="saved.ckpt")
    elapsed, profile = time.perf_counter() - before, fitted.profiler.snapshot()
    outermost = {row.name: row.total_time for row in profile.tree() if len(row.path) == 1}
    assert list(outermost) == ["[Trainer].fit", "[Trainer].save_checkpoint", "[Trainer].predict"]
    sums = [sum(row.self_time for row in profile.rows()), sum(profile.split().values()), profile.wall_time]
    assert sums == pytest.approx([sum(outermost.values())] * 3, rel=1e-9)
    assert 0 < profile.wall_time < elapsed


@pytest.mark.parametrize("place", PLACES)
def test_the_shortcuts_record_what_start_and_stop_do(place, clock):
    def tree(kind):
        profiler = run_with_delay(place, lambda: clock.wait(1), kind())
        return {row.path: row for row in profiler.snapshot().tree()}, profiler.recorded_durations

    assert tree(SimpleProfiler) == tree(Listening)


def test_backward_and_the_update_are_apart_from_the_optimizer_step_around_them(clock):
    class Slow(Regression):
        def training_step(self, batch):
            with self.trainer.profiler.profile("augment"):
                clock.wait(1)
            loss = self.loss(batch)
            loss.register_hook(lambda gradient: clock.wait(2))
            return loss

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.register_step_post_hook(lambda *args: clock.wait(4))
            return optimizer

        def on_train_end(self):
            clock.wait(8)

    fitted = trainer(profiler="simple")
    fitted.fit(Slow(), Sized(1))
    profile = fitted.profiler.snapshot()
    expected = {"forward": 1, "backward": 2, "optimizer": 4, "other": 8}
    assert {phase: seconds for phase, seconds in profile.split().items() if seconds} == expected
    assert [row.path[-2] for row in profile.tree() if row.name == "augment"] == ["[Module]Slow.training_step"]


@pytest.mark.parametrize(("stated", "phase"), [('phase = "transfer"', "transfer"), ("", "other")])
def test_a_custom_hooks_time_shows_under_its_phase_also_once_saved(clock, stated, phase):
    Path("hooks.toml").write_text(f'[[hook]]\nname = "augment"\ndoc = "."\nowners = ["module"]\n{stated}')
    model = module(augment=lambda self: clock.wait(1), on_train_start=lambda self: self.trainer.call_hook("augment"))
    fitted = trainer(profiler=SimpleProfiler(".", "run"), registry=load_registry("hooks.toml"))
    fitted.fit(model, Sized(1))
    for profile in (fitted.profiler.snapshot(), Profile.load("fit-run.json")):
        assert {name: seconds for name, seconds in profile.split().items() if seconds} == {phase: 1}


def test_a_standard_hook_can_be_given_another_phase(clock):
    fitted = trainer(profiler="simple", registry=REGISTRY.with_hook("on_train_end", phase="logging"))
    fitted.fit(module(on_train_end=lambda self: clock.wait(1)), Sized(1))
    assert fitted.profiler.snapshot().split()["logging"] == 1


def test_quantiles_are_within_one_percent_and_leave_out_the_warm_up(clock):
    durations, profiler = np.random.default_rng(0).lognormal(-7, 2, 5000).tolist(), SimpleProfiler()
    timed = profiler.timed(HOOK, clock.wait)
    for seconds in (900, *durations):
        timed(seconds)
    (row,) = profiler.rows()
    assert [row.p50, row.p95] == pytest.approx(np.quantile(durations, [0.5, 0.95], method="inverted_cdf"), rel=0.01)
    assert (row.calls, row.first_time, row.total_time) == (5001, 900, pytest.approx(900 + sum(durations)))
    assert row.warm_up == pytest.approx(900 - np.mean(durations))


def test_warm_up_belongs_to_the_span_that_had_it(clock):
    profiler = SimpleProfiler()
    step = profiler.timed(HOOK, profiler.timed(INNER_HOOK, clock.wait))
    for seconds in (10, 1, 1):
        step(seconds)
    assert {row.name: row.warm_up for row in profiler.rows()} == {INNER_HOOK: 9, HOOK: 0}
    assert profiler.summary().endswith(f"Warm-up in first calls: 9.00s (75.0%), 9.00s of it in {INNER_HOOK}")


def test_a_million_calls_take_no_more_memory_and_are_counted_exactly(clock):
    profiler = SimpleProfiler()
    timed, blocks = profiler.timed(HOOK, clock.wait), []
    for _ in range(10):
        for number in range(100_000):
            timed(number % 8 / 1024)
        blocks.append(sys.getallocatedblocks())
    assert max(blocks) - blocks[0] < 5000  # Keeping each duration would take 900,000.
    assert figures(profiler) == {HOOK: (10**6, 3.5e6 / 1024, 3.5e6 / 1024)}
    assert len(pickle.dumps(profiler)) < 20_000


def test_a_names_durations_stay_in_order_wherever_its_calls_are_made(clock):
    profiler = SimpleProfiler()
    alone = profiler.timed(HOOK, clock.wait)
    inside = profiler.timed_together([(INNER_HOOK,), (INNER_HOOK, HOOK)], (INNER_HOOK, HOOK), clock.wait)
    idle = profiler.counter([(HOOK,)])

    def by_hand(seconds):
        with profiler.profile(HOOK):
            clock.wait(seconds)

    chance, expected = random.Random(0), []
    for seconds in range(1, 400):
        call = chance.choice([alone, alone, inside, inside, idle, by_hand])
        call(seconds)
        expected.append(0 if call is idle else seconds)
    assert profiler.recorded_durations[HOOK] == expected
    assert figures(profiler)[HOOK] == (len(expected), sum(expected), sum(expected))


def test_counts_are_exact_while_another_thread_takes_snapshots():
    profiler, has_ended = SimpleProfiler(), threading.Event()
    step = profiler.timed_together([(HOOK,), (HOOK, INNER_HOOK)], (HOOK,), int)
    idle = profiler.counter([("[Module]M.on_train_end",)])

    def read():
        while not has_ended.is_set():
            profiler.snapshot()

    reader, interval = threading.Thread(target=read), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    reader.start()
    try:
        for _ in range(20_000):
            step()
            idle()
    finally:
        has_ended.set()
        reader.join()
        sys.setswitchinterval(interval)
    assert [row.calls for row in profiler.rows()] == [20_000] * 3


def test_a_failed_call_does_not_count_in_the_rows_that_it_stands_in_for(clock):
    profiler = SimpleProfiler()
    divide = profiler.timed_together([(HOOK,), (HOOK, INNER_HOOK)], (HOOK,), lambda by: clock.wait(1) or 1 / by)
    divide(1)
    divide(2)
    with pytest.raises(ZeroDivisionError):
        divide(0)
    assert figures(profiler) == {HOOK: (3, 3, 3), INNER_HOOK: (2, 0, 0)}


def test_a_span_inside_itself_has_its_self_time_once(clock):
    profiler = SimpleProfiler()
    recurse = profiler.timed(HOOK, lambda depth: clock.wait(1) or (depth and recurse(depth - 1)))
    recurse(2)
    assert figures(profiler) == {HOOK: (3, 3 + 2 + 1, 3)}


def test_reading_during_a_run_counts_the_open_spans_so_far(clock):
    profiler = SimpleProfiler()
    with profiler.profile("outer"):
        clock.wait(1)
        profiler.timed(HOOK, clock.wait)(2)
        assert figures(profiler) == {HOOK: (1, 2, 2), "outer": (0, 3, 1)}


@pytest.mark.parametrize("kind", [SimpleProfiler, Listening])
def test_a_span_from_one_hook_to_another_takes_no_time_from_those_between(clock, kind):
    profiler = kind()
    with profiler.profile("[Trainer].fit"):
        profiler.timed(HOOK, lambda: profiler.start("mine") or clock.wait(1))()
        profiler.timed(INNER_HOOK, clock.wait)(2)
        assert list(profiler.current_actions) == ["mine", "[Trainer].fit"]
        profiler.timed(HOOK, lambda: profiler.stop("mine") or clock.wait(4))()
    assert figures(profiler) == {HOOK: (2, 5, 4), INNER_HOOK: (1, 2, 2), "mine": (1, 3, 1), "[Trainer].fit": (1, 7, 0)}


@pytest.mark.parametrize("kind", [SimpleProfiler, Listening])
@pytest.mark.parametrize("seed", range(20))
def test_time_adds_up_however_a_users_spans_overlap(clock, kind, seed):
    chance, profiler, started, totals = random.Random(seed), kind(), {}, dict.fromkeys("abc", 0)

    def toggle(name):
        if name in started:
            profiler.stop(name)
            totals[name] += clock.now - started.pop(name)
        else:
            profiler.start(name)
            started[name] = clock.now

    def body(depth):
        for _ in range(4):
            clock.wait(chance.randrange(1, 9))
            if depth and chance.random() < 0.5:
                profiler.timed(f"[Module]M.hook_{depth}", body)(depth - 1)
            else:
                toggle(chance.choice("abc"))

    with profiler.profile("[Trainer].fit"):
        body(3)
        assert profiler.snapshot().wall_time == clock.now
    for name in list(started):
        toggle(name)
    assert (profiler.snapshot().wall_time, profiler.current_actions) == (clock.now, {})
    assert totals == {name: figures(profiler).get(name, (0, 0))[1] for name in totals}


def test_another_threads_span_is_counted_beside_the_run(clock):
    profiler = SimpleProfiler()

    def decode():
        with profiler.profile("decode"):
            clock.wait(2)

    with profiler.profile("run"):
        thread = threading.Thread(target=decode)
        thread.start()
        thread.join()
    assert figures(profiler) == {"run": (1, 2, 2), "decode": (1, 2, 0)}


def test_a_module_that_holds_the_profiler_can_be_copied_during_the_run():
    model, copies = module(on_train_end=lambda self: copies.append(copy.deepcopy(self))), []
    model.profiler = SimpleProfiler()
    trainer(profiler=model.profiler).fit(model, Sized(3))
    assert figures(copies[0].profiler)["[Module]Regression.training_step"][0] == 3


def test_the_summary_fits_one_screen_and_its_shares_add_up(clock):
    profiler = SimpleProfiler()
    with profiler.profile("[Trainer].fit"):
        for number in range(200):
            with profiler.profile(f"[Callback]{'Long' * 30}{number}.hook"), profiler.profile("two\nlines \x1b[31m"):
                clock.wait(number**3)
    lines = profiler.summary().splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100
    head = lines.index("")
    assert " ".join(lines[head - 2 : head]).split()[::2] == list(Phase)
    assert sum(float(line[77:83].rstrip("%")) for line in lines[head + 2 : -2]) == pytest.approx(100, abs=0.9)
    assert lines[-3].startswith(f"({401 - len(lines[head + 2 : -3])} idle or small rows")
    assert "two\\nlines \\x1b[31m" in profiler.summary()


def test_a_failed_run_gets_its_report():
    with pytest.raises(ZeroDivisionError):
        trainer(profiler=SimpleProfiler(".", "run")).fit(module(on_train_epoch_end=lambda self: 1 / 0), Sized(3))
    assert figures(Profile.load("fit-run.json"))["[Module]Regression.training_step"][0] == 3


def test_a_report_that_cannot_be_written_is_printed_and_hides_no_error(tmp_path, capsys):
    (tmp_path / "taken").touch()
    with pytest.warns(UserWarning, match="cannot be written"), pytest.raises(ZeroDivisionError):
        trainer(profiler=SimpleProfiler("taken", "run")).fit(module(on_train_start=lambda self: 1 / 0), Sized(1))
    assert "[Trainer].fit" in capsys.readouterr().out


def test_a_users_profiler_is_set_up_and_torn_down_around_each_entry_point(capsys):
    events = []

    class Own(Profiler):
        start = stop = lambda self, action_name: None

        def setup(self, stage, local_rank=None, log_dir=None):
            events.append(("setup", stage))

        def teardown(self, stage):
            events.append(("teardown", stage, capsys.readouterr().out))

        def summary(self):
            return "mine"

    trainer(profiler=Own()).fit(Regression(), Sized(1))
    assert events == [("setup", "fit"), ("teardown", "fit", "mine\n")]


def test_spans_past_the_limit_on_names_share_one_row_and_still_add_up():
    profiler = SimpleProfiler()
    with profiler.profile("outer"):
        for number in range(MOST_OWN_NAMES + 50):
            with profiler.profile(f"step {number}"), profiler.profile("[Module]Model.training_step"):
                pass
        with profiler.profile("step 0"):
            pass
    rows = {row.name: row for row in profiler.rows()}
    assert len(rows) == MOST_OWN_NAMES + 2
    assert (rows[FURTHER_SPANS].calls, rows["step 0"].calls) == (51, 2)
    assert sum(row.self_time for row in rows.values()) == pytest.approx(rows["outer"].total_time)

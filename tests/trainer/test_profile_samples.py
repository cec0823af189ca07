"""What samples and timed collections add to the reference trainer's profile, and how it is shown and saved."""

import copy
import gc
import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from torch import nn

from reference_trainer.profilers import Profile, SimpleProfiler, simple
from spec.profiling.growth import History
from spec.profiling.node import SoFar
from spec.profiling.record import Growth, Spot
from spec.profiling.rows import Row
from spec.profiling.samples import LEAST_SAMPLES, Part, Samples, Sight
from tests.programs import Regression, loader, trainer, with_hooks
from tests.suite.commands import ENVIRONMENT

HOUR = 3600
FIT = "[Trainer].fit"
STEP = (FIT, "[Module]Net.training_step")


def profile_of(model, steps=10):
    profiler = SimpleProfiler()
    gc.collect()  # So that no full collection is due.
    trainer(profiler=profiler).fit(model, loader(steps))
    return profiler.snapshot()


def advice(profile):
    return " ".join(profile.summary().partition("\nfetch ")[0].split())


class Slow(nn.Module):
    def forward(self, inputs):
        time.sleep(0.08)
        return inputs


def test_a_slow_step_is_named_by_layer():
    def training_step(self, batch):
        self.extra(batch[0])
        return self.loss(batch)

    model = with_hooks(Regression, training_step=training_step)()
    model.extra = nn.Sequential(nn.Identity(), Slow())
    profile = profile_of(model)
    assert "Its slowest part is Sequential.1 (Slow)." in advice(profile)
    profile.save("saved.json")
    assert Profile.load("saved.json").spots == profile.spots


def test_naming_a_layer_runs_none_of_its_code():
    threads = set()

    class Noting(type):
        def __getattribute__(cls, name):
            threads.add(threading.get_ident())
            return super().__getattribute__(name)

    class Wary(nn.Sequential, metaclass=Noting):
        def __getattribute__(self, name):
            threads.add(threading.get_ident())
            return super().__getattribute__(name)

    model = with_hooks(Regression, on_train_epoch_end=lambda self: [self.extra(0) for _ in range(5)])()
    model.extra = Wary(Wary(Slow()))
    assert "Wary.0.0" in {spot.layer for spot in profile_of(model, steps=1).spots}
    assert threads == {threading.get_ident()}


def test_a_teacher_in_a_transfer_hook_is_not_transfer():
    def transfer(self, batch, dataloader_idx):
        self.teacher(batch[0])
        return batch

    model = with_hooks(Regression, on_after_batch_transfer=transfer)()
    model.teacher = Slow()
    profile = profile_of(model)
    assert profile.split()["forward"] > profile.split()["transfer"]
    assert "in modules (sampled)" in advice(profile)


def test_a_collection_is_not_blamed_on_the_hook_that_it_interrupts(monkeypatch):
    skipped = []
    monkeypatch.setattr(simple, "perf_counter", lambda: time.perf_counter() + sum(skipped))

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            skipped.append(HOUR)

    def on_train_epoch_end(self):
        Garbage()
        gc.collect()

    before = list(gc.callbacks)
    fitted = trainer(profiler="simple")
    fitted.fit(with_hooks(Regression, on_train_epoch_end=on_train_epoch_end)(), loader(2))
    profile = fitted.profiler.snapshot()
    assert {phase: round(seconds / HOUR) for phase, seconds in profile.split().items() if seconds > 600} == {"gc": 1}
    assert profile.wall_time == pytest.approx(next(row for row in profile.rows() if row.name == FIT).total_time)
    assert "100% goes to garbage collection" in advice(profile)
    assert gc.callbacks == before
    assert copy.deepcopy(fitted.profiler).snapshot().split()["gc"] == profile.split()["gc"]


INTERRUPTED = """
import functools, gc, signal, _thread, weakref
from spec.profiling.recorder import Recorder

class Garbage:
    pass

recorder = Recorder()
recorder.sampler.start()
garbage = Garbage()
garbage.cycle = garbage
# The signal comes during the collection, from a callback that runs no Python: `next` ignores the reference.
alive = weakref.ref(garbage, functools.partial(next, map(_thread.interrupt_main, [signal.SIGINT])))
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    del garbage
    gc.collect()
    print("swallowed")
except KeyboardInterrupt:
    print("raised")
recorder.sampler.stop()
"""


def test_ctrl_c_during_a_collection_reaches_the_program():
    ran = subprocess.run([sys.executable, "-c", INTERRUPTED], env=ENVIRONMENT, capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("raised\n", "")


def test_the_switch_interval_is_left_as_the_program_had_it():
    usual = sys.getswitchinterval()
    model = with_hooks(Regression, on_train_epoch_end=lambda self: time.sleep(0.3))
    profile_of(model(), steps=2)
    assert sys.getswitchinterval() == usual
    sys.setswitchinterval(0.002)
    try:
        profile_of(model(), steps=2)
        assert sys.getswitchinterval() == pytest.approx(0.002)
    finally:
        sys.setswitchinterval(usual)


@pytest.mark.parametrize(
    ("seconds", "calls", "grows"),
    [
        (lambda step: step, lambda step: 1, True),
        (lambda step: 1, lambda step: 1, False),
        (lambda step: 1000 if step == 900 else 1, lambda step: 1, False),
        (lambda step: 1000 if step < 3 else 1, lambda step: 1, False),
        (lambda step: step, lambda step: step, False),
    ],
    ids=["rising", "steady", "one stall", "warm-up", "longer episodes"],
)
def test_only_a_steady_rise_counts_as_growth(seconds, calls, grows):
    history = History()
    all_seconds = all_calls = 0
    for step in range(1, 1000):
        all_seconds += seconds(step)
        all_calls += calls(step)
        if history.is_due(step):
            history.add([SoFar(STEP, all_calls, all_seconds), SoFar((FIT, "[Torch].backward"), step, step)], step)
    assert list(history.growth()) == ([STEP[-1]] if grows else [])


def made_up(spots, *others, clock="host", warm_up=0.0):
    rows = [Row((FIT,), 1, 100.0, 0.0, 100.0, 0.0, {}), Row(STEP, 10, 100.0, 100.0, 10.0, warm_up, {}), *others]
    return Profile(rows, clock, spots=spots)


def in_layer(path, kind, seconds):
    return Spot(STEP, seconds, 10, layer=path, layer_class=kind)


def test_small_layers_count_for_their_block():
    spots = [
        in_layer(f"Net.h.{number}.{block}.{layer}", "Linear", seconds)
        for number in range(2)
        for block, seconds in (("attention", 8), ("mlp", 4))
        for layer in "abcd"
    ]
    said = advice(made_up(spots))
    assert "64% forward Net.h.*.attention 32% forward Net.h.*.mlp" in said


def test_no_layer_is_named_by_the_hosts_samples_on_cuda():
    said = advice(made_up([in_layer("Net.head", "Linear", 100)], clock="cuda"))
    assert "Net.head" not in said
    assert "torch.profiler" in said


def test_after_a_long_first_call_the_advice_names_what_comes_next():
    logging = Row((FIT, "[Logger]Slow.log_metrics"), 10, 30.0, 30.0, 3.0, 0.0, {})
    said = advice(made_up([], logging, warm_up=90.0))
    assert "Without first calls, 75% goes to logging, above all in [Logger]Slow.log_metrics." in said


def test_a_lines_text_stays_text_and_fits():
    source = "<script>alert(1)</script>\x1b[31m" * 9
    profile = made_up([Spot(STEP, 100, 50, "tr\udcffin.py:3", "step", source)])
    profile.growth = {STEP[-1]: Growth(1.0, 3.0)}
    profile.save("saved.json")
    loaded = Profile.load("saved.json")
    page = BeautifulSoup(loaded.html(), "html.parser")
    assert not page.find("script")
    assert page.select_one(".hot-spots code").text.endswith(source)
    assert "went from 1.00s to 3.00s a step" in advice(loaded)
    assert max(map(len, loaded.summary().splitlines())) <= 100
    assert "\x1b" not in loaded.summary()


@pytest.mark.parametrize("damage", [{"path": []}, {"seconds": -1}, {"place": 3}])
def test_a_damaged_spot_is_refused_with_its_place(damage):
    made_up([in_layer("Net.head", "Linear", 100)]).save("saved.json")
    saved = json.loads(Path("saved.json").read_text("utf-8"))
    saved["spots"][0] |= damage
    Path("saved.json").write_text(json.dumps(saved))
    with pytest.raises(ValueError, match=rf"damaged at `spots\.0\.{next(iter(damage))}`"):
        Profile.load("saved.json")


@pytest.mark.parametrize(("seen_in_step", "has_row"), [(1, False), (LEAST_SAMPLES, True)])
def test_a_few_samples_take_no_span_whole_however_common_their_work_is_elsewhere(seen_in_step, has_row):
    part = Part("loading (sampled)", "fetch")
    samples = Samples()
    for path in [(FIT,)] * 10 + [STEP] * seen_in_step:
        samples.add(Sight(path, part), seconds=0.01, now=0.0)
    measured = [Row((FIT,), 1, 3.0, 1.0, 0.0, 0.0, {}), Row(STEP, 1, 2.0, 2.0, 0.0, 0.0, {})]
    self_times = {row.path: row.self_time for row in samples.shares(measured, str).rows}
    assert self_times[FIT, part.row] == pytest.approx(1)
    assert ((*STEP, part.row) in self_times) == has_row
    assert self_times[STEP] == pytest.approx(0 if has_row else 2)

"""Memory and step time over a run."""

import inspect

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

from conformance.watching.checks.steady import Steady
from conformance.watching.events import When
from conformance.watching.measures.course import Hoard, Pulse
from tests.watch.checks.helpers import verdict
from tests.watch.helpers import watched
from tests.watch.outcomes.helpers import (
    TRAINED,
    Programs,
    findings,
    train,
)

programs = Programs()
STEADY = "resources/steady"


def keeping(keep, epochs=8, **hooks):
    def loss(scores, targets):
        value = F.cross_entropy(scores, targets)
        keep(scores, value)
        return value

    train(loss=loss, epochs=epochs, **hooks)


@programs.sound
def keeping_numbers():
    losses = []
    keeping(lambda _, loss: losses.append(loss.detach()))


@programs.sound
def keeping_graphs_until_the_epochs_end():
    losses = []
    keeping(lambda _, loss: losses.append(loss), after_epoch=losses.clear)


@programs.fails(STEADY, "memory grew steadily", "`scores_so_far` keeps the graph of each step")
def keeping_large_graphs():
    scores_so_far = []
    keeping(lambda scores, _: scores_so_far.append((scores.mean() * torch.ones(1_000_000)).mean()))


@programs.notes(STEADY, "`total` keeps the graphs of")
def adding_up_losses():
    class Meter:
        total = 0

        def add(self, _, loss):
            self.total += loss

    meter = Meter()
    keeping(meter.add)


@pytest.mark.parametrize("name", programs)
def test_just_what_is_amiss_is_found(name):
    programs.judge(name)


def verdict_on(**courses):
    steps = range(1, 200, 3)
    return verdict(Steady, [Pulse(step, **{name: at(step) for name, at in courses.items()}) for step in steps])


def test_a_variable_with_graphs_is_not_blamed_unless_old_graphs_are_alive():
    pulses = [Pulse(step, memory=step * 2**20) for step in range(1, 200, 3)]
    assert verdict(Steady, [Hoard("losses", "", keeps_graphs=True), *pulses]) == "pass"
    assert verdict(Steady, [Hoard("outputs", "", keeps_graphs=False), *pulses]) == "note"


def test_graphs_that_go_as_new_ones_come_are_not_blamed_for_growth():
    def with_oldest_graph(age):
        return verdict_on(
            memory=lambda step: step * 2**22,
            oldest_graph=lambda step: When(0, step - age(step)),
            oldest_graph_age=age,
        )

    assert with_oldest_graph(lambda step: step) == "fail"
    assert with_oldest_graph(lambda step: min(step, 100)) == "note"


def test_only_memory_that_grows_to_the_end_is_noted():
    assert verdict_on(memory=lambda step: step * 2**22) == "note"
    assert verdict_on(memory=lambda step: min(step, 60) * 2**24) == "pass"
    assert verdict_on(memory=lambda step: (step > 120) * 2**30) == "pass"
    assert verdict_on(memory=lambda step: step * 2**12) == "pass"


def test_only_steps_that_get_slower_throughout_are_noted():
    assert verdict_on(quickest_step_seconds=lambda step: 0.01 + step * 1e-4) == "note"
    assert verdict_on(quickest_step_seconds=lambda step: 0.01 if step < 100 else 0.05) == "pass"
    assert verdict_on(quickest_step_seconds=lambda step: 0.01 + (step % 2) * step * 1e-3) == "pass"


def test_the_line_that_keeps_the_graph_is_named():
    lines, first = inspect.getsourcelines(keeping_large_graphs)
    assert f"test_resources.py:{first + len(lines) - 1}," in findings(keeping_large_graphs)[1]


def test_the_report_counts_the_samples():
    training = watched(lambda: train(loader=DataLoader(TRAINED, 100))).report.training
    assert (training.updates, training.samples) == (9, 3 * 256)
    assert training.samples_per_second > 0
    assert training.peak_memory >= 2**26

"""Watching leaves the program as it is: its results, its memory, its waits, and its fate."""

import gc
import inspect
import signal
import sys
import threading
import weakref
from functools import partial

import pytest
import pytorch_lightning
import torch
from ignite.engine import Engine
from torch.optim import SGD

import conformance
import reference_trainer
from conformance.watching.checks.batches_used import BatchesUsed
from conformance.watching.gauges.bundle import Gauges
from conformance.watching.sensors.scans import Scans
from tests import programs
from tests.watch.helpers import (
    assert_finds,
    batches,
    calls,
    counting_reads,
    network,
    step,
    step_by_hand,
    watched,
    with_status,
)
from tests.watch.test_plain_loops import ordinary, set_up_and_run, train


@pytest.mark.parametrize("compiled", ["model", "step", "lightning"])
def test_compiled_code_has_the_same_graphs_and_weights(compiled):
    def program():
        torch.compiler.reset()
        graphs = []
        options = {"backend": lambda graph, _: graphs.append([each.target for each in graph.graph.nodes]) or graph}
        model = programs.regression(pytorch_lightning)(0.2) if compiled == "lightning" else network()
        optimizer = SGD(model.parameters(), 0.1)
        if compiled == "lightning":
            programs.trainer(pytorch_lightning).fit(torch.compile(model, **options), batches())
        elif compiled == "model":
            train(torch.compile(model, fullgraph=True, **options), optimizer, batches())
        else:
            for batch in batches():
                torch.compile(step, **options)(model, optimizer, batch)
        results.append((programs.weights(model), list(map(len, graphs))))

    results = []
    program()
    watch = watched(program)
    assert_finds(watch)
    assert results[0] == results[1]
    assert results[0][1]
    assert "effects/gradients_applied" in with_status(watch.report, "pass")


def test_memory_does_not_grow_and_models_are_let_go():
    def held_after(epochs):
        train(model, optimizer, loader, epochs)
        gc.collect()
        return sys.getallocatedblocks()

    with conformance.watch(quiet=True):
        model, loader = torch.nn.Linear(3, 1), [*batches(64)]
        optimizer, loader = SGD(model.parameters()), torch.utils.data.DataLoader(loader, batch_size=None)
        # Each row's durations wait in lists of up to 2,048, so the span has to be far longer than that.
        early, late = held_after(66), held_after(512)
        weight, model, optimizer = weakref.ref(model.weight), None, None
        gc.collect()
        assert weight() is None
    assert late - early < 512 * 64 / 4  # Well under one object for each step.


@pytest.mark.parametrize("update", [step, step_by_hand])
def test_values_are_read_only_early_in_a_run(update):
    def program(model, optimizer):
        for batch in batches(100):
            update(model, optimizer, batch)
        with counting_reads() as reads:
            for batch in batches(1200):
                update(model, optimizer, batch)
        assert reads == []

    assert calls(watched(set_up_and_run, program))["[Torch].backward"] == 650


@pytest.mark.parametrize(("owner", "name"), [(BatchesUsed, "_judge"), (Scans, "of")])
def test_a_fault_in_the_watcher_is_reported_and_the_run_goes_on(owner, name, monkeypatch):
    expected = programs.weights(set_up_and_run(ordinary))
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    with conformance.watch(quiet=True) as watch:
        assert programs.weights(set_up_and_run(ordinary)) == expected
    assert "ZeroDivisionError" in with_status(watch.report, "error")["errors/watcher"]
    assert not watch.passed


def test_an_exception_from_a_signal_handler_reaches_the_program(monkeypatch):
    def time_is_up(number, frame):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, time_is_up)
    monkeypatch.setattr(BatchesUsed, "_judge", lambda *_: signal.raise_signal(signal.SIGUSR1))
    try:
        with conformance.watch(quiet=True) as watch, pytest.raises(TimeoutError):
            set_up_and_run(ordinary)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert {result.status for result in watch.report.results} == {"unsupported"}
    assert "signal handler" in watch.summary()


def test_a_failed_block_has_results_and_torch_is_put_back(capsys):
    def state():
        patched = (torch.nn.Module.__call__, torch.autograd.backward, torch.utils.data.DataLoader.__iter__)
        return patched, pytorch_lightning.Trainer.fit, list(sys.meta_path), threading.active_count()

    model = network()
    optimizer, before = SGD(model.parameters()), state()
    with pytest.raises(TypeError), conformance.watch(profile="profile.json") as watch:
        train(model, optimizer, [*batches(), None])
    assert (state(), watch.report.complete, calls(watch)["[Optimizer]SGD.step"]) == (before, False, 8)
    assert "The block ended with TypeError." in capsys.readouterr().out


def test_a_block_leaves_no_wrapper_and_no_gauge_behind():
    def count_gauges():
        gc.collect()
        return sum(type(found) is Gauges for found in gc.get_objects())

    metric = pytest.importorskip("torchmetrics").Metric
    methods = dict(vars(metric))
    watched(set_up_and_run, ordinary)  # A library that is imported in a block may keep what it finds there.
    before = count_gauges()
    for _ in range(2):
        watched(set_up_and_run, ordinary)
    assert count_gauges() == before
    assert dict(vars(metric)) == methods


def test_what_an_earlier_run_left_behind_is_not_judged():
    model = network()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := SGD(model.parameters()), 1)
    train(model, optimizer, batches())
    assert_finds(watched(set_up_and_run, ordinary))
    assert_finds(watched(train, model, scheduler.optimizer, batches()), "effects/scheduler_steps")


def test_the_watcher_moves_on_from_a_thread_that_has_ended():
    def program():
        (thread := threading.Thread(target=set_up_and_run, args=(ordinary,))).start()
        thread.join()
        set_up_and_run(ordinary)

    watch = watched(program)
    assert_finds(watch)
    assert "effects/gradients_applied_once" in with_status(watch.report, "pass")


def test_threads_that_train_at_the_same_time_are_not_judged_by_half_of_their_steps():
    def program(model, optimizer):
        for batch in batches():
            step(model, optimizer, batch)
            (thread := threading.Thread(target=step, args=(model, optimizer, batch))).start()
            thread.join()

    watch = watched(set_up_and_run, program)
    assert_finds(watch)
    assert "Several threads train" in with_status(watch.report, "unsupported")["effects/gradients_applied_once"]


def test_a_trainers_model_goes_without_a_collection_as_it_would_alone():
    def is_let_go():
        model = network()
        engine = Engine(partial(lambda *parts: step(*parts[:2], parts[3]), model, SGD(model.parameters())))
        engine.run(list(batches()))
        del engine._process_function
        reference = weakref.ref(model)
        del model
        return reference() is None

    is_let_go()  # The first optimizer imports more of torch, which may keep its frame.
    gc.disable()
    try:
        with conformance.watch(quiet=True):
            assert is_let_go()
    finally:
        gc.enable()


@pytest.mark.parametrize("library", [reference_trainer, pytorch_lightning])
def test_a_wrapped_hook_looks_as_it_does_alone(library):
    def describe(self):
        function = type(self).training_step
        code = function.__code__
        own = "training_step" in vars(type(self))
        seen.append((inspect.getfullargspec(function), code.co_name, code.co_varnames[: code.co_argcount], own))
        seen.append((function.__qualname__, inspect.getsource(function), self.training_step == self.training_step))

    def program():
        model = programs.with_hooks(programs.regression(library), on_train_start=describe)()
        programs.trainer(library).fit(model, batches())

    seen = []
    program()
    assert calls(watched(program))["[Module]Regression.training_step"] == 8
    assert seen[:2] == seen[2:]


@pytest.mark.parametrize("program", ["one_optimizer_for_each_parameter", "a_search_that_keeps_its_optimizers"])
def test_the_watchers_work_is_linear(program):
    def one_optimizer_for_each_parameter(size):
        model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(size)))
        optimizers = [SGD([parameter], 0.01) for parameter in model.parameters()]
        for _ in range(2):
            model(torch.ones(3)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    def a_search_that_keeps_its_optimizers(size):
        kept = []
        for _ in range(size):
            model = network()
            kept.append((model, SGD(model.parameters(), 0.01)))
            train(*kept[-1], batches(4), 1)

    def count_lines(frame, event, _):
        lines[-1] += 1
        return count_lines if "watching" in frame.f_code.co_filename else None

    lines = []
    run = locals()[program]
    for size in (25, 100):
        lines.append(0)
        with conformance.watch(quiet=True) as watch:
            before = sys.gettrace()
            sys.settrace(count_lines)
            try:
                run(size)
            finally:
                sys.settrace(before)
        assert_finds(watch)
    assert lines[1] < 4.6 * lines[0]


def test_training_in_another_thread_is_followed():
    def program():
        (thread := threading.Thread(target=set_up_and_run, args=(ordinary,))).start()
        thread.join()

    assert calls(watched(program))["[Optimizer]SGD.step"] == 16

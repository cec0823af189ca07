"""Watching leaves the program as it is: its results, its memory, its waits, and its fate."""

import gc
import sys
import threading
import weakref

import pytest
import pytorch_lightning
import torch
from torch.optim import SGD
from torch.overrides import TorchFunctionMode

import conformance
from conformance.watching.checks.batches_used import BatchesUsed
from conformance.watching.sensors.modules import ModuleSensor
from tests import programs
from tests.watch.helpers import assert_finds, batches, calls, network, step, watched, with_status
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
        early, late = held_after(66), held_after(64)  # Durations are added up every 2,048 calls.
        weight, model, optimizer = weakref.ref(model.weight), None, None
        gc.collect()
        assert weight() is None
    assert late - early < 2048 / 2  # Well under one object for each step.


def test_no_step_reads_a_value():
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            is_read = func.__name__ in ("item", "tolist", "numpy", "cpu", "equal", "__bool__", "__float__", "__int__")
            self.count += is_read and args[0].is_floating_point()
            return func(*args, **(kwargs or {}))

    def program(model, optimizer):
        train(model, optimizer, batches(), 1)
        with reads:
            train(model, optimizer, batches(100), 1)

    reads = Reads()
    assert calls(watched(set_up_and_run, program))["[Optimizer]SGD.step"] == 58
    assert reads.count == 0


@pytest.mark.parametrize(("owner", "name"), [(BatchesUsed, "_judge"), (ModuleSensor, "_scan")])
def test_a_fault_in_the_watcher_is_reported_and_the_run_goes_on(owner, name, monkeypatch):
    expected = programs.weights(set_up_and_run(ordinary))
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    with conformance.watch(quiet=True) as watch:
        assert programs.weights(set_up_and_run(ordinary)) == expected
    assert "ZeroDivisionError" in with_status(watch.report, "error")["errors/watcher"]
    assert not watch.passed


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


def test_what_an_earlier_run_left_behind_is_not_judged():
    model = network()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := SGD(model.parameters()), 1)
    train(model, optimizer, batches())
    assert_finds(watched(set_up_and_run, ordinary))
    assert_finds(watched(train, model, scheduler.optimizer, batches()), "effects/scheduler_steps")


def test_training_in_another_thread_is_followed():
    def program():
        (thread := threading.Thread(target=set_up_and_run, args=(ordinary,))).start()
        thread.join()

    assert calls(watched(program))["[Optimizer]SGD.step"] == 16

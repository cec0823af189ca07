"""What CUDA does differently, acted out on the CPU. `tests/on_gpu/test_watch.py` has the real things."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.optim import SGD
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from tests.watch.helpers import (
    assert_finds,
    batches,
    calls,
    counting_reads,
    loss_of,
    network,
    step,
    watched,
    with_status,
)

APPLIED = "effects/gradients_applied"
APPLIED_ONCE = "effects/gradients_applied_once"


@pytest.fixture
def on_device_thread():
    """Autograd runs a device's backward functions and hooks on a thread of its own, while the caller waits."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda function: lambda *args: thread.submit(function, *args).result()


@pytest.mark.parametrize("clears", [True, False])
def test_a_reentrant_checkpoint_hides_nothing(clears, on_device_thread, monkeypatch):
    def program():
        model = network()
        optimizer = SGD(model.parameters(), 0.01)
        for x, _ in batches():
            checkpoint(model[1:], model[0](x), use_reentrant=True).sum().backward()
            optimizer.step()
            if clears:
                optimizer.zero_grad()

    monkeypatch.setattr(CheckpointFunction, "backward", staticmethod(on_device_thread(CheckpointFunction.backward)))
    watch = watched(program)
    assert APPLIED_ONCE in with_status(watch.report, "pass" if clears else "fail")
    assert calls(watch)["[Torch].backward"] == calls(watch)["[Optimizer]SGD.step"] == 8


@pytest.mark.parametrize("clears", [True, False])
def test_steps_inside_the_backward_pass_are_seen(clears, on_device_thread):
    def update(parameter):
        optimizers[parameter].step()
        if clears:
            optimizers[parameter].zero_grad()

    def program():
        for parameter in model.parameters():
            optimizers[parameter] = SGD([parameter], 0.01)
            parameter.register_post_accumulate_grad_hook(on_device_thread(update))
        for batch in batches():
            loss_of(model, batch).backward()

    model = network()
    optimizers = {}
    watch = watched(program)
    assert_finds(watch, *[] if clears else [APPLIED_ONCE])
    assert calls(watch)["[Optimizer]SGD.step"] == 4 * 8


@pytest.mark.parametrize("warm_up", [3, 40])
def test_replays_that_raise_no_version_counter_are_neither_passed_nor_failed(warm_up):
    def program():
        model = network()
        optimizer = SGD(model.parameters(), 0.01)
        for index, batch in enumerate(batches(2 * warm_up + 20)):
            if index < warm_up:
                step(model, optimizer, batch)
                continue
            for parameter in model.parameters():
                parameter.grad.data.normal_()
            optimizer.step()

    watch = watched(program)
    assert_finds(watch)
    reasons = with_status(watch.report, "unsupported")
    assert "CUDA graph" in reasons[APPLIED]
    assert "CUDA graph" in reasons[APPLIED_ONCE]


@pytest.mark.parametrize("is_capturing", [True, False])
def test_no_value_is_read_during_a_capture(is_capturing, monkeypatch):
    def program():
        model = network()
        optimizer = SGD(model[0].parameters(), 0.01)
        loader = iter(batches())
        loss_of(model, next(loader)).backward()
        optimizer.step()
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
        with counting_reads() as reads:  # Old gradients, and a layer without an optimizer, both call for a read.
            loss_of(model, next(loader)).backward()
            optimizer.step()
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        assert bool(reads) != is_capturing

    unsupported = with_status(watched(program).report, "unsupported")
    assert ("captured" in unsupported.get(APPLIED_ONCE, "")) == is_capturing

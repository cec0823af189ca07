"""Loops that reach their model or their gradients by a side door. A mistake there never passes."""

import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from conformance.watching.runtime.torch_private import is_compiling
from conformance.watching.sensors.gradients import Gradients
from tests.watch.helpers import assert_finds, batches, loss_of, network, step, watched, with_status

APPLIED_ONCE = "effects/gradients_applied_once"
CALLS = {
    "forward": lambda model, x: model.forward(x),
    "checkpoint": lambda model, x: checkpoint(model, x.requires_grad_(), use_reentrant=True),
    "segments": lambda model, x: checkpoint_sequential(
        [*model, nn.Identity()], 2, x.requires_grad_(), use_reentrant=True
    ),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("evaluates_with_gradients", [False, True])
@pytest.mark.parametrize("forgets", [False, True])
def test_a_forgotten_train_is_found_without_a_plain_call_of_the_model(call, evaluates_with_gradients, forgets):
    def program():
        model = network()
        optimizer = SGD(model.parameters(), 0.01)
        for _ in range(3):
            if not forgets:
                model.train()
            for x, _ in batches():
                optimizer.zero_grad()
                CALLS[call](model, x).sum().backward()
                optimizer.step()
            model.eval()
            with torch.set_grad_enabled(evaluates_with_gradients):
                for x, _ in batches():
                    CALLS[call](model, x)

    assert_finds(watched(program), *["effects/training_mode"] * forgets)


@pytest.mark.parametrize("trains_by_parts", [False, True])
@pytest.mark.parametrize("forgets", [False, True])
def test_a_model_may_be_called_whole_for_one_purpose_and_by_its_parts_for_the_other(trains_by_parts, forgets):
    def program():
        model = nn.Sequential(network(), nn.Sequential(nn.Dropout(0.1), nn.Linear(1, 1)))
        optimizer = SGD(model.parameters(), 0.01)
        train, predict = (model.forward, model) if trains_by_parts else (model, model.forward)
        for _ in range(3):
            if not forgets:
                model.train()
            for batch in batches():
                step(train, optimizer, batch)
            model.eval()
            predict(torch.ones(2, 3))  # With gradients, which nothing uses.

    assert_finds(watched(program), *["effects/training_mode"] * forgets)


def test_a_head_may_be_trained_on_a_backbone_that_is_called_in_eval_mode():
    def program():
        model = nn.ModuleList([network().requires_grad_(False), nn.Linear(1, 1)]).eval()
        optimizer = SGD(model[1].parameters(), 0.01)
        for batch in batches():
            step(lambda x: model[1](model[0](x)), optimizer, batch)

    assert_finds(watched(program))


class DropsByFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 4)
        self.last = nn.Linear(4, 1)

    def forward(self, x):
        return self.last(nn.functional.dropout(self.first(x), 0.2, self.training))


@pytest.mark.parametrize("forgets", [False, True])
def test_a_forgotten_train_is_found_where_only_an_uncalled_module_depends_on_it(forgets):
    def program():
        model = DropsByFunction().eval()
        optimizer = SGD(model.parameters(), 0.01)
        if not forgets:
            model.train()
        for batch in batches():
            step(model.forward, optimizer, batch)

    assert_finds(watched(program), *["effects/training_mode"] * forgets)


def frozen(*layers):
    return nn.Sequential(nn.Linear(3, 3), *layers).requires_grad_(False)


PROBES = {
    "statistics in the backbone": (lambda: [frozen(nn.BatchNorm1d(3)), nn.Linear(3, 1)], True),
    "a backbone of loose layers": (lambda: [*frozen(nn.BatchNorm1d(3), nn.ReLU()), nn.Linear(3, 1)], True),
    "dropout ends the backbone": (lambda: [frozen(nn.Dropout()), nn.Linear(3, 1)], True),
    "dropout opens the head": (lambda: [frozen(), nn.Sequential(nn.Dropout(), nn.Linear(3, 1))], False),
    "statistics in the head": (lambda: [frozen(nn.Dropout()), nn.BatchNorm1d(3), nn.Linear(3, 1)], False),
    "dropout after what learns": (lambda: [nn.Linear(3, 3), frozen(nn.Dropout(), nn.Linear(3, 1))], False),
}


@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.parametrize("call", ["__call__", "forward"])
def test_a_whole_model_may_stay_in_eval_mode_only_if_no_layer_of_its_head_depends_on_that(probe, call):
    layers, is_sound = PROBES[probe]

    def program():
        model = nn.Sequential(*layers()).eval()
        optimizer = SGD(model.parameters(), 0.01)
        for batch in batches():
            step(getattr(model, call), optimizer, batch)

    watch = watched(program)
    assert_finds(watch, *["effects/training_mode"] * (not is_sound))
    assert not is_sound or with_status(watch.report, "pass")["effects/training_mode"] == ""


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 100.0)


def halve(model):
    for parameter in model.parameters():
        parameter.grad.mul_(0.5)


def replace(model):
    for parameter in model.parameters():
        parameter.grad = parameter.grad.clone()


def zero_and_clip(model):
    torch._foreach_zero_([parameter.grad for parameter in model.parameters()])
    clip(model)


@pytest.mark.parametrize(
    ("after_step", "status"),
    [(clip, "fail"), (halve, "unsupported"), (replace, "unsupported"), (zero_and_clip, "pass")],
)
def test_a_change_of_applied_gradients_is_not_taken_for_clearing_them(after_step, status):
    def program():
        model = network()
        optimizer = SGD(model.parameters(), 0.01)
        for batch in batches():
            loss_of(model, batch).backward()
            optimizer.step()
            after_step(model)

    assert APPLIED_ONCE in with_status(watched(program).report, status)


def train_ensemble(size, forgotten=None):
    models = [nn.Linear(1, 1) for _ in range(size)]
    optimizers = [SGD(model.parameters(), 0.01) for model in models]
    for _ in range(3):
        for index, model in enumerate(models):
            if index != forgotten:
                model.zero_grad(set_to_none=False)
        sum(model(torch.ones(1)) for model in models).backward()
        for optimizer in optimizers:
            optimizer.step()


def test_clearing_each_member_of_an_ensemble_takes_linear_work(monkeypatch):
    def look(*args, look=Gradients.look, **kwargs):
        looks[-1] += 1
        look(*args, **kwargs)

    looks = []
    monkeypatch.setattr(Gradients, "look", look)
    for size in (20, 80):
        looks.append(0)
        assert_finds(watched(train_ensemble, size))
    assert looks[1] <= 5 * looks[0]


def test_one_member_of_an_ensemble_that_is_not_cleared_is_found():
    assert_finds(watched(train_ensemble, 20, forgotten=7), APPLIED_ONCE)


def test_each_of_many_scheduler_classes_is_wrapped_once():
    def program():
        model = network()
        optimizer = SGD(model.parameters(), 0.01)
        kinds = [type("Own", (lr_scheduler.StepLR,), {"step": lambda _: None}) for _ in range(20)]
        schedulers = [kind(optimizer, 1) for kind in kinds]
        wrappers = [kind.step for kind in kinds]
        schedulers += [kind(optimizer, 1) for kind in kinds]
        assert [kind.step for kind in kinds] == wrappers

    watched(program)


def test_the_watcher_knows_when_an_export_traces_a_model():
    model = network()
    answers = []
    model[0].register_forward_pre_hook(lambda *_: answers.append(is_compiling()))
    model(torch.ones(2, 3))
    torch.export.export(model, (torch.ones(2, 3),), strict=False)
    assert answers[:2] == [False, True]

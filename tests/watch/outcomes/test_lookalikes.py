"""Usual methods that look like mistakes, each beside the mistake that it looks like."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils.data import DataLoader, Subset

import conformance
from tests.watch.helpers import with_status
from tests.watch.outcomes.helpers import HELD_OUT, TRAINED, Programs, X, Y, adam, classifier, evaluate, findings, train

programs = Programs()
MODE = "effects/evaluation_mode"


def run_through(model, data):
    with torch.no_grad():
        for inputs, _ in DataLoader(data, 32):
            model(inputs)


@programs.sound
def statistics_are_measured_for_an_average():
    model = classifier(nn.BatchNorm1d(24))
    average = AveragedModel(model)

    def validate():
        average.update_parameters(model)
        update_bn(DataLoader(TRAINED, 32), average)
        evaluate(average)

    train(model, after_epoch=validate)


@programs.sound
def statistics_are_measured_before_each_validation():
    model = classifier(nn.BatchNorm1d(24))
    train(model, after_epoch=lambda: [run_through(model, TRAINED), evaluate(model)])


@programs.fails(MODE, "evaluated in training mode")
def statistics_learn_from_held_out_samples():
    model = classifier(nn.BatchNorm1d(24))
    train(model, after_epoch=lambda: [run_through(model, HELD_OUT), evaluate(model)])


@programs.fails(MODE, "evaluated in training mode")
def the_training_set_is_scored_with_dropout():
    model = classifier(nn.Dropout())
    train(model, after_epoch=lambda: [run_through(model, TRAINED), evaluate(model)])


@programs.fails(MODE, "evaluated in training mode")
def nothing_is_ever_in_eval_mode():
    model = classifier(nn.BatchNorm1d(24))
    train(model, after_epoch=lambda: run_through(model, TRAINED))


def accumulate(used):
    """Train on so many of each epoch's 14 batches, in windows of 4."""
    model = classifier()
    optimizer = adam(model)
    loader = DataLoader(Subset(TRAINED, range(224)), 16, shuffle=True)
    for _ in range(6):
        optimizer.zero_grad()
        for index, (inputs, targets) in enumerate(loader):
            if index >= used:
                continue
            F.cross_entropy(model(inputs), targets).backward()
            if index % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()


@programs.sound
def a_short_last_window_is_skipped():
    accumulate(12)


@programs.notes("fetch/batches_used", "no step or forward pass took it")
def more_than_a_window_is_skipped():
    accumulate(8)


@pytest.mark.parametrize("limit", [3, 7, 9])
def test_a_stop_inside_a_window_that_was_fetched_at_once_loses_no_batch(limit, tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = classifier()

        def forward(self, inputs, labels):
            return {"loss": F.cross_entropy(self.network(inputs), labels)}

    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=8, gradient_accumulation_steps=4, use_cpu=True, report_to=[]
    )
    samples = [{"inputs": inputs, "labels": label} for inputs, label in TRAINED]
    with conformance.watch(quiet=True, max_updates=limit) as watch:
        transformers.Trainer(Model(), arguments, train_dataset=samples).train()
    assert watch.report.stopped
    assert "fetch/batches_used" in with_status(watch.report, "pass")


def test_a_cleared_window_is_not_said_to_be_applied():
    found, said = findings(accumulate, 14)
    assert found == {"effects/gradients_applied": "note"}
    assert "cleared before any update" in said
    assert "left over" not in said


def rewind(*, makes_an_optimizer):
    model = classifier()
    optimizer = adam(model)
    for _ in range(3):
        train(model, optimizer, epochs=2)
        for parameter in model.parameters():
            parameter.data = torch.randn_like(parameter) / 4
        if makes_an_optimizer:
            optimizer = adam(model)
        evaluate(model)


@programs.sound
def a_new_round_begins_with_other_weights():
    rewind(makes_an_optimizer=True)


@programs.notes("state/trained_weights", "training went on from those")
def one_run_goes_on_from_other_weights():
    rewind(makes_an_optimizer=False)


def with_a_replayed_batch(*, copies):
    model = classifier()
    optimizer = adam(model)

    def copy_and_clear():
        F.cross_entropy(model(X[:16]), Y[:16]).backward()
        kept = [parameter.grad.clone() for parameter in model.parameters()]
        optimizer.zero_grad()
        return kept

    def only_clear():
        F.cross_entropy(model(X[:16]), Y[:16]).backward()
        optimizer.zero_grad()
        return [parameter.grad for parameter in model.parameters()]

    for inputs, targets in DataLoader(TRAINED, 16):
        optimizer.zero_grad()
        (copy_and_clear if copies else only_clear)()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()


@programs.sound
def gradients_are_copied_out_before_they_are_cleared():
    with_a_replayed_batch(copies=True)


@programs.fails("effects/gradients_applied", "cleared before any update")
def gradients_are_cleared_before_anything_reads_them():
    with_a_replayed_batch(copies=False)


def step_towards_a_trained_copy(*, writes_each_time):
    model = classifier()
    outer = torch.optim.SGD(model.parameters(), 0.1)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for task in range(8):
        fast = copy.deepcopy(model)
        train(fast, torch.optim.SGD(fast.parameters(), 0.1), loader=[(X[:16], Y[:16])] * 5, epochs=1)
        if writes_each_time or not task:
            for slow, moved in zip(model.parameters(), fast.parameters(), strict=True):
                slow.grad.data.copy_(slow.data - moved.data)
        outer.step()


@programs.sound
def an_outer_gradient_is_written_by_hand():
    step_towards_a_trained_copy(writes_each_time=True)


@programs.fails("effects/gradients_applied_once", "an earlier step had applied")
def an_outer_gradient_is_written_only_once():
    step_towards_a_trained_copy(writes_each_time=False)


@programs.sound
def mixup_is_turned_off():
    train(loss=lambda scores, y: 1 * F.cross_entropy(scores, y) + 0 * F.cross_entropy(scores, y.flip(0)))


@pytest.mark.parametrize(
    ("options", "batch_size", "fails"),
    [
        (["--evaluate"], None, False),
        (["--resume", "last.pt", "--test-only"], None, False),
        (["--eval_only=False"], None, True),
        (["--eval-every", "5"], None, True),
        (["--evaluate"], 1024, True),
    ],
)
def test_an_idle_optimizer_is_excused_by_a_request_to_evaluate(options, batch_size, fails, monkeypatch):
    def program():
        model = classifier()
        optimizer = adam(model)
        if batch_size:
            train(model, optimizer, loader=DataLoader(TRAINED, batch_size, drop_last=True))
        evaluate(model)

    monkeypatch.setattr(sys, "argv", ["main.py", *options])
    assert findings(program)[0] == ({"outcome/work_done": "fail"} if fails else {})


def with_estimates_between_the_steps(*, switches):
    model = classifier(nn.Dropout(0.2))
    optimizer = adam(model)
    for step in range(48):
        if step % 16 == 0:
            model.train(not switches)
            with torch.no_grad():
                for start in range(256, 384, 32):
                    model(X[start : start + 32])
            model.train()
        optimizer.zero_grad()
        F.cross_entropy(model(X[:256]), Y[:256]).backward()
        optimizer.step()


@programs.sound
def estimates_in_eval_mode_from_before_the_first_step():
    with_estimates_between_the_steps(switches=True)


@programs.fails("effects/evaluation_mode")
def estimates_in_training_mode_from_before_the_first_step():
    with_estimates_between_the_steps(switches=False)


def beside_an_iterator_of(batch_size):
    model = classifier()
    optimizer = adam(model)
    others = iter(DataLoader(TRAINED, batch_size, shuffle=True))
    for _ in range(3):
        for (inputs, targets), (more, _) in zip(DataLoader(TRAINED, 16, shuffle=True), others, strict=False):
            optimizer.zero_grad()
            (F.cross_entropy(model(inputs), targets) + model(more).square().mean() / 100).backward()
            optimizer.step()


@programs.sound
def an_iterator_that_lasts_for_all_epochs():
    beside_an_iterator_of(4)


@programs.notes("effects/changes_take", "`others` is an iterator that one epoch uses up")
def an_iterator_that_runs_out_inside_zip():
    beside_an_iterator_of(16)


@programs.fails("effects/parameters_optimized", "epoch 2, step 32")
def a_head_that_is_replaced_as_an_epoch_begins():
    model = classifier()
    optimizer = adam(model)
    train(model, optimizer, epochs=2)
    model[2] = nn.Linear(24, 4)
    train(model, optimizer, epochs=2)


@pytest.mark.parametrize("name", programs)
def test_what_is_found(name):
    programs.judge(name)

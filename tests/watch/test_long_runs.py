"""Most steps of a long run are only timed. A mistake is still found at the step that first makes it."""

import pytest
import torch
from torch.optim import SGD, lr_scheduler

from conformance.watching.events import Backward
from conformance.watching.judgement import Judgement
from conformance.watching.measures.parameters import Census
from conformance.watching.sampling import FIRST_ROUNDS
from tests.watch.helpers import assert_finds, batches, calls, loss_of, network, step, watched, with_status
from tests.watch.test_plain_loops import evaluate, train

STEPS, LATE = 120, 101
USUAL = "zero backward step"


def act(model, optimizer, batch, actions):
    known = {
        "zero": optimizer.zero_grad,
        "backward": lambda: loss_of(model, batch).backward(),
        "step": optimizer.step,
        "eval": model.eval,
        "train": model.train,
        "evaluate": lambda: evaluate(model),
    }
    for action in actions.split():
        known[action]()


def run(late_actions):
    model = network()
    optimizer = SGD(model.parameters(), 0.01)
    for index, batch in enumerate(batches(2 * STEPS)):
        act(model, optimizer, batch, late_actions if index == LATE else USUAL)


@pytest.mark.parametrize(
    ("actions", "id", "at"),
    [
        ("backward step", "effects/gradients_applied_once", LATE),
        ("zero backward step step", "effects/gradients_applied_once", LATE + 1),
        ("zero backward zero step", "effects/gradients_applied", LATE),
        ("eval zero backward step train", "effects/training_mode", LATE),
        ("evaluate zero backward step", "effects/evaluation_mode", LATE),
        ("", "fetch/batches_used", LATE + 1),
    ],
)
def test_a_mistake_in_one_late_step_is_found_there(actions, id, at):
    watch = watched(run, actions)
    assert_finds(watch, id)
    assert f", epoch 0, step {at}: " in with_status(watch.report, "fail")[id]


def test_the_gradients_that_an_earlier_model_still_holds_hide_no_late_mistake():
    earlier = network()
    act(earlier, optimizer := SGD(earlier.parameters(), 0.01), next(iter(batches())), USUAL)
    assert_finds(watched(run, "zero backward zero step"), "effects/gradients_applied")
    assert optimizer.param_groups[0]["params"][0].grad is not None


@pytest.mark.parametrize("actions", ["zero backward backward step", "zero backward", f"eval evaluate train {USUAL}"])
def test_a_sound_change_in_one_late_step_is_no_mistake(actions):
    assert_finds(watched(run, actions))


def test_most_steps_are_timed_and_counted_but_not_examined(monkeypatch):
    def program():
        model = network()
        lr_scheduler.StepLR(optimizer := SGD(model.parameters(), 0.01), 1)
        train(model, optimizer, batches(2 * STEPS))

    def emit(judgement, event, emit=Judgement.emit):
        kinds.append(type(event))
        emit(judgement, event)

    kinds = []
    monkeypatch.setattr(Judgement, "emit", emit)
    watch = watched(program)
    assert FIRST_ROUNDS < kinds.count(Backward) < 2 * FIRST_ROUNDS
    assert calls(watch)["[Torch].backward"] == calls(watch)["[Optimizer]SGD.step"] == 2 * STEPS
    assert f"never stepped in {2 * STEPS} updates" in with_status(watch.report, "fail")["effects/scheduler_steps"]


def test_a_model_of_many_tensors_gets_few_looks_at_all_of_them(monkeypatch):
    def program():
        model = network()
        model.idle = torch.nn.Identity()
        model.idle.extra = torch.nn.ParameterList(torch.zeros(1) for _ in range(200))
        train(model, SGD(model.parameters(), 0.01), batches(STEPS))

    def emit(judgement, event, emit=Judgement.emit):
        if type(event) is Census:
            looked_at.append(event.updates)
        emit(judgement, event)

    looked_at = []
    monkeypatch.setattr(Judgement, "emit", emit)
    assert_finds(watched(program))
    assert looked_at == [0, 1, 4, 16, 41, 66, 91, 116]


def test_an_optimizer_that_stops_stepping_late_is_found():
    def program():
        model = network()
        optimizer = SGD(model.parameters(), 0.01)
        for index, batch in enumerate(batches(4 * STEPS)):
            act(model, optimizer, batch, USUAL if index < 2 * STEPS - 25 else "zero backward")

    assert_finds(watched(program), "effects/gradients_applied")


@pytest.mark.parametrize(("is_added", "ids"), [(True, []), (False, ["effects/parameters_optimized"])])
def test_a_part_that_is_thawed_in_the_last_epoch_needs_an_optimizer(is_added, ids):
    def program():
        model, loader = network(), batches()
        model[0].requires_grad_(False)
        optimizer = SGD(model[2].parameters(), 0.01)
        train(model, optimizer, loader, 10)
        model[0].requires_grad_(True)
        if is_added:
            optimizer.add_param_group({"params": model[0].parameters()})
        train(model, optimizer, loader, 1)

    assert_finds(watched(program), *ids)


def test_a_mode_that_is_assigned_after_many_epochs_is_found():
    def program():
        model, loader = network(), batches(4)
        optimizer = SGD(model.parameters(), 0.01)
        for epoch in range(22):
            for module in model.modules():
                module.training = epoch < 20
            for batch in loader:
                step(model, optimizer, batch)

    assert ", epoch 20, step 40: " in with_status(watched(program).report, "fail")["effects/training_mode"]


def test_dropout_that_is_turned_on_to_sample_predictions_gets_no_note():
    def program():
        model = network()
        train(model, SGD(model.parameters(), 0.01), batches())
        model.eval()[1].train()
        with torch.no_grad():
            for inputs, _ in batches(6):
                model(inputs), model(inputs), model(inputs)

    (result,) = [result for result in watched(program).report.results if result.id == "effects/evaluation_mode"]
    assert result.status == "pass"
    assert not result.has_note


def test_a_model_is_not_scanned_again_for_a_switch_that_changes_nothing():
    class Counted(torch.nn.Linear):
        scans = 0

        def parameters(self):
            self.scans += 1
            return super().parameters()

    def program(steps):
        model = Counted(3, 1)
        optimizer = SGD(model.parameters(), 0.01)
        for batch in batches(2 * steps):
            step(model.train(), optimizer, batch)
        scans.append(model.scans)

    scans = []
    watched(program, 5), watched(program, 50)
    assert scans[0] == scans[1]

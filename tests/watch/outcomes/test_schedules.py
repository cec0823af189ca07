"""A schedule against the length of its run, and across a resume."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from tests.watch.outcomes.helpers import (
    STEPS,
    TRAINED,
    Programs,
    adam,
    classifier,
    train,
)

programs = Programs()
FITS, RESUMED = "outcome/schedule_fits", "state/resumed_whole"
EPOCHS = 4
UPDATES = EPOCHS * STEPS


def scheduled(make, when, epochs=EPOCHS):
    model = classifier()
    optimizer = adam(model)
    train(model, optimizer, epochs=epochs, **{when: make(optimizer).step})


def resumed(make, *, saves=3, loads=3, when="after_step", catch_up=None, rate=0.01):
    """Train, and go on from a file with so many of the model, the optimizer and the scheduler."""

    def build(rate):
        model = classifier()
        optimizer = adam(model, rate)
        return model, optimizer, make(optimizer)

    parts = build(0.01)
    train(*parts[:2], epochs=2, **{when: parts[2].step})
    torch.save([part.state_dict() for part in parts[:saves]], "last.pt")
    parts = build(rate)
    for part, state in zip(parts[:loads], torch.load("last.pt"), strict=False):
        part.load_state_dict(state)
    if catch_up:
        catch_up(parts[2])
    train(*parts[:2], epochs=2, **{when: parts[2].step})


def linear(optimizer, length=UPDATES):
    return lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / length))


@programs.sound
def a_cosine_by_the_epoch():
    scheduled(partial(lr_scheduler.CosineAnnealingLR, T_max=EPOCHS), "after_epoch")


@programs.sound
def one_cycle_by_the_step():
    scheduled(partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=UPDATES), "after_step")


@programs.sound
def warm_restarts():
    scheduled(partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=5), "after_step")


@programs.sound
def a_triangular_cycle():
    scheduled(partial(lr_scheduler.CyclicLR, base_lr=1e-3, max_lr=1e-2, step_size_up=4), "after_step")


@programs.sound
def a_warm_up_and_then_a_cosine():
    def make(optimizer):
        parts = [lr_scheduler.LinearLR(optimizer, 0.01, total_iters=8), lr_scheduler.CosineAnnealingLR(optimizer, 56)]
        return lr_scheduler.SequentialLR(optimizer, parts, [8])

    scheduled(make, "after_step")


@programs.sound
def an_early_stop():
    scheduled(partial(lr_scheduler.CosineAnnealingLR, T_max=12), "after_epoch")


@programs.notes(FITS, "one for each epoch")
def an_early_stop_after_about_as_many_updates_as_it_has_epochs():
    scheduled(partial(lr_scheduler.CosineAnnealingLR, T_max=70), "after_epoch")


@programs.notes(FITS, "had done all its decay by this update")
def milestones_of_epochs_at_each_step():
    scheduled(partial(lr_scheduler.MultiStepLR, milestones=[2, 3]), "after_step")


@programs.fails(FITS, "sized for 4 steps, and made 64: one for each batch, in 4 epochs")
def a_cosine_of_epochs_at_each_step():
    scheduled(partial(lr_scheduler.CosineAnnealingLR, T_max=EPOCHS), "after_step")


@programs.fails(FITS, "sized for 64 steps, and made 4: one for each epoch")
def one_cycle_of_steps_at_each_epoch():
    scheduled(partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=UPDATES), "after_epoch")


@programs.fails(FITS, "step 8: the rate of Adam was 0 from this update on")
def a_decay_that_ends_early():
    scheduled(partial(linear, length=8), "after_step")


@programs.fails(FITS, "below 0")
def a_decay_that_goes_on_past_zero():
    scheduled(partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 - step / 60), "after_step")


@programs.notes(FITS, "under a thousandth")
def a_step_decay_of_epochs_at_each_step():
    scheduled(partial(lr_scheduler.StepLR, step_size=2), "after_step")


@programs.notes(FITS, "still rising after all")
def a_warm_up_longer_than_the_run():
    scheduled(partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: min(1, step / 500)), "after_step")


@programs.notes(FITS, "only ever jumped up")
def a_decay_with_the_wrong_sign():
    scheduled(partial(lr_scheduler.LambdaLR, lr_lambda=lambda epoch: 0.1 ** (3 - epoch)), "after_epoch")


@programs.notes("effects/gradients_applied", "up to 4 backward passes where most took 3")
def a_window_that_is_left_over_from_each_epoch():
    model = classifier()
    optimizer = adam(model)
    for _ in range(EPOCHS):
        for index, (inputs, targets) in enumerate(DataLoader(TRAINED, 16), 1):
            F.cross_entropy(model(inputs), targets).backward()
            if index % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()


@programs.sound
def a_whole_resume():
    resumed(linear)


@programs.sound
def a_whole_resume_by_the_epoch():
    resumed(partial(lr_scheduler.CosineAnnealingLR, T_max=EPOCHS), when="after_epoch")


@programs.sound
def a_decay_that_needs_no_state():
    resumed(partial(lr_scheduler.ExponentialLR, gamma=0.7), loads=2, when="after_epoch")


@programs.sound
def a_schedule_that_is_moved_on_by_hand():
    resumed(linear, saves=2, catch_up=lambda scheduler: setattr(scheduler, "last_epoch", 2 * STEPS))


@programs.sound
def fine_tuning_at_another_rate():
    resumed(partial(linear, length=2 * STEPS + 8), loads=1, rate=0.001)


@programs.fails(RESUMED, "LambdaLR began again at its first step: the rate went from 0.005")
def a_schedule_that_is_saved_and_not_loaded():
    resumed(linear, loads=2)


@programs.notes(RESUMED, "StepLR began again")
def a_schedule_that_is_not_saved():
    resumed(partial(lr_scheduler.StepLR, step_size=3), saves=2, when="after_epoch")


@programs.notes(RESUMED, "as its state was not saved")
def the_optimizer_is_not_saved():
    saved = None
    for _ in range(2):
        model = classifier()
        optimizer = adam(model)
        scheduler = linear(optimizer)
        for part, state in zip((model, scheduler), torch.load(saved) if saved else (), strict=False):
            part.load_state_dict(state)
        train(model, optimizer, epochs=2, after_step=scheduler.step)
        torch.save([model.state_dict(), scheduler.state_dict()], saved := "last.pt")


@programs.notes(RESUMED, "Adam began afresh though the file has its state")
def only_the_weights_are_loaded():
    resumed(partial(lr_scheduler.ExponentialLR, gamma=0.99), loads=1)


@programs.sound
def a_schedule_that_is_plotted_first():
    for warm_up in (4, 8):
        optimizer = adam(classifier())
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda step, warm_up=warm_up: min(1, (step + 1) / warm_up))
        for _ in range(24):
            optimizer.step()
            scheduler.step()
    del optimizer, scheduler
    train()


@programs.sound
def a_schedule_for_gradients_that_no_backward_pass_gives():
    model = classifier()
    optimizer = adam(model)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.99)
    for inputs, targets in DataLoader(TRAINED, 8, shuffle=True):
        gradients = torch.autograd.grad(F.cross_entropy(model(inputs), targets), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
        scheduler.step()


def with_a_new_scheduler_for_each_epoch(step_size):
    model = classifier()
    optimizer = adam(model)
    for _ in range(4):
        scheduler = lr_scheduler.StepLR(optimizer, step_size, 0.8)
        train(model, optimizer, epochs=1, after_epoch=scheduler.step)


@programs.notes("outcome/schedule_fits", "made anew for each of its 4 steps")
def a_scheduler_that_never_gets_to_its_milestone():
    with_a_new_scheduler_for_each_epoch(2)


@programs.sound
def new_schedulers_that_each_lower_the_rate():
    with_a_new_scheduler_for_each_epoch(1)


def with_a_rate_of_0_at_first(epochs_at_0, epochs):
    model = classifier()
    optimizer = adam(model)
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = 0.01 * (epoch >= epochs_at_0)
        train(model, optimizer, epochs=1)


@programs.notes("outcome/schedule_fits", "was 0 until this update")
def a_rate_that_leaves_0_late():
    with_a_rate_of_0_at_first(3, 4)


@programs.sound
def a_warm_up_by_the_epoch_in_a_short_run():
    with_a_rate_of_0_at_first(1, 2)


def with_a_warm_up_by_hand(factor_of, epochs=6):
    model = classifier()
    optimizer = adam(model)
    (group,) = optimizer.param_groups
    group["initial_lr"] = group["lr"]
    for epoch in range(epochs):
        group["lr"] = group["initial_lr"] * factor_of(epoch)
        train(model, optimizer, epochs=1)


@programs.notes("outcome/schedule_fits", "was still rising")
def a_warm_up_in_steps_that_moves_once_in_an_epoch():
    with_a_warm_up_by_hand(lambda epoch: (epoch + 1) / 20)


@programs.sound
def a_warm_up_by_the_epoch_that_ends():
    with_a_warm_up_by_hand(lambda epoch: min(1, (epoch + 1) / 4))


@programs.notes("outcome/schedule_fits", "stayed at 1e-06, far below the 0.01")
def a_warm_up_that_never_moves():
    with_a_warm_up_by_hand(lambda _: 1e-4, epochs=3)


@programs.sound
def the_first_epoch_of_a_warm_up():
    with_a_warm_up_by_hand(lambda _: 1e-4, epochs=1)


@pytest.mark.parametrize("name", programs)
def test_just_what_is_amiss_is_found(name):
    programs.judge(name)

"""Everyday idioms that meet the condition of a failure, and must not fail. Most stand beside the real mistake."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, Subset

from tests.watch.outcomes.helpers import (
    HELD_OUT,
    TRAINED,
    Programs,
    X,
    Y,
    adam,
    classifier,
    evaluate,
    shuffled,
    step,
    through_a_file,
    train,
)

programs = Programs()
MODE = "effects/evaluation_mode"


# Losses


@programs.sound
def a_loss_below_0_after_a_stage_of_cross_entropy():
    model = train().requires_grad_(False)
    change = torch.zeros(64, 12, requires_grad=True)
    optimizer = torch.optim.Adam([change], 0.02)
    for _ in range(40):
        step(optimizer, -model(X[:64] + change).softmax(1)[:, 0].mean() - 1)


@programs.sound
def a_table_of_distances_from_which_the_nearest_is_taken():
    def loss(scores, _):
        costs = F.mse_loss(scores[:, None].expand(16, 16, 4), X[None, :16, :4].expand(16, 16, 4), reduction="none")
        return costs.sum(2).min(1).values.mean()

    train(loss=loss)


@programs.notes("outcome/finite", "were restored")
def weights_that_are_rolled_back_and_get_a_new_optimizer():
    model = train(epochs=1)
    sound = copy.deepcopy(model.state_dict())
    train(model, loader=[(X[:16], Y[:16]), (X[:16] * torch.nan, Y[:16])], epochs=1)
    model.load_state_dict(sound)
    train(model)


@programs.sound
def the_norm_of_each_terms_gradients_is_logged():
    model = classifier()
    optimizer = adam(model)
    for inputs, targets in shuffled():
        scores = model(inputs)
        terms = F.cross_entropy(scores, targets), scores.square().mean() / 100
        for term in terms:
            optimizer.zero_grad()
            term.backward(retain_graph=True)
            nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
        step(optimizer, terms[0] + terms[1])


@programs.notes("outcome/targets")
def soft_targets_beside_hard_ones_that_are_all_ignored():
    def loss(scores, targets):
        soft = F.cross_entropy(scores, F.one_hot(targets, 4) * 0.9 + 0.025)
        return soft + F.cross_entropy(scores, torch.full_like(targets, -100), reduction="none").mean()

    train(loss=loss)


# Data


class ByDifficulty(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 256

    def __iter__(self):
        return iter(X[:256].norm(dim=1).argsort().tolist())


@programs.notes("fetch/epoch_told", "although it was told")
def a_curriculum_that_is_told_the_epoch():
    sampler = ByDifficulty()
    train(loader=DataLoader(TRAINED, 16, sampler=sampler), after_epoch=lambda: sampler.set_epoch(sampler.epoch + 1))


class Reversing(Sampler):
    def __init__(self, sampler):
        self.sampler = sampler

    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)

    def __len__(self):
        return len(self.sampler)

    def __iter__(self):
        return reversed(list(self.sampler))


@programs.sound
def a_wrapper_around_a_sampler_that_does_not_shuffle():
    train(loader=DataLoader(TRAINED, 16, sampler=Reversing(DistributedSampler(TRAINED, 1, 0, shuffle=False))))


@programs.fails("fetch/epoch_told")
def a_wrapper_around_a_sampler_that_is_never_told():
    train(loader=DataLoader(TRAINED, 16, sampler=Reversing(DistributedSampler(TRAINED, 1, 0))))


@programs.sound
def a_dry_run_before_the_only_epoch():
    loader = DataLoader(TRAINED, 16, sampler=DistributedSampler(TRAINED, 1, 0))
    model = classifier()
    optimizer = adam(model)
    inputs, targets = next(iter(loader))
    step(optimizer, F.cross_entropy(model(inputs), targets))
    train(model, optimizer, loader=loader, epochs=1)


class Repeating(Sampler):
    indices = (*range(16, 256), *range(16, 256, 8))

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(random.sample(self.indices, len(self)))


@programs.notes("fetch/samples_once")
def rare_samples_are_repeated_and_empty_ones_left_out():
    train(loader=DataLoader(TRAINED, 16, sampler=Repeating()))


class Drawn(Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, _):
        return (inputs := torch.randn(12)), inputs[:4] * 2


@programs.notes("fetch/samples_once", "started anew")
def each_step_restarts_a_loader_that_draws_its_points():
    loader = DataLoader(Drawn(), 16)
    train(loader=(next(iter(loader)) for _ in range(20)), loss=F.mse_loss, epochs=1)


class Isolated:
    def __enter__(self):
        self.state = torch.get_rng_state()

    def __exit__(self, *_):
        torch.set_rng_state(self.state)


@programs.sound
def a_class_puts_the_generator_back_after_a_fixed_draw():
    def draw():
        with Isolated():
            torch.manual_seed(0)
            torch.randn(4)

    train(classifier(nn.Dropout(0.2)), after_step=draw)


@programs.notes("fetch/batches_used")
def batches_that_the_loop_filters():
    model = classifier()
    optimizer = adam(model)
    for inputs, targets in DataLoader(TRAINED, 4):
        if not (targets == 0).any():
            continue
        step(optimizer, F.cross_entropy(model(inputs), targets))


@programs.notes("fetch/samples_once")
def a_list_of_oversampled_indices():
    train(loader=DataLoader(TRAINED, 16, sampler=[*range(208), *range(40)]))


class Padded(Sampler):
    def __len__(self):
        return 240

    def __iter__(self):
        indices = torch.randperm(232).tolist()
        return iter(indices + indices[:8])


@programs.notes("fetch/samples_once", "reached only 232")
def a_split_that_is_padded_to_whole_batches():
    train(loader=DataLoader(TRAINED, 16, sampler=Padded()))


class MadeUp(Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, _):
        return TRAINED[random.randrange(256)]


@programs.sound
def each_step_restarts_a_loader_that_makes_up_its_samples():
    loader = DataLoader(MadeUp(), 16)
    train(loader=(next(iter(loader)) for _ in range(20)), epochs=1)


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield from (TRAINED[index] for index in torch.randperm(64).tolist())


@programs.notes("fetch/samples_once")
def workers_that_each_shuffle_an_endless_stream():
    # With what it fetches ahead, no worker gets beyond its first shuffle.
    train(loader=itertools.islice(DataLoader(Endless(), 8, num_workers=2), 12), epochs=1)


@programs.sound
def trials_that_begin_from_one_state_and_seed():
    model = classifier()
    optimizer = adam(model)
    loader = shuffled()
    states = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    for _ in range(3):
        torch.manual_seed(0)
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
        train(model, optimizer, loader=loader, epochs=1)


# Schedules and saved state


@programs.notes("effects/scheduler_steps")
def a_scheduler_that_steps_every_fifth_epoch():
    model = classifier()
    optimizer = adam(model)
    seldom = lr_scheduler.ExponentialLR(optimizer, 0.5)
    for epoch in range(3):
        train(model, optimizer, epochs=1)
        if epoch % 5 == 4:
            seldom.step()


@programs.fails("effects/scheduler_steps")
def a_scheduler_that_is_not_handed_to_the_loop():
    def run(model, optimizer, unlucky=None):
        for _ in range(3):
            train(model, optimizer, epochs=1)
            if unlucky is not None:
                unlucky.step()

    model = classifier()
    optimizer = adam(model)
    unlucky = lr_scheduler.ExponentialLR(optimizer, 0.5)
    run(model, optimizer)
    assert unlucky.last_epoch == 0


@programs.notes("effects/scheduler_steps", "has replaced")
def the_scheduler_is_left_behind_when_sgd_takes_over():
    model = classifier()
    optimizer = adam(model)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
    train(model, optimizer, after_epoch=scheduler.step)
    train(model, torch.optim.SGD(model.parameters(), 0.01), after_epoch=scheduler.step)


def with_two_schedulers():
    model = classifier()
    optimizer = adam(model)
    decay = lr_scheduler.CosineAnnealingLR(optimizer, 6)
    return model, optimizer, lr_scheduler.LambdaLR(optimizer, lambda epoch: min(1, (epoch + 1) / 3)), decay


@programs.notes("effects/scheduler_steps", "never stepped")
def a_resume_before_the_second_schedulers_turn():
    parts = with_two_schedulers()
    train(*parts[:2], after_epoch=parts[2].step, epochs=4)
    states = through_a_file([part.state_dict() for part in parts])
    parts = with_two_schedulers()
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    train(*parts[:2], after_epoch=parts[3].step, epochs=4)


@programs.notes("state/resumed_whole")
def a_new_phase_with_another_kind_of_scheduler():
    model = classifier()
    optimizer = adam(model)
    warm_up = lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 8))
    train(model, optimizer, after_step=warm_up.step)
    states = through_a_file([part.state_dict() for part in (model, optimizer, warm_up)])
    optimizer = adam(model)
    model.load_state_dict(states[0])
    optimizer.load_state_dict(states[1])
    train(model, optimizer, after_step=lr_scheduler.LinearLR(optimizer, 1.0, 0.1, 48).step)


def restart_a_cosine_after(epochs):
    model = classifier()
    optimizer = adam(model)
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, 4, 1e-4)
    train(model, optimizer, after_epoch=cosine.step, epochs=epochs)
    states = through_a_file([part.state_dict() for part in (model, optimizer, cosine)])
    optimizer = adam(model)
    model.load_state_dict(states[0])
    optimizer.load_state_dict(states[1])
    optimizer.param_groups[0]["lr"] = 0.01
    train(model, optimizer, after_epoch=lr_scheduler.CosineAnnealingLR(optimizer, 4, 1e-4).step, epochs=4)


@programs.notes("state/resumed_whole")
def a_second_cycle_after_a_whole_one():
    restart_a_cosine_after(4)


@programs.fails("state/resumed_whole")
def a_cycle_that_begins_again_before_its_end():
    restart_a_cosine_after(3)


@programs.sound
def an_untrained_baseline_whose_normalization_begins_at_random():
    model = train(classifier(nn.BatchNorm1d(24)))
    baseline = nn.Sequential(nn.Linear(12, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 4))
    nn.init.normal_(baseline[1].weight, 1, 0.02)
    evaluate(baseline)
    evaluate(model)


@programs.notes("outcome/schedule_fits", "below 0")
def a_multiplier_ascends_by_a_negative_rate():
    model = classifier()
    multiplier = nn.Parameter(torch.tensor(0.1))
    ascent = torch.optim.SGD([multiplier], 0.001)
    ascent.param_groups[0]["lr"] *= -1

    def loss(scores, targets):
        ascent.zero_grad()
        return F.cross_entropy(scores, targets) + multiplier * (scores.square().mean() - 1)

    train(model, loss=loss, after_step=ascent.step)


@programs.sound
def one_state_is_offered_to_each_part():
    body = nn.Sequential(nn.Linear(12, 24), nn.ReLU())
    head = nn.Linear(24, 4)
    state = through_a_file(body.state_dict())
    for part in (head, body):
        part.load_state_dict(state, strict=False)
    train(nn.Sequential(body, head))


@programs.notes("effects/parameters_optimized")
def only_the_head_of_a_copy_is_fine_tuned():
    model = copy.deepcopy(train(epochs=1))
    train(model, adam(model[2]))


# Modes


class Scaled(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.temperature = nn.Parameter(torch.ones(1))

    def forward(self, inputs):
        return self.model(inputs) / self.temperature


def in_eval_mode(wrapper):
    optimizer = adam(wrapper.eval())
    for inputs, targets in shuffled():
        step(optimizer, F.cross_entropy(wrapper(inputs), targets))


@programs.sound
def a_temperature_around_a_frozen_model():
    in_eval_mode(Scaled(classifier(nn.Dropout(0.2)).requires_grad_(False)))


@programs.fails("effects/training_mode")
def a_temperature_around_a_model_that_learns_too():
    in_eval_mode(Scaled(classifier(nn.Dropout(0.2))))


@programs.notes(MODE)
def self_conditioning_in_half_of_the_steps():
    model = classifier(nn.Dropout(0.2))
    optimizer = adam(model)
    for index in range(48):
        guess = 0
        if index % 6 > 2:
            with torch.no_grad():
                guess = model(X[:64]).mean()
        step(optimizer, F.cross_entropy(model(X[:64] + guess), Y[:64]))


@programs.notes(MODE)
def a_meta_validation_that_adapts_to_each_task():
    model = train(classifier(nn.BatchNorm1d(24)), epochs=1)
    for inputs, targets in DataLoader(HELD_OUT, 32):
        torch.autograd.grad(F.cross_entropy(model(inputs[:16]), targets[:16]), list(model.parameters()))
        model(inputs[16:])


def run_through(model, loader):
    model.train()
    with torch.no_grad():
        for inputs, _ in loader:
            model(inputs)


@programs.sound
def a_pass_over_the_training_set_before_training():
    model = classifier(nn.BatchNorm1d(24))
    run_through(model, loader := shuffled())
    train(model, loader=loader)


@programs.fails(MODE)
def a_pass_over_the_held_out_set_before_training():
    model = classifier(nn.BatchNorm1d(24))
    run_through(model, DataLoader(HELD_OUT, 32))
    train(model)


@programs.sound
def statistics_are_calibrated_on_a_set_of_their_own():
    model = classifier(nn.BatchNorm1d(24))
    calibration = DataLoader(Subset(TRAINED, range(128)), 32)
    train(model, after_epoch=lambda: (run_through(model, calibration), evaluate(model)))


@programs.fails(MODE)
def a_validation_that_calls_train_for_eval():
    model = classifier(nn.BatchNorm1d(24))
    loader = DataLoader(HELD_OUT, 32)
    train(model, after_epoch=lambda: run_through(model, loader))


@pytest.mark.parametrize("name", programs)
def test_what_is_found(name):
    programs.judge(name)

"""Loops that lose batches, draws or gradients, and rates that do not fit them."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

from conformance.watching.gauges.generators import before_first_fetch
from tests.watch.outcomes.helpers import TRAINED, Programs, X, Y, adam, classifier, evaluate, findings, train

programs = Programs()
SCHEDULE, ORDER, HELD_OUT = "outcome/schedule_fits", "samples/order", "samples/held_out"


def scheduled(factor, rate=0.01):
    model = classifier()
    optimizer = adam(model, rate)
    train(model, optimizer, after_step=LambdaLR(optimizer, factor).step)


def cosine(share):
    return (1 + math.cos(math.pi * share)) / 2


@programs.notes(SCHEDULE, "its cosine's fall", "step 12")
def cosine_runs_past_its_end():
    scheduled(lambda step: cosine(step / 12))


@programs.sound
def cosine_restarts():
    scheduled(lambda step: cosine(step % 12 / 12))


@programs.sound
def triangles():
    scheduled(lambda step: abs(step % 24 / 12 - 1))


@programs.sound
def waves_from_below():
    scheduled(lambda step: 1 - cosine(step / 12))


@programs.notes(SCHEDULE, "the square of the 0.001")
def returns_the_rate_for_a_factor():
    scheduled(lambda step: 0.001 * (1 - step / 100), 0.001)


def clipped(clip, limit):
    model = classifier()
    train(model, before_step=lambda: clip(model.parameters(), limit), epochs=2)


@programs.fails("outcome/clipping", "turns them round")
def clips_to_minus_one():
    clipped(nn.utils.clip_grad_norm_, -1)


@programs.notes("outcome/clipping", "their signs")
def clips_all_values():
    clipped(nn.utils.clip_grad_value_, 1e-6)


@programs.sound
def clips_some_values():
    clipped(nn.utils.clip_grad_value_, 0.05)


def gan(*, clears_between):
    maker, critic = nn.Linear(12, 12), nn.Linear(12, 1)
    for_maker, for_critic = adam(maker), adam(critic)
    for real in X.split(48):
        for_maker.zero_grad()
        for_critic.zero_grad()
        made = maker(torch.randn_like(real))
        F.softplus(-critic(made)).mean().backward()
        for_maker.step()
        if clears_between:
            for_critic.zero_grad()
        (F.softplus(-critic(real)) + F.softplus(critic(made.detach()))).mean().backward()
        for_critic.step()


@programs.notes("effects/gradients_applied_once", "another optimizer's loss")
def critic_takes_the_makers_gradients():
    gan(clears_between=False)


@programs.sound
def critic_is_cleared():
    gan(clears_between=True)


def test_a_zeroing_that_cannot_be_seen_fails_nothing():
    def program():
        maker, critic = nn.Linear(12, 12), nn.Linear(12, 1)
        for_maker, for_critic = adam(maker), adam(critic)
        for real in X.split(48):
            for_critic.zero_grad()
            (critic(maker(real)) - critic(real)).mean().backward()
            for_critic.step()
            for parameter in maker.parameters():
                parameter.grad.data.zero_()
            (-critic(maker(real))).mean().backward()
            for_maker.step()

    found, said = findings(program)
    assert "fail" not in found.values(), said


def once_an_epoch(combine):
    model = classifier()
    optimizer = adam(model)
    for _ in range(3):
        losses = [F.cross_entropy(model(inputs), targets) for inputs, targets in DataLoader(TRAINED, 64)]
        optimizer.zero_grad()
        combine(losses).backward()
        optimizer.step()


@programs.notes("effects/gradients_applied", "the last of its 4 batches")
def steps_after_the_loop():
    once_an_epoch(lambda losses: losses[-1])


@programs.sound
def adds_up_an_epoch():
    once_an_epoch(sum)


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(12, 4)
        self.temperature = torch.ones(4, requires_grad=True)

    def forward(self, inputs):
        return super().forward(inputs) * self.temperature


@programs.notes("effects/parameters_optimized", "Tempered.temperature")
def keeps_a_plain_tensor():
    train(Tempered(), epochs=1)


@programs.sound
def optimizes_a_plain_tensor():
    model = Tempered()
    train(model, torch.optim.Adam([*model.parameters(), model.temperature]), epochs=1)


@programs.notes("effects/changes_take", "`batches` is an iterator")
def enumerates_once():
    model = classifier()
    optimizer = adam(model)
    batches = enumerate(DataLoader(TRAINED, 64))
    for _ in range(2):
        for _, (inputs, targets) in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()


@programs.notes(ORDER, "`itertools.cycle` keeps")
def cycles_a_shuffle():
    train(loader=itertools.islice(itertools.cycle(DataLoader(TRAINED, 64, shuffle=True)), 12), epochs=1)


@programs.sound
def cycles_a_fixed_order():
    train(loader=itertools.islice(itertools.cycle(DataLoader(TRAINED, 64)), 12), epochs=1)


@programs.notes(ORDER, "only one class")
def slices_sorted_samples():
    train(loader=[(X[rows], Y[rows]) for rows in Y.argsort().split(8)], epochs=1)


class Augmented(Dataset):
    def __len__(self):
        return 128

    def __getitem__(self, index):
        return X[index] + random.random() / 10, Y[index]


@programs.notes("samples/random_draws", "from Python's `random` as in the last epoch")
def seeds_after_each_epoch():
    train(loader=DataLoader(Augmented(), 16, shuffle=True), after_epoch=lambda: random.seed(0))


@programs.sound
def seeds_what_training_does_not_use():
    train(loader=DataLoader(Augmented(), 16, shuffle=True), after_epoch=lambda: np.random.seed(0))


def split_at(first_held_out):
    whole = Augmented()
    model = train(loader=DataLoader(whole, 16, sampler=SubsetRandomSampler(torch.arange(96))), epochs=1)
    val_set = Subset(whole, range(first_held_out, 128))
    evaluate(model, DataLoader(val_set, 32))


@programs.notes(HELD_OUT, "32 of the 64 samples")
def subsets_overlap_behind_an_augmentation():
    split_at(64)


@programs.sound
def subsets_are_apart():
    split_at(96)


@programs.sound
def flags_are_equal_by_chance():
    flags = torch.randint(2, (640, 12), generator=torch.Generator().manual_seed(0)).float()
    flags[:, 10:] = 0
    labels = flags[:, :3].sum(1).long()
    model = train(loader=DataLoader(TensorDataset(flags[:512], labels[:512]), 64, shuffle=True), epochs=1)
    val_loader = DataLoader(TensorDataset(flags[512:], labels[512:]), 64)
    evaluate(model, val_loader)


def with_dropout_on(passes=1, calls=1):
    model = classifier(nn.Dropout())
    pool = DataLoader(TensorDataset(X[256:]), 32)

    def predict():
        model.train()
        with torch.no_grad():
            for _ in range(passes):
                for (inputs,) in pool:
                    torch.stack([model(inputs) for _ in range(calls)])

    train(model, epochs=2, after_epoch=predict)


@programs.fails("effects/evaluation_mode", "in training mode")
def evaluates_with_dropout():
    with_dropout_on()


@programs.sound
def samples_whole_passes():
    with_dropout_on(passes=4)


@programs.sound
def samples_each_batch():
    with_dropout_on(calls=4)


@pytest.mark.parametrize("name", programs)
def test_program(name):
    programs.judge(name)


def test_a_generator_is_found_in_a_closure():
    hidden = np.random.default_rng(0)

    def augment():
        return hidden.random()

    used = before_first_fetch([augment])
    augment()
    assert [name for name, *_ in used()] == ["the generator `hidden`"]

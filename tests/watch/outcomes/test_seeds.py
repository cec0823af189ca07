"""Seeding inside the training loop."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.watch.outcomes.helpers import Programs, X, Y, adam, classifier, evaluate, train

programs = Programs()
DRAWS = "samples/random_draws"


def steps(model, batch, count=20):
    optimizer = adam(model)
    for step in range(count):
        inputs, targets = batch(step)
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()


def seeded(seed, noise=0.0):
    def batch(step):
        torch.manual_seed(seed(step))
        return X + noise * torch.randn_like(X) if noise else X, Y

    return batch


@programs.fails(DRAWS, "got the seed 7 in each of 8 steps", "Sequential drops the same values")
def one_mask_for_all_steps():
    steps(classifier(nn.Dropout(0.2)), seeded(lambda _: 7))


@programs.notes(DRAWS, "each step draws the same numbers")
def one_noise_for_all_steps():
    steps(classifier(), seeded(lambda _: 7, noise=0.1))


@programs.fails(DRAWS, "drops the same values")
def the_seed_has_the_epoch_and_not_the_step():
    steps(classifier(nn.Dropout(0.2)), seeded(lambda step: step // 12), count=30)


@programs.notes(DRAWS, "NumPy's global generator got the seed 7")
def numpy_picks_one_batch_for_all_steps():
    def batch(_):
        np.random.seed(7)
        torch.manual_seed(7)
        rows = np.random.randint(len(X), size=16)
        return X[rows], Y[rows]

    steps(classifier(), batch)


@programs.sound
def seeding_by_the_step():
    steps(classifier(nn.Dropout(0.2)), seeded(lambda step: step))


@programs.sound
def seeding_with_nothing_to_draw():
    steps(classifier(), seeded(lambda _: 7))


@programs.sound
def two_views_with_one_seed_in_each_step():
    def batch(step):
        return torch.cat([seeded(lambda _: step, noise=0.1)(step)[0] for _ in range(2)]), Y.repeat(2)

    steps(classifier(nn.Dropout(0.2)), batch)


@programs.sound
def a_fixed_pattern_from_a_fork_of_the_generator():
    def batch(step):
        with torch.random.fork_rng():
            return seeded(lambda _: 0, noise=0.1)(step)

    steps(classifier(nn.Dropout(0.2)), batch)


@programs.sound
def one_step_of_each_of_many_models():
    for _ in range(12):
        steps(classifier(nn.Dropout(0.2)), lambda _: (X, Y), count=1)


@programs.sound
def seeding_by_the_epoch_before_each_evaluation():
    def validate():
        torch.manual_seed(next(epochs))
        evaluate(model)

    epochs = itertools.count()
    model = classifier(nn.Dropout(0.2))
    train(model, after_epoch=validate)


@pytest.mark.parametrize("name", programs)
def test_just_what_is_amiss_is_found(name):
    programs.judge(name)

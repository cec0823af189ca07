"""Models that give probabilities with no softmax at the end of their graph."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.watch.outcomes.helpers import Programs, classifier, train

programs = Programs()
INPUTS = "outcome/loss_inputs"


class Ending(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.body = classifier()
        self.end = end

    def forward(self, inputs):
        return self.end(self.body(inputs))


def compiled(end):
    torch.compiler.reset()
    return torch.compile(Ending(end), backend="aot_eager")


def by_hand(scores):
    return scores.exp() / scores.exp().sum(1, keepdim=True)


def mixed(scores):
    return (scores.softmax(1) + (2 * scores).softmax(1)) / 2


@programs.fails(INPUTS, "probabilities that add up to 1")
def a_compiled_model_ends_in_a_softmax():
    train(compiled(nn.Softmax(1)), epochs=1)


@programs.fails(INPUTS, "not their logarithms")
def its_probabilities_go_to_nll_loss():
    train(compiled(nn.Softmax(1)), loss=F.nll_loss, epochs=1)


@programs.sound
def a_compiled_model_gives_scores():
    train(compiled(nn.Identity()), epochs=1)


@programs.sound
def the_loss_takes_the_logarithm_of_compiled_probabilities():
    train(compiled(nn.Softmax(1)), loss=lambda shares, targets: F.nll_loss(shares.log(), targets), epochs=1)


@programs.sound
def a_compiled_model_gives_probabilities_beside_its_scores():
    model = compiled(lambda scores: (scores.softmax(1), scores))
    train(model, loss=lambda both, targets: F.cross_entropy(both[1], targets), epochs=1)


@programs.fails(INPUTS, "probabilities that add up to 1")
def the_softmax_is_written_by_hand():
    train(Ending(by_hand), epochs=1)


@programs.fails(INPUTS, "probabilities that add up to 1")
def two_softmaxes_are_averaged_and_some_rows_are_scored():
    train(Ending(mixed), loss=lambda shares, targets: F.cross_entropy(shares[:8], targets[:8]), epochs=1)


@programs.sound
def the_mixture_is_turned_into_logarithms():
    train(Ending(lambda scores: mixed(scores).log()), epochs=1)


@programs.sound
def a_head_begins_with_equal_scores_that_add_up_to_1():
    model = classifier()
    nn.init.zeros_(model[-1].weight)
    nn.init.constant_(model[-1].bias, 1 / 4)
    train(model, epochs=1)


@pytest.mark.parametrize("name", programs)
def test_what_is_found(name):
    programs.judge(name)

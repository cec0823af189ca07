"""The ranges and the axes of the values in a loss's graph."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.watch.outcomes.helpers import findings, train

INPUTS, AXES = "outcome/loss_inputs", "outcome/axes"


def one_hot(y):
    return F.one_hot(y, 4).float()


def dice(p, t):
    return 1 - (2 * (p * t).sum() + 1) / (p.sum() + t.sum() + 1)


def ctc(scores):
    return F.ctc_loss(scores, torch.ones(2, 1, dtype=torch.long), [8, 8], [1, 1])


def divergence(s, targets, **options):
    return F.kl_div(s.log_softmax(1), targets, reduction="batchmean", **options)


def cosines(s):
    return F.normalize(s) @ F.normalize(s + 1).T


def attended(mix):
    """Return a loss on what `mix` makes of two rows of two heads with four positions."""
    return lambda s, y: F.cross_entropy(mix(s.view(2, 2, 4, 4)).reshape(16, 4), y)


def pooled(axis):
    return lambda s, y: F.cross_entropy((s[:, :3, None].softmax(axis) * s[:, None]).sum(1), y)


SOUND = {
    "the logarithm of a mixture": lambda s, y: F.nll_loss(((s.softmax(1) + (2 * s).softmax(1)) / 2).log(), y),
    "capped scores": lambda s, y: F.cross_entropy(30 * (s / 30).tanh(), y),
    "a temperature": lambda s, y: F.cross_entropy(cosines(s) / 0.07, torch.arange(16)),
    "targets in reach": lambda s, y: F.mse_loss(s[:, 0].sigmoid() * 3, y.float()) + (s.tanh() - 0.5).abs().mean(),
    "signs": lambda s, y: F.soft_margin_loss(s, one_hot(y) * 2 - 1) + F.hinge_embedding_loss(s, one_hot(y) * 2 - 1),
    "only ones": lambda s, y: F.margin_ranking_loss(s[:, 0], s[:, 1], torch.ones(16), margin=1),
    "a transcript": lambda s, y: ctc(s.view(2, 8, 4).log_softmax(2).transpose(0, 1)),
    "Dice on probabilities": lambda s, y: dice(s.sigmoid(), one_hot(y)),
    "log targets": lambda s, y: divergence(s, one_hot(y).log_softmax(1), log_target=True),
    "attention": attended(lambda h: F.dropout((h @ h.mT / 2).softmax(-1), 0.1) @ h),
    "attention by columns": attended(lambda h: h @ (h.mT @ h).softmax(-2)),
    "heads last": attended(lambda h: torch.einsum("bijh,bhjd->bhid", (h @ h.mT).permute(0, 2, 3, 1).softmax(2), h)),
    "slots": attended(lambda h: ((a := (h @ h.mT).softmax(-2)) / a.sum(-1, keepdim=True)) @ h),
    "clusters": attended(lambda h: h.softmax(-1).mT @ h),
    "pooling": pooled(1),
}
AMISS = {
    "a softmax for scores": (INPUTS, "note", lambda s, y: F.cross_entropy((s.softmax(1) + s.softmax(1)) / 2, y)),
    "result of a softmax for": (INPUTS, "note", lambda s, y: F.cross_entropy(s.exp() / s.exp().sum(1, True), y)),
    "without a temperature": (INPUTS, "note", lambda s, y: F.cross_entropy(cosines(s), torch.arange(16))),
    "by another softmax": (
        INPUTS,
        "note",
        lambda s, y: -torch.distributions.Categorical(logits=s.softmax(1)).log_prob(y).mean(),
    ),
    "a sigmoid for logits": (
        INPUTS,
        "fail",
        lambda s, y: F.binary_cross_entropy_with_logits(s.sigmoid()[:, 0], (y > 1).float()),
    ),
    "second argument": (INPUTS, "fail", lambda s, y: F.cross_entropy(one_hot(y), s)),
    "its range of 0 to 1": (INPUTS, "note", lambda s, y: F.mse_loss(s[:, 0].sigmoid(), y * 80.0)),
    "its range of -1 to 1": (INPUTS, "note", lambda s, y: F.l1_loss(s[:, 0].tanh(), y * 80.0)),
    "come from a ReLU": (INPUTS, "note", lambda s, y: F.mse_loss(s.relu(), one_hot(y) * 3 - 1)),
    "targets of 1 and -1": (INPUTS, "note", lambda s, y: F.soft_margin_loss(s, one_hot(y))),
    "and was given 0": (INPUTS, "note", lambda s, y: F.cosine_embedding_loss(s[:, :2], s[:, 2:], y % 2)),
    "as a negative": (INPUTS, "note", lambda s, y: F.margin_ranking_loss(s[:, 0], s[:, 1], y % 2.0, margin=1)),
    "`ctc_loss` was given no": (INPUTS, "fail", lambda s, y: ctc(s.view(8, 2, 4))),
    "Dice or Jaccard": (INPUTS, "note", lambda s, y: dice(s, one_hot(y))),
    "`kl_div` takes its targets": (INPUTS, "note", lambda s, y: divergence(s, one_hot(y) * 5 + 1)),
    "`log_target=True`": (INPUTS, "note", lambda s, y: divergence(s, one_hot(y).softmax(1), log_target=True)),
    "not that of the 4 classes": (AXES, "fail", lambda s, y: ctc(s.view(8, 2, 4).log_softmax(0))),
    "axis 1 of (2, 2, 4, 4)": (AXES, "note", attended(lambda h: (h @ h.mT / 2).softmax(1) @ h)),
    "axis 2 of (2, 2, 4, 4)": (AXES, "note", attended(lambda h: F.dropout((h @ h.mT).softmax(2), 0.1) @ h)),
    "that of the samples": (AXES, "note", pooled(0)),
    "axis 0 of (16, 4)": (AXES, "note", lambda s, y: -(one_hot(y) * s.log_softmax(0)).sum(1).mean()),
    "every other sample's": (
        AXES,
        "note",
        lambda s, y: -(y % 2 * F.logsigmoid(s[:, :1]) + (1 - y % 2) * F.logsigmoid(-s[:, :1])).mean(),
    ),
}


def one_epoch(loss):
    torch.manual_seed(0)
    train(nn.Linear(12, 4), loss=loss, epochs=1)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_loss_gets_no_finding(name):
    found, said = findings(one_epoch, SOUND[name])
    assert not found, said


@pytest.mark.parametrize("words", AMISS)
def test_values_of_the_wrong_kind_are_named(words):
    check, status, loss = AMISS[words]
    found, said = findings(one_epoch, loss)
    assert found == {check: status}, said
    assert words in said

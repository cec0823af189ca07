"""What a loss was given, by its graph."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.watch.helpers import watched
from tests.watch.outcomes.helpers import (
    Programs,
    X,
    Y,
    classifier,
    findings,
    train,
)

programs = Programs()
INPUTS, AXES = "outcome/loss_inputs", "outcome/axes"
LOGITS = F.binary_cross_entropy_with_logits


def one_hot(y):
    return F.one_hot(y, 4).float()


def column(scores):
    return scores[:, :1]


SOUND = {
    "log_softmax and nll_loss": lambda s, y: F.nll_loss(s.log_softmax(1), y),
    "log_softmax twice": lambda s, y: F.cross_entropy(s.log_softmax(-1), y),
    "the logarithm of a softmax": lambda s, y: F.nll_loss((s.softmax(1) + 1e-8).log(), y),
    "a cross-entropy by hand": lambda s, y: F.nll_loss(s, y) + s.logsumexp(1).mean(),
    "a focal loss": lambda s, y: F.nll_loss((1 - s.softmax(1)) ** 2 * s.log_softmax(1), y),
    "smoothing": lambda s, y: F.cross_entropy(s, y, label_smoothing=0.1),
    "probabilities as targets": lambda s, y: F.cross_entropy(s, one_hot(y) * 0.9 + 0.025),
    "positions": lambda s, y: F.nll_loss(s.view(2, 8, 4).log_softmax(2).transpose(1, 2), y.view(2, 8)),
    "flattened positions": lambda s, y: F.nll_loss(s.view(2, 8, 4).log_softmax(-1).view(-1, 4), y),
    "both directions of a square": lambda s, y: F.cross_entropy((s @ s.T).T, torch.arange(16)),
    "logits": lambda s, y: LOGITS(s, one_hot(y)),
    "masked targets": lambda s, y: (LOGITS(s, t := one_hot(y) * 2 - 1, reduction="none") * (t >= 0)).mean(),
    "a divergence": lambda s, y: F.kl_div(s.log_softmax(1), one_hot(y), reduction="batchmean"),
    "a policy gradient": lambda s, y: -(s.log_softmax(1) * (one_hot(y) * 3 - 0.5)).sum() / 16,
    "a column for a column": lambda s, y: F.mse_loss(column(s), y[:, None].float()),
    "pairs": lambda s, y: (s[:, 0].unsqueeze(1) - s[:, 0]).square().mean(),
    "a square along its columns": lambda s, y: F.nll_loss((s @ s.T).log_softmax(0), torch.arange(16)),
    "noisy labels": lambda s, y: LOGITS(s, one_hot(y) * 1.2),
    "a listwise loss": lambda s, y: -(s[:, 0].log_softmax(0) * y).sum(),
    "a Dice loss": lambda s, y: 1 - (s.softmax(1) * one_hot(y)).sum() / 16,
}
AMISS = {
    "raw scores": (INPUTS, "fail", F.nll_loss),
    "was given probabilities": (INPUTS, "fail", lambda s, y: F.nll_loss(s.softmax(1), y) / 4),
    "another softmax": (INPUTS, "fail", lambda s, y: F.cross_entropy(s.view(2, 8, 4).softmax(2).view(-1, 4), y)),
    "result of a softmax": (INPUTS, "fail", lambda s, y: F.cross_entropy(s.softmax(1), one_hot(y))),
    "result of a sigmoid for logits": (INPUTS, "fail", lambda s, y: LOGITS(s.sigmoid(), one_hot(y))),
    "targets outside 0 to 1": (INPUTS, "fail", lambda s, y: LOGITS(s, one_hot(y) * 2 - 1)),
    "these are outside 0 to 1": (INPUTS, "note", lambda s, y: F.cross_entropy(s, one_hot(y) * 255)),
    "is below 0": (INPUTS, "fail", lambda s, y: F.nll_loss(s.sigmoid(), y)),
    "never below 0.5": (INPUTS, "fail", lambda s, y: F.binary_cross_entropy(s.sigmoid().sigmoid(), one_hot(y))),
    "takes another": (INPUTS, "fail", lambda s, y: F.cross_entropy(s.view(8, 2, 4).softmax(2)[:, -1], y[:8])),
    "its sign turned": (INPUTS, "note", lambda s, y: -F.cross_entropy(s, y)),
    "softmax runs along": (AXES, "fail", lambda s, y: F.nll_loss(s.softmax(0).log(), y)),
    "SmoothL1Loss compared": (AXES, "fail", lambda s, y: F.smooth_l1_loss(y.float(), column(s))),
    "a sigmoid for scores": (INPUTS, "note", lambda s, y: F.cross_entropy(s.sigmoid(), y)),
    "do not add up to 1": (INPUTS, "note", lambda s, y: F.cross_entropy(s, 1 - one_hot(y))),
    "`kl_div` was given probabilities": (
        INPUTS,
        "note",
        lambda s, y: F.kl_div(s.softmax(1), one_hot(y), reduction="sum"),
    ),
    "runs along axis 0": (AXES, "fail", lambda s, y: F.nll_loss(s.log_softmax(0), y)),
    "runs along axis 1": (AXES, "fail", lambda s, y: F.nll_loss(s.view(2, 8, 4).log_softmax(1).view(-1, 4), y)),
    "across the 16 samples": (AXES, "fail", lambda s, y: F.cross_entropy(s[:, 0], (y > 1).float())),
    "MseLoss compared each": (AXES, "fail", lambda s, y: F.mse_loss(column(s), y.float())),
    "HuberLoss compared each": (AXES, "fail", lambda s, y: F.huber_loss(s[:, 0], y[:, None].float())),
    "every other sample's": (AXES, "note", lambda s, y: (column(s) - y).square().mean()),
    "combines each sample's": (AXES, "note", lambda s, y: -(s.log_softmax(1).gather(1, y[:, None]) * y).mean()),
    "mixes two axes": (AXES, "note", lambda s, y: F.cross_entropy(s.view(2, 8, 4).view(2, 4, 8), y.view(2, 8))),
}


class Sequences(nn.Module):
    def __init__(self, layer, *, transposes=False):
        super().__init__()
        self.layer, self.head, self.transposes = layer, nn.Linear(12, 4), transposes

    def forward(self, x):
        x = x.view(len(x), 3, 4)
        x = self.layer(x.transpose(0, 1))[0].transpose(0, 1) if self.transposes else self.layer(x)[0]
        return self.head(x.flatten(1))


def language_model(shift):
    tokens = torch.randint(50, (64, 14), generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(tokens[:, :12], tokens[:, shift : shift + 12]), 8)
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
    train(model, loader=loader, loss=lambda scores, y: F.cross_entropy(scores.flatten(0, 1), y.flatten()), epochs=1)


@programs.sound
def a_batch_that_comes_first():
    train(Sequences(nn.GRU(4, 4, batch_first=True)), epochs=1)


@programs.sound
def a_batch_that_is_moved_to_the_second_axis():
    train(Sequences(nn.GRU(4, 4), transposes=True), epochs=1)


@programs.notes(AXES, "Sequences.layer has `batch_first=False`", "across the batch of 16")
def a_recurrence_over_the_batch():
    train(Sequences(nn.LSTM(4, 4)), epochs=1)


@programs.notes(AXES, "across the batch of 32")
def a_recurrence_over_a_batch_from_no_loader():
    train(Sequences(nn.LSTM(4, 4)), loader=[(X[:32], Y[:32])])


@programs.sound
def a_saliency_map():
    F.nll_loss(classifier()(X.clone().requires_grad_()), Y).backward()


@programs.sound
def the_next_token():
    language_model(1)


@programs.notes(INPUTS, "so it can copy")
def the_same_token():
    language_model(0)


@programs.notes(INPUTS, "shifted twice")
def the_token_after_the_next():
    language_model(2)


@programs.fails(INPUTS, "a single class", also={"outcome/parameters_learn": "fail"})
def a_single_class():
    train(loss=lambda scores, y: F.cross_entropy(column(scores), y * 0))


def on_some_nodes(last_layer, loss=F.nll_loss):
    model = classifier()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    nodes = torch.arange(0, len(X), 3)
    for _ in range(8):
        optimizer.zero_grad()
        loss(last_layer(model(X))[nodes], Y[nodes]).backward()
        optimizer.step()


@programs.fails("outcome/axes", "along axis 0")
def a_softmax_across_all_nodes_of_which_some_train():
    on_some_nodes(nn.LogSoftmax(0))


@programs.fails("outcome/axes", "along axis 0")
def a_softmax_across_the_samples_with_a_guarded_logarithm():
    train(loss=lambda scores, targets: F.nll_loss((scores.softmax(0) + 1e-7).log(), targets), epochs=1)


@programs.sound
def a_softmax_for_each_node_of_which_some_train():
    on_some_nodes(nn.LogSoftmax(1))


@programs.fails("outcome/loss_inputs", "raw scores")
def raw_scores_of_some_nodes():
    on_some_nodes(nn.Identity())


@programs.fails("outcome/loss_inputs", "the result of a softmax")
def probabilities_of_some_nodes():
    on_some_nodes(nn.Softmax(1), F.cross_entropy)


@programs.sound
def classes_that_stay_on_their_axis_when_one_is_added():
    def loss(scores, targets):
        pixels = scores[:, :, None, None].expand(-1, -1, 3, 3).contiguous()
        return F.cross_entropy(pixels.view(-1, 4, 1, 3, 3), targets.view(-1, 1, 1, 1).expand(-1, 1, 3, 3))

    train(loss=loss)


@programs.notes("outcome/axes", "targets of the shape (16, 16)")
def targets_that_are_a_column_plus_a_row():
    def loss(scores, targets):
        return F.mse_loss(scores[:, 0], targets[:, None] + 0.9 * scores[:, 1].detach())

    with pytest.warns(UserWarning, match="target size"):
        train(loss=loss, epochs=1)


@pytest.mark.parametrize("name", programs)
def test_just_what_is_amiss_is_found(name):
    programs.judge(name)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_loss_gets_no_finding(name):
    assert findings(lambda: train(loss=SOUND[name], epochs=1)) == ({}, "")


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("words", AMISS)
def test_a_loss_that_cannot_mean_it_is_found(words):
    check_id, level, loss = AMISS[words]
    found, said = findings(lambda: train(loss=loss, epochs=1))
    assert found == {check_id: level}, said
    assert words in said


def test_an_optimizer_from_before_the_block_counts_only_once_it_steps():
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    assert findings(a_saliency_map) == ({}, "")
    assert findings(lambda: train(model, optimizer, loss=F.nll_loss, epochs=1))[0] == {INPUTS: "fail"}


def test_no_saved_tensor_is_unpacked_an_extra_time():
    def run(unpacked):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: unpacked.append(0) or x):
            train(loss=SOUND["logits"], epochs=1)

    alone, beside = [], []
    run(alone)
    watched(run, beside)
    assert len(beside) == len(alone) > 0

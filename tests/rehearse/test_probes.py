"""The experiments on a copy of the model."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from conformance.rehearsing.job.forwards import Forwards
from conformance.rehearsing.job.probes import probe
from conformance.rehearsing.job.replay import ModelCall
from conformance.rehearsing.job.targets import targets_of
from conformance.watching.runtime.guard import Guard
from conformance.watching.runtime.patching import Patcher


class Around(nn.Module):
    """Two layers with a function between them."""

    def __init__(self, between):
        super().__init__()
        self.first = nn.Linear(6, 8)
        self.norm = nn.BatchNorm1d(8)
        self.last = nn.Linear(8, 3)
        self.between = between

    def forward(self, inputs):
        return self.last(self.between(self, self.norm(self.first(inputs))))


class Language(nn.Module):
    def __init__(self, *, diagonal=1, batch_first=True, is_time_first=False, only_in_eval=False, returns_loss=False):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        self.head = nn.Linear(8, 11)
        self.diagonal = diagonal
        self.is_time_first = is_time_first
        self.only_in_eval = only_in_eval
        self.returns_loss = returns_loss

    def forward(self, tokens, targets):
        length = tokens.shape[not self.is_time_first]
        mask = None
        if self.diagonal and not (self.only_in_eval and self.training):
            mask = torch.ones(length, length, dtype=torch.bool).triu(self.diagonal)
        logits = self.head(self.block(self.embedding(tokens), src_mask=mask))
        return loss_of(logits, targets) if self.returns_loss else logits


def loss_of(logits, targets):
    return functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


def verdicts(model, *arguments, targets):
    call = ModelCall.of(model, arguments, {})
    output = model(*arguments)
    loss = output if output.dim() == 0 else loss_of(output, targets)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    results = probe([call], [], targets_of([loss]))
    assert model.training
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())
    return {
        result.check.removeprefix("model/"): "note" if result.is_note else "fail" if result.text else "pass"
        for result in results
    }


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (lambda model, x: functional.dropout(x, 0.3, model.training), {}),
        (lambda model, x: functional.dropout(x, 0.3), {"evaluation_repeats": "fail"}),
        (lambda model, x: nn.Dropout(0.3)(x), {"evaluation_repeats": "fail"}),
        (lambda model, x: x + 0.1 * torch.randn_like(x), {"evaluation_noise": "fail"}),
        (lambda model, x: x + x.exp() * torch.randn_like(x), {"evaluation_noise": "note"}),
        (lambda model, x: torch.distributions.Normal(x, x.exp()).rsample(), {"evaluation_noise": "note"}),
        (lambda model, x: x.softmax(1), {}),
        (lambda model, x: x.softmax(0), {"samples_apart": "fail"}),
        (lambda model, x: x.cumsum(0), {"samples_apart": "fail"}),
        (lambda model, x: x.t().reshape(x.shape), {"samples_apart": "fail"}),
        (lambda model, x: x / x.abs().max(), {"samples_apart": "fail"}),
    ],
)
@pytest.mark.parametrize("size", [3, 8])
def test_a_classifier(between, expected, size):
    torch.manual_seed(0)
    found = verdicts(Around(between), torch.randn(size, 6), targets=torch.randint(3, (size,)))
    assert found == dict.fromkeys(("evaluation_repeats", "evaluation_noise", "samples_apart"), "pass") | expected


@pytest.mark.parametrize(
    ("options", "failing"),
    [
        ({}, set()),
        ({"returns_loss": True}, set()),
        ({"batch_first": False, "is_time_first": True}, set()),
        ({"diagonal": 0}, {"causal"}),
        ({"diagonal": 2}, {"causal"}),
        ({"diagonal": 2, "returns_loss": True}, {"causal"}),
        ({"only_in_eval": True}, {"causal"}),
        ({"diagonal": 0, "batch_first": False, "is_time_first": True}, {"causal"}),
        ({"diagonal": 0, "batch_first": False}, {"samples_apart"}),
    ],
)
@pytest.mark.parametrize("size", [4, 9])
def test_a_language_model(options, failing, size):
    torch.manual_seed(0)
    text = torch.randint(11, (size, 10))
    tokens, targets = text[:, :-1], text[:, 1:]
    if options.get("is_time_first"):
        tokens, targets = tokens.t(), targets.t()
    found = verdicts(Language(**options), tokens, targets, targets=targets)
    assert {"causal", "samples_apart"} <= found.keys()
    assert {name for name, verdict in found.items() if verdict != "pass"} == failing


def test_a_tagger_may_see_later_tokens():
    torch.manual_seed(0)
    tokens, tags = torch.randint(11, (2, 4, 9))
    assert "causal" not in verdicts(Language(diagonal=0), tokens, tags, targets=tags)


def test_the_nodes_of_a_graph_are_no_samples():
    class Graph(nn.Linear):
        def forward(self, features, links):
            return links @ super().forward(features)

    found = verdicts(Graph(20, 3), torch.randn(9, 20), torch.rand(9, 9), targets=torch.randint(3, (9,)))
    assert "samples_apart" not in found


def test_a_model_that_is_entered_by_its_forward_is_probed_whole():
    patcher = Patcher(Guard())
    forwards = Forwards(patcher)
    model = Around(lambda _, features: functional.dropout(features, 0.5))
    calls = []
    hook = model.first.register_forward_pre_hook(lambda *_: calls.append(forwards.running))
    try:
        forwards.follow(model.modules())
        model.forward(torch.randn(5, 6))
        hook.remove()
        results = probe(calls, [], [])
    finally:
        patcher.undo()

    assert forwards.running is None
    assert [result.check for result in results if result.text] == ["model/evaluation_repeats"]

"""Accumulation that is applied twice, and clipping that does not reach the gradients that it is meant for."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

from tests.watch.outcomes.helpers import TRAINED, Programs, adam, classifier
from tests.watch.outcomes.test_given import STEP, config, result_of, script

programs = Programs()


def accumulate(loss, size=16):
    model = classifier()
    optimizer = adam(model)
    for index, (inputs, targets) in enumerate(DataLoader(TRAINED, size, shuffle=True), 1):
        (loss(model(inputs), targets) / 4).backward()
        if not index % 4:
            optimizer.step()
            optimizer.zero_grad()


@programs.notes("effects/settings_take", "4 batches", "twice")
def divided_twice():
    accumulate(lambda *pair: F.cross_entropy(*pair) / 4)


@programs.notes("effects/settings_take", "twice")
def divided_by_all_targets_and_again():
    accumulate(lambda *pair: F.cross_entropy(*pair, reduction="sum") / torch.tensor(64.0))


@programs.sound
def divided_once():
    accumulate(F.cross_entropy)


@programs.sound
def a_batch_size_that_equals_the_window():
    accumulate(lambda *pair: F.cross_entropy(*pair, reduction="sum") / 4, size=4)


@programs.sound
def a_mean_of_four_losses():
    accumulate(lambda *pair: sum(F.cross_entropy(*pair) for _ in range(4)) / 4)


def two_models(clipped):
    models = classifier(), classifier()
    optimizers = [adam(model) for model in models]
    for inputs, targets in DataLoader(TRAINED, 16, shuffle=True):
        for model, optimizer, index in zip(models, optimizers, clipped, strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()
            if index is not None:
                clip_grad_norm_(models[index].parameters(), 1.0)
            optimizer.step()


@programs.notes("outcome/clipping", "other parameters")
def one_model_is_clipped_for_both():
    two_models((0, 0))


@programs.sound
def each_model_is_clipped():
    two_models((0, 1))


@programs.sound
def only_one_model_is_clipped():
    two_models((None, 1))


@programs.sound
def one_of_two_optimizers_of_a_loss_is_clipped():
    model = classifier()
    optimizers = [torch.optim.Adam(model[index].parameters()) for index in (0, -1)]
    for inputs, targets in DataLoader(TRAINED, 16, shuffle=True):
        model.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        clip_grad_norm_(model[-1].parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("name", programs)
def test_program(name):
    programs.judge(name)


CLAMP = "def clamp(parameters):\n    for p in parameters:\n        if p.grad is not None: p.grad.clamp_(-1, 1)"
SCALED = {
    "before": "scaler = torch.amp.GradScaler('cpu')",
    "criterion": "lambda *pair: scaler.scale(F.cross_entropy(*pair))",
}
SCALED_STEP = "clamp(model.parameters()); scaler.step(optimizer); scaler.update(); optimizer.zero_grad()"


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (script(CLAMP, before="once = iter(model.parameters())", step=f"clamp(once); {STEP}"), "only the first update"),
        (script(CLAMP, step=f"clamp(criterion.parameters()); {STEP}"), "clamps no gradient"),
        (script(CLAMP, step=SCALED_STEP, **SCALED), "scaler's factor"),
        (script(CLAMP, step=f"scaler.unscale_(optimizer); {SCALED_STEP}", **SCALED), ""),
        (script(CLAMP, step=f"clamp(model.parameters()); {STEP}"), ""),
        (script(CLAMP.replace("grad.clamp_", "grad.data.clamp_"), step=f"clamp(model.parameters()); {STEP}"), ""),
        (script(CLAMP), ""),
        (script(config(CLAMP, clips=False), step=f"if cfg.clips: clamp(model.parameters())\n{STEP}"), ""),
    ],
    ids=["spent", "empty", "scaled", "unscaled", "plain", "through data", "never called", "switched off"],
)
def test_clamping_by_hand(program, words, monkeypatch):
    result = result_of(program, monkeypatch, "outcome/clipping")
    assert result.has_note == bool(words), result.message
    assert words in result.message

"""The loss, the weights, the scaler and clipping, by their values."""

from functools import partial
from itertools import count

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD
from torch.utils.data import DataLoader, TensorDataset

from tests.watch.outcomes.helpers import (
    STEPS,
    Programs,
    X,
    Y,
    adam,
    classifier,
    findings,
    train,
)

programs = Programs()
FINITE = "outcome/finite"


def in_order(inputs=X, targets=Y):
    return DataLoader(TensorDataset(inputs, targets), 16)


def overflowing(steps):
    counter = count()

    def loss(scores, targets):
        scores.register_hook(lambda gradient: gradient * (torch.inf if next(counter) in steps else 1))
        return F.cross_entropy(scores, targets)

    return loss


def scaled(*, loss=F.cross_entropy, unscales=True, limit=1.0, fused=False, steps=None, **options):
    model = classifier()
    optimizer = SGD(model.parameters(), 0.1, fused=fused)
    scaler = torch.amp.GradScaler("cpu", **options)
    for _ in range(3):
        for inputs, targets in in_order():
            optimizer.zero_grad()
            scaler.scale(loss(model(inputs), targets)).backward()
            if unscales:
                scaler.unscale_(optimizer)
            if limit:
                nn.utils.clip_grad_norm_(model.parameters(), limit(scaler) if callable(limit) else limit)
            if steps:
                optimizer.step()
            else:
                scaler.step(optimizer)
                scaler.update()


@programs.fails(FINITE, "epoch 0, step 6: all 4 parameters became NaN", "row 4 of the input of Sequential.0")
def a_sample_that_is_nan():
    inputs = X.clone()
    inputs[100, 3] = torch.nan
    train(loader=in_order(inputs))


@programs.fails(FINITE, "step 2:", "row 1 of the target of MseLoss")
def a_target_that_is_infinite():
    targets = F.one_hot(Y).float()
    targets[33, 0] = torch.inf
    train(loader=in_order(targets=targets), loss=F.mse_loss)


@programs.notes(FINITE, "step 0:", "the operation Log after Sequential.2")
def the_logarithm_of_a_score():
    train(loss=lambda scores, _: -scores.log().mean())


@programs.fails(FINITE, "step 0:", "in an update whose loss was finite", "Sequential.2", "followed by Pow and Sqrt")
def the_root_of_zero():
    train(loss=lambda scores, _: (scores - scores.detach()).square().sum().sqrt())


@programs.fails(FINITE, "NaN or infinite")
def a_blow_up():
    model = classifier()
    train(model, SGD(model.parameters(), 50), loss=lambda scores, y: F.mse_loss(scores[:, 0], y.float()))


@programs.fails(FINITE, "Sequential.2.bias")
def a_bad_gradient_in_the_last_step_before_a_save():
    model = classifier()
    steps = iter(range(1, 1000))
    optimizer = adam(model)
    train(model, optimizer, before_step=lambda: next(steps) == 3 * STEPS and model[2].bias.grad.fill_(torch.nan))
    torch.save(model.state_dict(), "model.pt")


@programs.fails(FINITE, "the loss is not finite, because of the weights of Sequential.0.weight")
def weights_that_were_never_initialized():
    model = classifier()
    model[0].weight.requires_grad_(False)[0, 0] = 0
    model[0].weight.requires_grad_().data[0, 0] = torch.nan
    F.cross_entropy(model(X), Y).backward()


@programs.notes(FINITE, "the loss was nan here", "3 backward passes")
def a_batch_whose_targets_are_all_ignored():
    train(loader=in_order(targets=Y.clone().index_fill_(0, torch.arange(16, 32), -100)))


@programs.sound
def a_mask_among_the_parameters():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(12, 5)
            self.mask = nn.Parameter(torch.tensor([0, 0, 0, 0, -torch.inf]))

        def forward(self, x):
            return self.inner(x) + self.mask

    train(Masked())


@programs.fails("outcome/loss_falls", "the loss rose from")
def a_loss_that_diverges_and_stays_finite():
    model = nn.Linear(12, 1).double()
    loader = in_order(X.double(), Y[:, None].double())
    train(model, SGD(model.parameters(), 1.2), loader=loader, loss=F.mse_loss)


@programs.notes("outcome/loss_falls", "guessing among 4 classes")
def labels_of_other_samples():
    train(loss=lambda scores, y: F.cross_entropy(scores, y[torch.randperm(len(y))]) / 4, epochs=8)


@programs.sound
def a_sum_over_the_batch():
    train(loss=partial(F.cross_entropy, reduction="sum"), epochs=7)


@programs.fails(FINITE, "Sequential.1.running_var became NaN")
def statistics_that_are_spoilt_behind_a_guard():
    model = classifier(nn.BatchNorm1d(24))
    train(model, after_epoch=lambda: model(X * torch.nan))


@programs.fails(FINITE, "Sequential loaded weights that are NaN")
def a_spoilt_checkpoint():
    model = classifier()
    torch.save({name: value * torch.nan for name, value in model.state_dict().items()}, "model.pt")
    model.load_state_dict(torch.load("model.pt"))
    model(X)


@programs.notes("outcome/loss_falls", "all gradients have been zero from here on")
def gradients_that_die():
    train(loss=lambda scores, _: F.relu(scores).mean(), epochs=10)


@programs.notes("outcome/loss_falls", "the loss had fallen to")
def a_loss_that_comes_back():
    model = classifier()
    optimizer = SGD(model.parameters(), 0.3)
    epochs = iter(range(99))
    train(
        model, optimizer, epochs=12, after_epoch=lambda: optimizer.param_groups[0].update(lr=[0.3, 4][next(epochs) > 5])
    )


@programs.sound
def a_scaler_and_clipping():
    scaled()


@programs.sound
def a_scalers_first_overflows():
    scaled(init_scale=2.0**48, loss=overflowing(range(32)), limit=None)


@programs.sound
def a_scaler_that_is_turned_off():
    scaled(enabled=False, unscales=False)


@programs.sound
def a_limit_that_is_scaled_too():
    scaled(unscales=False, limit=lambda scaler: scaler.get_scale())


@programs.sound
def reading_the_norm():
    model = classifier()
    train(model, after_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), torch.inf))


@programs.fails("outcome/clipping", "while the scaler's factor was still on them")
def clipping_scaled_gradients():
    scaled(unscales=False)


@programs.fails("outcome/clipping", "comes after the update")
def clipping_after_the_step():
    model = classifier()
    train(model, after_step=lambda: nn.utils.clip_grad_value_(model.parameters(), 0.1))


@programs.notes("outcome/clipping", "found no gradients")
def clipping_a_generator_that_is_used_up():
    model = classifier()
    parameters = model.parameters()
    with pytest.warns(UserWarning, match="empty generator"):
        train(model, before_step=lambda: nn.utils.clip_grad_norm_(parameters, 1.0))


@programs.notes("outcome/clipping", "every step is clipped")
def a_tiny_limit():
    scaled(limit=1e-3)


@programs.fails("outcome/scaler", "SGD stepped on gradients that were still scaled")
def stepping_past_the_scaler():
    scaled(unscales=False, limit=None, steps="itself", init_scale=4)


def clip_in_two_calls(model):
    norm = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm)


@programs.sound
def clipping_in_two_calls():
    model = classifier()
    train(model, before_step=lambda: clip_in_two_calls(model))


@programs.fails("outcome/clipping", "after the update")
def clipping_in_two_calls_after_the_step():
    model = classifier()
    train(model, after_step=lambda: clip_in_two_calls(model))


def updated_by_hand(*, clips_first):
    model = classifier()
    for _ in range(60):
        model.zero_grad()
        F.cross_entropy(model(X), Y).backward()
        if clips_first:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for parameter in model.parameters():
            parameter.data.sub_(parameter.grad, alpha=0.1)
        if not clips_first:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@programs.sound
def clipping_before_an_update_by_hand():
    updated_by_hand(clips_first=True)


@programs.fails("outcome/clipping", "after the update")
def clipping_after_an_update_by_hand():
    updated_by_hand(clips_first=False)


@programs.fails("outcome/finite", "Sequential.0.weight had NaN before the first update")
def a_weight_that_is_nan_from_the_start():
    model = classifier()
    model[0].weight.data[3] = torch.nan
    train(model, epochs=1)


@programs.fails("outcome/finite", "the operation Log after Sequential.0")
def a_logarithm_that_is_further_from_the_loss_than_a_harmless_power():
    model = classifier()

    def loss(scores, targets):
        spread = model[0](X[:16]).log().mean(1, keepdim=True)
        return F.cross_entropy(scores + spread + scores.square(), targets)

    train(model, loss=loss, epochs=1)


@programs.fails("effects/changes_take", "autocast had cached")
def autocast_around_the_whole_loop():
    with torch.autocast("cpu"):
        train(epochs=1)


@programs.sound
def autocast_around_the_whole_loop_without_its_cache():
    with torch.autocast("cpu", cache_enabled=False):
        train(epochs=1)


@programs.sound
def autocast_around_the_whole_loop_whose_cache_is_emptied():
    with torch.autocast("cpu"):
        train(epochs=1, after_step=torch.clear_autocast_cache)


@programs.sound
def autocast_around_each_whole_step():
    model = classifier()
    optimizer = adam(model)
    for batch in DataLoader(TensorDataset(X, Y), 16, shuffle=True):
        with torch.autocast("cpu"):
            train(model, optimizer, loader=[batch], epochs=1)


@pytest.mark.parametrize("name", programs)
def test_just_what_is_amiss_is_found(name):
    programs.judge(name)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_skips_from_some_step_on_fails_there(fused):
    found, said = findings(lambda: scaled(loss=overflowing(range(10, 100)), fused=fused, limit=None))
    assert found == {"outcome/scaler": "fail"}
    assert "the scaler skipped 62 of 72 updates" in said

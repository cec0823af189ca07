"""A module that is made on the meta device, and gets its weights only once it is sharded."""

import copy

import pytest
import torch
import torchmetrics
from torch import nn

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.meta import materialize
from reference_trainer._base.origins import note_lost_values, parameters_on_meta
from reference_trainer._base.unset import require_initialised
from tests.distributed.forks import caught, on_ranks, rank
from tests.sharding.programs import (
    Network,
    alone,
    assert_close,
    assert_equal,
    by_data,
    by_tensor,
    fitted,
    fsdp,
    sharded,
    whole_weights,
)


class Scaled(nn.Module):
    """It chooses its child's values anew, as many layers do."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(5, 5)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self):
        nn.init.trunc_normal_(self.inner.weight, std=0.3)
        self.inner.weight[3].zero_()

    def forward(self, x):
        return self.inner(x)


class Resettable(Network):
    def __init__(self):
        super().__init__()
        del self.scale
        self.scaled = Scaled()
        self.table = nn.Embedding(6, 5, padding_idx=4)
        self.attention = nn.MultiheadAttention(5, 1)
        self.register_buffer("shift", torch.arange(5.0), persistent=False)
        self.mean = torchmetrics.MeanMetric()
        for block in self.blocks:
            nn.init.normal_(block.up.weight, std=0.1)
        self.first.bias.is_exempt = True

    def forward(self, x):
        return self.head(self.blocks(self.scaled(self.first(x) + self.shift + self.table(torch.tensor(4)))))

    def on_fit_start(self):
        assert self.first.bias.is_exempt
        self.at_start = whole_weights(self)


@pytest.mark.parametrize(("strategy", "size"), [(fsdp, 2), (by_tensor, 4)])
def test_the_weights_start_and_end_as_in_one_process(strategy, size):
    def work():
        running = sharded(strategy(), max_epochs=1)
        with running.init_module(empty_init=True):
            model = Resettable()
        was_empty = all(parameter.is_meta for parameter in model.parameters())
        torch.manual_seed(rank())
        return was_empty, fitted(running, model), model.at_start

    expected = Resettable()
    weights = fitted(alone(max_epochs=1), expected)
    for was_empty, found, at_start in on_ranks(work, size):
        assert was_empty
        assert_equal(at_start, expected.at_start)
        assert_close(found, weights)


def test_a_weight_that_nobody_fills_is_refused_before_the_first_step():
    class HalfDone(Network):
        def configure_model(self):
            super().configure_model()
            self.to_empty(device="cpu")
            for layer in self.modules():
                if isinstance(layer, nn.Linear) and layer is not self.blocks[1].down:
                    layer.reset_parameters()
            nn.init.ones_(self.scale)

    class Late(Network):
        def on_fit_start(self):
            nn.init.ones_(self.scale)

    def attempt(kind, strategy):
        with torch.device("meta"):
            model = kind()
        running = sharded(strategy(), max_epochs=1)
        return caught(running.fit, model), running.global_step

    def work():
        return attempt(Network, fsdp), attempt(HalfDone, by_data), attempt(Late, fsdp)

    unfilled, half_done, late = on_ranks(work)[0]
    assert "`scale` was made on the meta device, and never initialised" in unfilled[0]
    assert "`reset_parameters` of `Network`" in unfilled[0]
    assert "`blocks.1.down.weight` and 1 more tensors were made on the meta device" in half_done[0]
    assert (unfilled[1], half_done[1]) == (0, 0)
    assert late == ("Nothing was raised.", 5)


def on_cpu(tensor):
    return torch.device("cpu")


def test_real_weights_stay_and_tied_ones_stay_tied():
    pretrained = nn.Linear(2, 2)
    before = pretrained.weight.detach().clone()
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    model.append(pretrained)
    materialize(model, on_cpu)
    assert model[1].weight is model[0].weight
    assert model[0].weight.isfinite().all()
    assert torch.equal(pretrained.weight, before)


def made_empty(build):
    with parameters_on_meta():
        model = build()
    assert all(parameter.is_meta for parameter in model.parameters())
    materialize(model, on_cpu)
    return model


def filled_by(fill):
    torch.manual_seed(0)
    layer = nn.Linear(4, 3)
    with torch.no_grad():
        fill(layer.weight)
    return layer


FILLS = {
    "through data": lambda weight: weight.data.normal_(std=0.02),
    "one that torch skips": lambda weight: nn.init.trunc_normal_(weight, std=0.02),
    "orthogonal": nn.init.orthogonal_,
    "in steps": lambda weight: nn.init.xavier_uniform_(weight).mul_(0.5)[1].copy_(torch.arange(4.0)),
    "from another tensor": lambda weight: weight.copy_(torch.rand_like(weight) + 1),
    "with a generator": lambda weight: weight.uniform_(generator=torch.Generator().manual_seed(3)),
}


@pytest.mark.parametrize("fill", FILLS)
def test_what_a_constructor_does_to_a_weight_is_done_again(fill):
    assert_equal(made_empty(lambda: filled_by(FILLS[fill])).state_dict(), filled_by(FILLS[fill]).state_dict())


def test_copies_ties_and_parametrizations_keep_their_meaning():
    def build():
        model = nn.ModuleDict({"table": nn.Embedding(3, 2, padding_idx=1), "head": nn.Linear(2, 3, bias=False)})
        model.head.weight = model.table.weight
        model.student = nn.Linear(2, 2)
        model.teacher = copy.deepcopy(model.student)
        model.normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
        return model

    require_initialised(model := made_empty(build))
    assert model.head.weight[1].tolist() == [0, 0]
    assert_equal(model.teacher.state_dict(), model.student.state_dict())
    assert_close(model.normed.weight, model.normed.parametrizations.weight.original1)


def test_a_reset_that_no_constructor_calls_has_the_last_word():
    class Late(nn.Sequential):
        def reset_parameters(self):
            nn.init.ones_(self[0].weight)

    assert made_empty(lambda: Late(filled_by(nn.init.zeros_)))[0].weight.eq(1).all()


@pytest.mark.parametrize(
    "build",
    [lambda: nn.Embedding.from_pretrained(torch.ones(3, 4)), lambda: filled_by(lambda w: w.copy_(torch.ones(3, 4)))],
)
def test_given_weights_that_are_lost_are_not_replaced_by_random_ones(build):
    with pytest.raises(MisconfigurationException, match=r"`weight` was made on the meta device, .* were lost"):
        require_initialised(made_empty(build))


def test_under_torchs_own_context_a_models_way_to_initialise_is_used_or_missed():
    class Initialising(nn.Sequential):
        def _init_weights(self, layer):
            if isinstance(layer, nn.Linear):
                nn.init.ones_(layer.weight)

    with torch.device("meta"):
        model = nn.Sequential(Initialising(nn.Linear(2, 2)), nn.Linear(2, 2), filled_by(nn.init.ones_))
    note_lost_values(model)
    materialize(model, on_cpu)
    assert model[0][0].weight.eq(1).all()
    with pytest.raises(MisconfigurationException, match=r"`2\.weight` was made on the meta device"):
        require_initialised(model)


def test_a_metric_without_its_first_values_is_refused():
    with torch.device("meta"):
        model = nn.ModuleDict({"mean": torchmetrics.MeanMetric()})
    with pytest.raises(MisconfigurationException, match="torchmetrics object `mean` was made on the meta device"):
        materialize(model, on_cpu)


class AlwaysEmpty(Network):
    def __init__(self):
        with torch.device("meta"):
            super().__init__()


def test_load_from_checkpoint_fills_an_empty_module():
    expected = fitted(running := alone(max_epochs=1), Network())
    running.save_checkpoint("whole.ckpt")
    assert_equal(whole_weights(AlwaysEmpty.load_from_checkpoint("whole.ckpt")), expected)
    with parameters_on_meta():
        loaded = Network.load_from_checkpoint("whole.ckpt")
    assert_equal(whole_weights(loaded), expected)

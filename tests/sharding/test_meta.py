"""A module that is made on the meta device, and gets its weights only once it is sharded."""

import pytest
import torch
import torchmetrics
from torch import nn

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.meta import materialize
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

    def reset_parameters(self):
        nn.init.trunc_normal_(self.inner.weight, std=0.3)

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

    def forward(self, x):
        return self.head(self.blocks(self.scaled(self.first(x) + self.shift + self.table(torch.tensor(4)))))

    def on_fit_start(self):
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

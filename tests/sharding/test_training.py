"""A sharded run reaches the weights that one process does. Each job runs several cases, since starting one is slow."""

from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecision, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy, ModuleWrapPolicy, size_based_auto_wrap_policy, wrap

from reference_trainer._base.shards import is_sharded, local_part
from reference_trainer.profilers import SimpleProfiler
from reference_trainer.strategies import FSDPStrategy
from reference_trainer.strategies import MixedPrecision as Autocast
from tests.distributed.forks import caught, on_ranks, rank
from tests.programs import Stream
from tests.sharding.programs import (
    Block,
    Network,
    alone,
    assert_close,
    by_data,
    by_tensor,
    fitted,
    fsdp,
    sharded,
    whole_weights,
)


class Unsized(Network):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(Stream(self.own_batches(5)), batch_size=None)


class Skipping(Network):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return None if batch_idx in (1, 2) else loss


class ClearingItself(Network):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        self.zero_grad()


class Thawing(Network):
    def on_train_epoch_start(self):
        self.first.requires_grad_(self.current_epoch > 0)
        self.blocks[0].requires_grad_(self.current_epoch > 0)


class Experts(Network):
    """Neighbouring samples, and so the two ranks, use different layers of one shape. Nobody uses the third."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def loss(self, batch):
        x, y = batch
        if self.trainer.distributed_sampler_kwargs in (None, {"rank": 0, "num_replicas": 1}):
            return sum(super(Experts, self).loss((self.experts[n](x[n::2]), y[n::2])) for n in range(2)) / 2
        return super().loss((self.experts[self.trainer.distributed_sampler_kwargs["rank"]](x), y))


class Adversarial(Network):
    """Steps two optimizers by hand, with the habits of such programs."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer, part in zip(self.optimizers(), (self.first, self.head), strict=True):
            with self.toggled_optimizer(optimizer):
                loss = self.head(self.blocks(self.first(batch[0]))).sub(batch[1]).square().mean() * self.scale
                part.zero_grad()
                self.manual_backward(loss)
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()

    def configure_optimizers(self):
        halves = ([*self.first.parameters(), self.scale], [*self.head.parameters(), *self.blocks.parameters()])
        return [torch.optim.SGD(half, lr=0.05, momentum=0.5) for half in halves]


class Tied(Network):
    def __init__(self):
        super().__init__()
        self.blocks[1].up.weight = self.blocks[0].up.weight


class ShardingItself(Network):
    """Its step does not go through its `forward`, which is all that FSDP hooks."""

    def __init__(self):
        super().__init__()
        del self.scale

    def configure_model(self):
        super().configure_model()
        if self.device_mesh is not None:
            fully_shard(self, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        return nn.functional.mse_loss(self.head(self.blocks(self.first(batch[0]))), batch[1])


class Wrapping(Network):
    def configure_model(self):
        for _ in range(2):  # As in a second entry point.
            self.blocks[0] = wrap(self.blocks[0])


class Writing(Network):
    """Its step changes weights by hand, in each of the ways that programs do."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(3, 5).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.teacher.weight.data = self.teacher.weight.data.lerp(self.first.weight.data, 0.5)
        self.teacher.bias.data.lerp_(self.first.bias.data, 0.5)
        if self.global_step == 3:
            with torch.no_grad():
                self.head.weight.clamp_(-0.1, 0.1)
        return self.loss(batch) + (self.teacher(batch[0]) - self.first(batch[0])).square().mean()


class Penalised(Network):
    def training_step(self, batch, batch_idx):
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self(inputs).sum(), inputs, create_graph=True)
        return self.loss(batch) + slope.square().mean()


class Sampling(Network):
    """Its hooks run layers: an inner one first of all, on one rank alone, and just before an update."""

    def on_fit_start(self):
        self.blocks[1](torch.ones(5))

    def on_train_batch_end(self, *arguments):
        if self.trainer.is_global_zero:
            self(torch.ones(3))

    def on_before_optimizer_step(self, optimizer):
        self.blocks(torch.ones(5))


class Fused(Network):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02, eps=1e-3, fused=True)


PROGRAMS = {
    "plain": (Network, {}),
    "accumulation": (Network, {"accumulate_grad_batches": 2}),
    "a window that a stream ends": (Unsized, {"accumulate_grad_batches": 2, "prefetch_batches": 0}),
    "steps without a loss": (Skipping, {"accumulate_grad_batches": 2}),
    "clipping by norm": (Network, {"gradient_clip_val": 0.1}),
    "clipping by value": (Network, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
    "zero_grad on the module": (ClearingItself, {}),
    "thawing": (Thawing, {}),
    "layers that only some ranks use": (Experts, {"accumulate_grad_batches": 2}),
    "manual optimization": (Adversarial, {}),
    "float64": (Network, {"precision": "64-true"}),
}
LAYOUTS = {"fsdp": (fsdp, 2), "by data": (by_data, 2), "by tensor": (by_tensor, 2), "by both": (by_tensor, 4)}
ON_FOUR_RANKS = ("accumulation", "clipping by norm", "layers that only some ranks use")


@cache
def in_one_process(kind, **flags):
    return fitted(running := alone(**flags), kind()), running.callback_metrics["val_loss"].item()


def each_of(cases, work):
    results = {}
    for name, case in cases.items():
        try:
            results[name] = work(case)
        except Exception as error:
            error.add_note(f"In the case {name!r}.")
            raise
    return results


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_those_of_one_process(layout):
    strategy, size = LAYOUTS[layout]
    programs = {name: PROGRAMS[name] for name in (PROGRAMS if size == 2 else ON_FOUR_RANKS)}

    def train(program):
        kind, flags = program
        model = kind()
        found = fitted(running := sharded(strategy(), **flags), model)
        assert is_sharded(model.blocks[0].up.weight)
        return found, running.callback_metrics["val_loss"].item()

    by_rank = on_ranks(lambda: each_of(programs, train), size)
    for name, (kind, flags) in programs.items():
        expected = in_one_process(kind, **flags)
        for found in by_rank:
            assert_close({name: found[name]}, {name: expected})


def units_of(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, FSDPModule)]


BLOCKS = ["blocks.0", "blocks.1"]
BY_SIZE = partial(size_based_auto_wrap_policy, min_num_params=46)
ARGUMENTS = {
    "no policy": (Network, lambda: "fsdp", []),
    "a policy object": (Network, lambda: FSDPStrategy(auto_wrap_policy=ModuleWrapPolicy({Block})), BLOCKS),
    "a function": (Network, lambda: FSDPStrategy(auto_wrap_policy=BY_SIZE), ["blocks.0.up", "blocks.1.up", "blocks"]),
    "a custom policy": (Network, lambda: fsdp(auto_wrap_policy=CustomPolicy(lambda m: type(m) is Block)), BLOCKS),
    "activation checkpointing": (Network, lambda: fsdp(activation_checkpointing_policy={Block}), BLOCKS),
    "SHARD_GRAD_OP": (Network, lambda: fsdp(sharding_strategy="SHARD_GRAD_OP"), BLOCKS),
    "HYBRID_SHARD": (Network, lambda: fsdp(sharding_strategy="HYBRID_SHARD", device_mesh=(1, 2)), BLOCKS),
    "NO_SHARD": (Network, lambda: fsdp(sharding_strategy="NO_SHARD"), BLOCKS),
    "offloading": (Network, lambda: fsdp(cpu_offload=True), BLOCKS),
    "weights tied across units": (Tied, fsdp, BLOCKS),
    "wrap": (Wrapping, FSDPStrategy, ["blocks.0"]),
    "writes in a step": (Writing, fsdp, BLOCKS),
    "a gradient penalty": (Penalised, fsdp, BLOCKS),
    "layers that hooks run": (Sampling, lambda: fsdp(sharding_strategy="SHARD_GRAD_OP"), BLOCKS),
    "a fused optimizer": (Fused, fsdp, BLOCKS),
    "a module that shards itself": (ShardingItself, by_data, ["", *BLOCKS]),
}


def test_each_argument_chooses_the_units_and_leaves_the_result():
    flags = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}

    def train(case):
        model = case[0]()
        return fitted(sharded(case[1](), **flags), model), units_of(model)

    found = on_ranks(lambda: each_of(ARGUMENTS, train))[1]
    for name, (kind, _, units) in ARGUMENTS.items():
        assert_close({name: found[name][0]}, {name: in_one_process(kind, **flags)[0]})
        assert (name, sorted(found[name][1])) == (name, sorted(units))


def test_what_a_sharded_step_does():
    class Observed(Network):
        def __init__(self):
            super().__init__(seed=rank())
            self.seen = {"dtypes": set(), "runs": 0, "exchanges": []}
            self.blocks[0].up.register_forward_hook(self.note)

        def note(self, layer, inputs, output):
            self.seen["dtypes"].add((layer.weight.dtype, output.dtype))
            self.seen["runs"] += torch.is_grad_enabled()

        def on_after_backward(self):
            self.seen["exchanges"].append(self.first.weight.grad is not None)

        def on_before_optimizer_step(self, optimizer):
            self.log("norm", self.first.weight.grad.norm())
            self.seen["norms"] = self.trainer.callback_metrics["norm"], self.first.weight.grad.full_tensor().norm()

    def observe(strategy, **flags):
        model = Observed()
        sharded(strategy, max_epochs=1, **flags).fit(model)
        return model

    def work():
        profiler = SimpleProfiler()
        model = observe(fsdp(), accumulate_grad_batches=2, profiler=profiler)
        return {
            "accumulating": dict(model.seen),
            "weights": whole_weights(model),
            "own rows": len(local_part(model.blocks[0].up.weight)),
            "after fit": model(torch.ones(1, 3)).item(),
            "rows": {row.name: row.calls for row in profiler.rows()},
            "summary": profiler.summary(),
            "checkpointed": observe(fsdp(activation_checkpointing_policy={Block})).seen,
            "autocast": observe(fsdp(), precision="bf16-mixed").seen,
            "policy": observe(fsdp(mixed_precision=MixedPrecision(torch.bfloat16, torch.float32))).seen,
            "true": observe(fsdp(), precision="bf16-true").seen,
        }

    first, second = on_ranks(work)
    assert first["accumulating"]["exchanges"] == [False, True, False, True, True]
    assert_close(*first["accumulating"]["norms"])
    assert first["own rows"] == 4
    started_as_the_first_rank = Network(seed=0)
    assert_close(second["weights"], fitted(alone(max_epochs=1, accumulate_grad_batches=2), started_as_the_first_rank))
    assert second["after fit"] == pytest.approx(started_as_the_first_rank(torch.ones(1, 3)).item(), abs=1e-5)
    # Three units. The blocks are gathered again for each backward pass, and the root only once for each validation.
    assert first["rows"]["[Shards].gather_weights"] == 5 * (3 + 2) + 2 * (1 + 2 * 2)
    assert first["rows"]["[Shards].exchange_gradients"] == 3 * (3 + 1)
    assert first["rows"]["[Trainer].wait_for_ranks"] > 10
    assert "sharding" in first["summary"]
    assert (first["accumulating"]["runs"], first["checkpointed"]["runs"]) == (5, 10)
    assert first["autocast"]["dtypes"] == {(torch.float32, torch.bfloat16)}
    assert first["policy"]["dtypes"] == first["true"]["dtypes"] == {(torch.bfloat16, torch.bfloat16)}


def test_an_overflow_on_one_rank_skips_the_update_on_all():
    class Overflowing(Network):
        def training_step(self, batch, batch_idx):
            overflows = batch_idx == 1 and self.global_rank == 0
            return self.loss(batch) * (1e30 if overflows else 1)

    def run(make, *arguments):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        running = make(*arguments, max_epochs=1, plugins=Autocast("16-mixed", "cpu", scaler), gradient_clip_val=1)
        return fitted(running, Overflowing()), scaler.get_scale()

    expected = run(alone)
    assert expected[1] == 2
    for found in on_ranks(lambda: run(sharded, fsdp())):
        assert_close(found, expected, tolerance=5e-3)


def test_ranks_that_run_different_units_get_an_error_before_the_update():
    def work():
        model = Experts()
        running = sharded(FSDPStrategy(auto_wrap_policy={nn.Linear}), num_sanity_val_steps=0)
        return caught(running.fit, model), running.global_step

    for error, steps in on_ranks(work):
        assert "the ranks have run different sharded layers" in error
        assert steps == 0


@pytest.mark.parametrize("strategy", [fsdp, by_tensor])
def test_a_rank_that_fails_frees_the_one_that_waits_for_its_weights(strategy):
    class Failing(Network):
        def training_step(self, batch, batch_idx):
            if (self.global_rank, batch_idx) == (1, 2):
                raise ValueError("planted")
            return self.loss(batch)

    def work():
        model = Failing()
        error = caught(sharded(strategy()).fit, model)
        return error, dist.is_initialized(), fitted(sharded(strategy()), Network())

    first, second = on_ranks(work)
    assert second[0].splitlines() == ["ValueError: planted", "Raised on rank 1 of 2."]
    assert "Rank 1 of 2 failed first" in first[0]
    assert "ValueError: planted" in first[0]
    assert not first[1]
    assert_close(first[2], in_one_process(Network)[0])

"""Every sample counts once, however the shards fall."""

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler, SubsetRandomSampler
from torchmetrics.classification import BinaryAUROC
from torchmetrics.retrieval import RetrievalMRR

import reference_trainer as L
from reference_trainer._distributed.samplers import shard
from tests.distributed.forks import caught, ddp, on_ranks, rank
from tests.programs import Regression, Stream, loader, trainer
from tests.trainer.helpers import module


def values(count, batch_size=1):
    return DataLoader(torch.arange(float(count)), batch_size=batch_size)


class Averaging(L.Module):
    def __init__(self):
        super().__init__()
        self.metric = torchmetrics.MeanMetric()

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("mean", batch.mean(), sync_dist=True, on_step=True, on_epoch=True)
        for name in ("sum", "max", "min"):
            self.log(name, getattr(batch, name)(), reduce_fx=name, sync_dist=True)
        self.metric.update(batch)
        self.log("metric", self.metric)

    def on_test_epoch_end(self):
        self.log("ranks", float(rank()), sync_dist=True)

    def on_test_end(self):
        if rank() == 0:  # Reading on one rank must not communicate.
            assert self.trainer.callback_metrics

    def predict_step(self, batch):
        return batch


@pytest.mark.parametrize("size", [2, 3])
def test_means_are_exact_and_predictions_have_no_duplicates(size):
    cases = [(7, 1), (7, 2), (7, 3), (1, 1), (6, 1)]

    def work():
        tested = [ddp().test(Averaging(), values(*case), verbose=False)[0] for case in cases]
        predicted = [[x for batch in ddp().predict(Averaging(), values(*case)) or [] for x in batch] for case in cases]
        stream = DataLoader(Stream(torch.arange(7.0)[:5] if rank() == 0 else torch.arange(7.0)[4 + rank() :: size - 1]))
        return tested, predicted, ddp().test(Averaging(), [stream, values(3)], verbose=False)

    results = on_ranks(work, size)
    for tested, _, (streamed, second) in results:
        for (count, _), found in zip(cases, tested, strict=True):
            mean, last = (count - 1) / 2, count - 1
            sums = {"sum": mean * count, "max": last, "min": 0, "ranks": (size - 1) / 2}
            assert found == {"mean_epoch": mean, "metric": mean, **sums}
        assert (streamed["mean_epoch/dataloader_idx_0"], second["mean_epoch/dataloader_idx_1"]) == (3, 1)
    for index, (count, _) in enumerate(cases):
        assert sorted(x for _, predicted, _ in results for x in predicted[index]) == list(range(count))


def test_a_value_without_sync_dist_is_the_ranks_own_with_a_warning():
    def work():
        model = module(test_step=lambda self, batch: self.log("own", batch.mean()))
        with pytest.warns(UserWarning, match="sync_dist=True") if rank() == 0 else torch.no_grad():
            return ddp().test(model, values(4), verbose=False)

    assert on_ranks(work) == [[{"own": 1}], [{"own": 2}]]


class Ranking(L.Module):
    def __init__(self, metric):
        super().__init__()
        self.metric = metric

    def test_step(self, batch):
        queries = [batch.long() * 0] if isinstance(self.metric, RetrievalMRR) else []
        self.metric.update(batch / 8, batch.long() % 2, *queries)
        self.log("metric", self.metric)


def test_metric_objects_that_keep_lists():
    def work():
        areas = [ddp().test(Ranking(BinaryAUROC()), values(count), verbose=False)[0]["metric"] for count in (2, 5)]
        even = ddp().test(Ranking(RetrievalMRR()), values(3), verbose=False)[0]["metric"]
        return areas, even, [caught(ddp().test, Ranking(RetrievalMRR()), values(count)) for count in (2, 5)]

    for areas, even, errors in on_ranks(work, 3):
        assert (areas, even) == ([1, 0.5], 0.5)
        assert all("needs as many entries on every rank" in error for error in errors)


def test_one_rank_can_test_alone_afterwards():
    def work():
        ddp().test(model := Averaging(), values(4), verbose=False)
        alone = trainer(devices=1).test(model, values(7), verbose=False)[0]["metric"] if rank() == 0 else None
        return alone, ddp().test(model, values(4), verbose=False)[0]["metric"]

    assert on_ranks(work, patience=30) == [(3, 1.5), (None, 1.5)]


def test_validation_in_fit_equals_that_of_one_process():
    def built():
        model = module(validation_step=lambda self, batch: self.log("val", self.loss(batch), sync_dist=True))
        model.net[1] = torch.nn.BatchNorm1d(4)
        return model

    def work():
        (fitted := ddp(num_sanity_val_steps=2)).fit(model := built(), loader(), loader(3, short_last=True))
        return float(fitted.callback_metrics["val"]), model.state_dict()

    (first, state), (second, _) = on_ranks(work)
    (alone := built()).load_state_dict(state)
    assert first == second == pytest.approx(trainer().validate(alone, loader(3, short_last=True))[0]["val"])


def test_testing_alone_uses_the_first_ranks_weights():
    def work():
        model = Regression()
        model.net[0].bias.data += rank()
        return ddp().predict(model, [(torch.ones(1, 3),)])[0].item()

    assert on_ranks(work) == [Regression()(torch.ones(1, 3)).item()] * 2


@pytest.mark.parametrize(
    ("collective", "batch_size", "message"),
    [
        (lambda self, batch: self.all_gather(batch), 1, "Evaluation does not pad, so a rank may have a batch fewer"),
        (lambda self, batch: self.all_gather(batch), 2, "they have (2,) torch.float32, (1,) torch.float32"),
        (lambda self, batch: dist.all_reduce(batch), 1, "Rank 0 has begun a collective that the others passed"),
    ],
    ids=["a batch fewer", "a smaller batch", "torch's own"],
)
def test_a_step_with_a_collective_works_on_even_shards_and_is_refused_on_uneven_ones(collective, batch_size, message):
    def work():
        model, dataset = module(test_step=collective), values(7).dataset
        ddp().test(model, values(8, batch_size))
        ddp().test(model, DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset)))
        return caught(ddp().test, model, values(7, batch_size))

    for error in on_ranks(work):
        assert message in error


class Pairs:
    def __iter__(self):
        return iter([[0, 6], [1, 5], [2, 4], [3]])

    def __len__(self):
        return 4


class OwnArguments(DataLoader):
    def __init__(self, count):
        super().__init__(range(count), batch_size=2)


@pytest.mark.parametrize(
    "given",
    [
        DataLoader(range(7), batch_size=None),
        DataLoader(range(7), batch_size=2, shuffle=True),
        DataLoader(range(9), batch_size=2, sampler=SubsetRandomSampler(range(7))),
        DataLoader(range(7), batch_sampler=BatchSampler(SequentialSampler(range(7)), 2, False)),
        DataLoader(range(7), batch_sampler=Pairs()),
        OwnArguments(7),
    ],
    ids=["unbatched", "shuffled", "random subset", "batch sampler", "own batch sampler", "subclass"],
)
def test_the_shards_of_each_kind_of_loader(given):
    def samples(each):
        return [number for batch in each for number in torch.as_tensor(batch).flatten().tolist()]

    evaluated, trained = ([shard(given, number, 3, training) for number in range(3)] for training in (False, True))
    assert sorted(number for each in evaluated for number in samples(each)) == list(range(7))
    assert {number for each in trained for number in samples(each)} == set(range(7))
    assert len({len(each) for each in trained}) == 1
    assert all(len(each) == len(list(each)) and type(each) is type(given) for each in (*evaluated, *trained))
    assert sorted(samples(given)) == list(range(7))


def test_collections_are_shared_out_and_what_is_shared_already_is_left():
    own = DataLoader(range(4), sampler=DistributedSampler(range(4), 2, 0))
    combined = shard(L.CombinedLoader({"a": [values(4)], "b": own}, "max_size"), 1, 2, False)
    assert (combined.mode, combined.iterables["b"]) == ("max_size", own)
    assert [batch.item() for batch in combined.iterables["a"][0]] == [1, 3]
    with pytest.raises(L.MisconfigurationException, match="use_distributed_sampler=False"):
        shard(DataLoader(range(4), sampler=iter(range(4))), 0, 2, True)

"""Every sample is evaluated once, however the module and the data are shared out."""

from functools import cache

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import reference_trainer as L
from tests.distributed.forks import on_ranks, rank
from tests.sharding.programs import Network, alone, assert_close, by_data, by_tensor, fitted, fsdp, sharded


def samples(count):
    return DataLoader(TensorDataset(torch.arange(count * 3.0).view(count, 3) / 9, torch.ones(count, 1)))


class Counting(Network):
    example_input_array = torch.ones(1, 3)

    def __init__(self, count):
        super().__init__()
        self.count = count
        self.total = torchmetrics.SumMetric()

    def val_dataloader(self):
        return samples(self.count)

    def validation_step(self, batch):
        super().validation_step(batch)
        for _ in range(round(batch[0][0, 0].item() * 3) % 3):  # As in generating, the samples take different times.
            self.blocks[1](torch.ones(5))
        self.log("in step", 1.0, on_step=True, on_epoch=False, sync_dist=True)
        self.total.update(1)
        self.log("by a metric", self.total)
        self.log("by a sum", 1.0, reduce_fx="sum", sync_dist=True)

    def predict_step(self, batch):
        return batch[0][0, 0].item(), self(batch[0]).item()


def run(make, count):
    model, running = Counting(count), make()
    weights = fitted(running, model)
    with torch.inference_mode():
        metrics = running.validate(model, verbose=False)[0]
    return weights, metrics, running.predict(model, samples(count))


@cache
def run_alone(count):
    return run(lambda: alone(limit_train_batches=2), count)


@pytest.mark.parametrize(("strategy", "size", "peers"), [(fsdp, 3, 1), (by_data, 2, 1), (by_tensor, 4, 2)])
def test_uneven_shares_give_what_one_process_does(strategy, size, peers):
    def work():
        flags = {"enable_model_summary": True, "limit_train_batches": 2}
        return [run(lambda: sharded(strategy(), **flags), count) for count in (1, 5)]  # With one, a rank has no batch.

    by_rank = on_ranks(work, size)
    for number, count in enumerate((1, 5)):
        weights, metrics, predictions = run_alone(count)
        assert (metrics["by a metric"], metrics["by a sum"]) == (count, count)
        for found in by_rank:
            assert_close(found[number][:2], (weights, metrics))
        assert_close(sorted(pair for found in by_rank[::peers] for pair in found[number][2]), predictions)


def test_ranks_that_split_a_layer_get_the_same_samples_and_random_numbers():
    class Augmented(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.tensor([index, torch.rand(()), 0]), torch.ones(1)

    class Noting(Network):
        def train_dataloader(self):
            return DataLoader(Augmented(), batch_size=2, shuffle=True, num_workers=1)

        def training_step(self, batch):
            self.seen += [(*sample.tolist(), torch.rand(()).item()) for sample in batch[0]]
            return self.loss(batch)

    def work():
        model = Noting()
        model.seen = []
        L.seed_everything(rank(), workers=True, verbose=False)
        sharded(by_tensor(), max_epochs=1).fit(model)
        return model.seen, model.device_mesh.mesh.tolist()

    (first, mesh), (second, _), (third, _), (fourth, _) = on_ranks(work, 4)
    assert mesh == [[0, 1], [2, 3]]
    assert (first, third) == (second, fourth)
    assert sorted(sample[0] for sample in first + third) == list(range(8))
    assert len({sample[1] for sample in first + third}) == 8


def test_batch_statistics_are_the_first_ranks_or_those_of_all():
    class Normalized(Network):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(self.first, nn.BatchNorm1d(5))

    def work():
        return [fitted(sharded(fsdp(), sync_batchnorm=is_synced), Normalized()) for is_synced in (False, True)]

    first, second = on_ranks(work)
    assert_close(first[0], second[0], tolerance=0)
    assert_close(second[1], fitted(alone(), Normalized()), tolerance=1e-4)

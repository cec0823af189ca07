"""Stopping for a signal, and resuming, on several ranks."""

import os
import signal
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

import reference_trainer as L
from tests.distributed.forks import HANG, caught, ddp, on_ranks, rank
from tests.programs import Regression, trainer, weights
from tests.trainer.helpers import callback
from tests.trainer.noisy import LOADERS, Noisy, Samples, draw

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


class Shared(Noisy):
    """Adds what differs between ranks: running statistics, a `sync_dist` mean, and enough weights to round."""

    def __init__(self, train):
        super().__init__(train, val=lambda: DataLoader(Samples(6)))
        self.net[0] = torch.nn.Sequential(torch.nn.Linear(3, 32), torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 4))

    def training_step(self, batch, batch_idx):
        self.log("shared", draw(), on_step=False, on_epoch=True, sync_dist=True)
        self.events.append(self.net[0][1].running_mean.tolist() if batch_idx % 2 else None)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.events.append(self.trainer.callback_metrics["shared"].item())
        super().on_train_epoch_end()


class SometimesUnused(Shared):
    def __init__(self, train):
        super().__init__(train)
        self.extra = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + (0 if batch_idx % 2 else self.extra.sum() * draw())


class Thawing(Shared):
    def __init__(self, train):
        super().__init__(train)
        self.net[0].requires_grad_(False)

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(True)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # Shares out the loader before the checkpoint's seed is known.
        return super().configure_optimizers()


def run(model, path=None, **flags):
    warnings.filterwarnings("error", "Resuming")
    L.seed_everything(rank() + 10 * bool(path), verbose=False)
    ddp(**{"max_epochs": 2, "accumulate_grad_batches": 2, **flags}).fit(model, ckpt_path=path)
    return model


def weighted():
    sampler = WeightedRandomSampler(range(1, 13), 12, generator=torch.Generator().manual_seed(0))
    return DataLoader(Samples(12), batch_size=2, sampler=sampler)


@pytest.mark.parametrize(
    ("size", "kind", "train"),
    [
        (2, Shared, lambda: LOADERS["shuffled"](count=12)),
        (3, Shared, lambda: LOADERS["shuffled"](count=18)),
        (2, Shared, LOADERS["stateful"]),
        (2, Shared, LOADERS["unsized"]),
        (2, SometimesUnused, weighted),
        (3, Thawing, lambda: LOADERS["shuffled"](count=18)),
    ],
    ids=["two ranks", "three ranks", "stateful", "unsized", "unused parameters and a sampler of its own", "thawing"],
)
def test_resuming_is_exact_from_each_batch_and_the_end_of_an_epoch(size, kind, train):
    def work():
        saved = []

        def save(self, fitting, model, *args):
            saved.append((f"{len(saved)}.ckpt", len(model.events)))
            fitting.save_checkpoint(saved[-1][0])

        saver = callback(on_train_batch_end=save, on_train_epoch_end=save, _reads_epoch_metrics=True)
        strategy = "ddp_find_unused_parameters_true" if kind is SometimesUnused else "ddp"
        whole = run(kind(train), callbacks=saver, strategy=strategy)
        for path, done in saved[: len(saved) // 2 + 1]:
            resumed = run(kind(train), path, strategy=strategy)
            assert resumed.events == whole.events[done:], path
            assert weights(resumed) == weights(whole), path
        return len(saved), whole.events

    (count, first), (_, second), *_ = on_ranks(work, size)
    assert count >= 6
    assert first != second


@pytest.mark.parametrize(
    ("hook", "number"),
    [("on_before_backward", signal.SIGTERM), ("on_validation_batch_start", signal.SIGINT)],
)
def test_a_signal_to_one_rank_stops_all_and_nothing_is_lost(hook, number):
    def send(self, fitting, *args):
        if rank() == 1:
            os.kill(os.getpid(), number)
            os.kill(os.getpid(), number)  # As from both a scheduler and the launcher.

    def teardown(self, fitting, model, stage):
        model.torn_down = model.all_gather(rank()).tolist()

    def work():
        train = LOADERS["shuffled"]
        stopper, stopped = callback(teardown=teardown, **{hook: send}), Shared(train)
        assert caught(run, stopped, callbacks=stopper, enable_checkpointing=True) == f"SystemExit: {128 + number}\n"
        assert weights(run(Shared(train), "checkpoints/last.ckpt")) == weights(run(Shared(train)))
        return stopped.torn_down

    assert on_ranks(work) == [[0, 1]] * 2


@pytest.mark.parametrize("handing_over", [False, True])
def test_a_signal_that_kills_one_ranks_workers_during_a_fetch(handing_over):
    class Slow(Samples):
        def __getitem__(self, index):
            self.fetches = getattr(self, "fetches", 0) + 1
            if rank() == 1 and self.fetches == 3 and not (handing_over or Path("checkpoints/last.ckpt").exists()):
                Path("fetching").touch()
                time.sleep(HANG)
            return super().__getitem__(index)

    class Killing(L.profilers.Profiler):
        def start(self, action_name):
            if rank() == 1 and action_name.endswith("train_dataloader_next") and model.events:
                batches = model.trainer.data_fetcher.loader_iters[0]
                # Between two fetches a worker holds a lock, which torch's shutdown would wait for after its death.
                while not (batches._data_queue._reader.poll() if handing_over else Path("fetching").exists()):
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGTERM)
                batches._workers[0].kill()
                batches._workers[0].join()

        def stop(self, action_name):
            """Only the start of a fetch matters."""

    def train():
        return DataLoader(Slow(), batch_size=2, num_workers=1)

    def work():
        # Or torch would take five seconds to find the worker dead.
        torch.utils.data.dataloader._MultiProcessingDataLoaderIter._try_get_data.__defaults__ = (0.1,)
        assert caught(run, model, enable_checkpointing=True, profiler=Killing()) == "SystemExit: 143\n"
        return weights(run(Shared(train), "checkpoints/last.ckpt")) == weights(run(Shared(train)))

    model = Shared(train)
    assert on_ranks(work) == [True, True]


def test_another_world_size_goes_on_after_as_many_samples_with_a_warning():
    class Noting(Regression):
        def training_step(self, batch, batch_idx):
            self.seen = [*getattr(self, "seen", []), int(batch[0][0, 0] * 8)]
            return self.loss(batch)

    data = DataLoader(Samples(12, augmented=False))

    def start():
        L.seed_everything(rank() + 1)
        (fitted := ddp(max_steps=3)).fit(model := Noting(), data)
        fitted.save_checkpoint("two.ckpt")
        return model.seen

    def go_on(fitted):
        with pytest.warns(UserWarning, match=f"world size is 2, and this run's is {fitted.world_size}"):
            fitted.fit(model := Noting(), data, ckpt_path="two.ckpt")
        return model.seen

    shards = [*on_ranks(start), *on_ranks(lambda: go_on(ddp()), 3)]
    assert sorted(number for shard in shards for number in shard) == list(range(12))
    assert len(go_on(trainer())) == 6

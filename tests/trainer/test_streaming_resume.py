"""After a resume, streaming loaders give the uninterrupted run's batches in every later epoch, or warn."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import webdataset
from torch.utils.data import DataLoader, IterableDataset, Sampler, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from reference_trainer import CombinedLoader
from tests.trainer.noisy import Noisy, Samples
from tests.trainer.streams import STREAMS, hub_stream, pair, stateful
from tests.trainer.test_exact_resume import check, run

pytestmark = pytest.mark.filterwarnings("ignore", "error:Resuming", "ignore:Resuming.*inside persistent workers")
EVERYWHERE = ["on_train_epoch_start", "on_train_batch_end", "on_train_epoch_end"]


def check_from(new_model, points=slice(0, 12), **flags):
    flags = {"max_epochs": 3, "num_sanity_val_steps": 0, **flags}
    whole, saved = run(new_model(), hooks=EVERYWHERE, **flags)
    assert saved[points]
    for path, done in saved[points]:
        check(whole, new_model, path, done, **flags)


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("kind", STREAMS)
def test_from_every_point(kind, limit):
    check_from(lambda: Noisy(STREAMS[kind]), limit_train_batches=limit)


@pytest.mark.parametrize("kind", STREAMS)
def test_resumed_twice_in_one_epoch(kind):
    def new_model():
        return Noisy(STREAMS[kind])

    whole, saved = run(new_model(), hooks=["on_train_batch_end"])
    for path, more in check(whole, new_model, *saved[0], hooks=["on_train_batch_end"])[:3]:
        check(whole, new_model, path, saved[0][1] + more)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_hub_stream_in_workers(persistent):
    check_from(
        lambda: Noisy(lambda: stateful(hub_stream(2), num_workers=2, persistent_workers=persistent)), slice(2, 6, 3)
    )


def test_a_hub_stream_that_is_cycled():
    check_from(
        lambda: Noisy(
            lambda: CombinedLoader([stateful(hub_stream()), stateful(hub_stream().repeat(2))], "max_size_cycle")
        ),
        slice(2, 4),
    )


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_hub_stream_that_a_hook_tells_the_epoch(kind):
    class Model(Noisy):
        def __init__(self):
            self.stream = hub_stream(4)
            super().__init__(lambda: kind(self.stream, batch_size=2, collate_fn=pair))

        def on_train_epoch_start(self):
            self.stream.set_epoch(self.current_epoch)

    check_from(Model, slice(5, 12))


def test_a_hub_streams_shuffle_buffer_is_not_in_its_state():
    with pytest.raises(UserWarning, match="shuffle buffer"):
        check_from(lambda: Noisy(lambda: stateful(hub_stream().repeat(3).shuffle(seed=0, buffer_size=3))))


@pytest.fixture(scope="module")
def chunks(tmp_path_factory):
    """In litdata's format. Its writer is told of no cloud and no other process."""
    cache = pytest.importorskip("litdata.streaming.cache").Cache(
        str(folder := tmp_path_factory.mktemp("chunks")), chunk_size=2
    )
    for number in range(8):
        cache[number] = {"number": number}
    cache.done()
    cache.merge()
    return str(folder)


@pytest.mark.parametrize("limit", [None, 3])
def test_litdata(chunks, limit):
    import litdata

    def loader():
        return litdata.StreamingDataLoader(
            litdata.StreamingDataset(chunks, shuffle=True), batch_size=2, collate_fn=pair
        )

    check_from(lambda: Noisy(loader), limit_train_batches=limit)


def test_a_loader_that_never_forgets_its_state_draws_a_warning():
    class Sticky:
        start = position = 0

        def __iter__(self):
            for number in range(self.start + 1, 6):
                self.position = number
                yield pair([{"number": number}])

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.start = self.position = state["position"]

    for point in (1, 4):
        with pytest.raises(UserWarning, match="each epoch now leaves out"):
            check_from(lambda: Noisy(Sticky), slice(point, point + 1))


class Shuffler(Sampler):
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 8

    def __iter__(self):
        order = list(range(8))
        self.generator.shuffle(order)
        return iter(order)


class CountingStream(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return (Samples()[index] for index in random.Random(self.epoch).sample(range(8), 8))


class Augmenting(Samples):
    def __init__(self):
        super().__init__()
        self._noise = torch.Generator().manual_seed(0)

    def __getitem__(self, index):
        return torch.rand(3, generator=self._noise), torch.ones(1)


class FileList(IterableDataset):
    def __init__(self):
        self.files = list(range(8))

    def __iter__(self):
        random.shuffle(self.files)
        return (Samples()[index] for index in self.files)


def shards():
    for shard in range(4):
        with webdataset.TarWriter(f"{shard}.tar") as writer:
            for number in (2 * shard, 2 * shard + 1):
                writer.write({"__key__": str(number), "cls": number})
    files = webdataset.WebDataset("{0..3}.tar", shardshuffle=4, detshuffle=True, seed=1)
    rows = files.shuffle(3, rng=random.Random(1)).decode().map(lambda row: {"number": row["cls"]})
    return DataLoader(rows, 2, collate_fn=pair)


OWN_STATE = {
    "shuffled in place": lambda: DataLoader(FileList(), 2),
    "webdataset": shards,
    "in a loader with state": lambda: StatefulDataLoader(Samples(), 2, sampler=Shuffler(np.random.default_rng(0))),
    "numpy": lambda: DataLoader(Samples(), 2, sampler=Shuffler(np.random.default_rng(0))),
    "legacy numpy": lambda: DataLoader(Samples(), 2, sampler=Shuffler(np.random.RandomState(0))),
    "python": lambda: DataLoader(Samples(), 2, sampler=Shuffler(random.Random(0))),
    "global": lambda: DataLoader(Samples(), 2, sampler=Shuffler(random)),
    "epoch counter": lambda: DataLoader(CountingStream(), 2),
    "dataset": lambda: DataLoader(Subset(Augmenting(), range(8)), 2),
}


@pytest.mark.parametrize("kind", OWN_STATE)
def test_generators_and_counters_that_are_attributes_come_back(kind):
    check_from(lambda: Noisy(OWN_STATE[kind]), slice(2, 10))


@pytest.mark.parametrize("point", [4, 5], ids=["last batch", "epoch end"])
def test_a_sampler_whose_generator_cannot_be_found_draws_a_warning(point):
    def loader():
        seeds = itertools.count()
        hidden = SimpleNamespace(shuffle=lambda order: random.Random(next(seeds)).shuffle(order))
        return DataLoader(Samples(), 2, sampler=Shuffler(hidden))

    with pytest.raises(UserWarning, match="a sampler shuffles with state that is not saved"):
        check_from(lambda: Noisy(loader), slice(point, point + 1))

"""Whatever a loader shuffles or augments with comes back, and its working memory is left alone."""

import itertools
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler, random_split
from torchdata.stateful_dataloader import StatefulDataLoader

from reference_trainer._resume import plain_numbers
from tests.programs import Regression, trainer, with_hooks
from tests.trainer.noisy import Noisy, ResumableFlow, Samples, draw
from tests.trainer.shuffling import PLAIN, SHUFFLING, CountedPasses, Indexed, Jitter, OwnList, Records, Transformed
from tests.trainer.test_exact_resume import Saver, check, run

pytestmark = pytest.mark.filterwarnings("ignore", "error:Resuming")
EVERYWHERE = ["on_train_batch_end", "on_train_epoch_end"]


class Reshuffling(Noisy):
    def on_train_epoch_start(self):
        if reshuffle := getattr(self.trainer.train_dataloader.dataset, "reshuffle", None):
            reshuffle()


def check_from(new_model, points=(1, 4, 6, 8, 9), hooks=EVERYWHERE, **flags):
    flags = {"max_epochs": 3, **flags}
    whole, saved = run(new_model(), hooks=hooks, **flags)
    for point in points:
        again = check(whole, new_model, *saved[point], hooks=hooks, **flags)
    check(whole, new_model, again[0][0], saved[points[-1]][1] + again[0][1], **flags)


@pytest.mark.parametrize("kind", SHUFFLING)
def test_from_inside_an_epoch_and_from_its_end(kind):
    check_from(lambda: Reshuffling(SHUFFLING[kind]))


@pytest.mark.parametrize("kind", ["rows", "helpers", "lazy generator", "queues by class", "globals"])
def test_with_a_lookahead_and_epochs_that_are_cut_short(kind):
    check_from(lambda: Reshuffling(SHUFFLING[kind]), (3, 4), prefetch_batches=2, limit_train_batches=3)


@pytest.mark.parametrize("kind", ["chained transform", "queues by class", "stream's counter", "assigned globals"])
def test_as_a_validation_loader(kind):
    check_from(lambda: Noisy(val=SHUFFLING[kind]), (4, 6), limit_val_batches=3)


def test_with_workers_and_in_a_loader_with_state():
    check_from(lambda: Reshuffling(lambda: DataLoader(OwnList(), 2, num_workers=1)), (6,))
    check_from(lambda: Reshuffling(lambda: StatefulDataLoader(OwnList(), 2)), (4, 6))
    check_from(lambda: Noisy(lambda: StatefulDataLoader(Transformed(Jitter()), 2, shuffle=True)), (4, 6))
    check_from(lambda: Noisy(lambda: StatefulDataLoader(CountedPasses(), 2)), (4, 6))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_validation_stream_goes_on_where_it_was(kind):
    check_from(lambda: Noisy(val=lambda: kind(ResumableFlow(), 2)), (4, 6), limit_val_batches=1)


def test_a_validation_loader_whose_position_only_its_state_has():
    class Endless:
        def __init__(self):
            self.load_state_dict({"next": 0})

        def __iter__(self):
            return (torch.utils.data.default_collate([PLAIN[number]]) for number in self.numbers)

        def state_dict(self):
            return {"next": int(repr(self.numbers)[len("count(") : -1])}

        def load_state_dict(self, state):
            self.numbers = itertools.count(state["next"])

    check_from(lambda: Noisy(val=Endless), (4, 6), limit_val_batches=2)


@pytest.mark.parametrize("sanity", [0, 2])
@pytest.mark.parametrize("flags", [{"reload_dataloaders_every_n_epochs": 1}, {"check_val_every_n_epoch": 2}], ids=str)
def test_what_a_val_dataloader_draws(flags, sanity):
    def drawing():
        return DataLoader(TensorDataset(torch.rand(2, 3), torch.rand(2, 1)), 2)

    hooks = [*EVERYWHERE, "on_validation_start", "on_validation_end"]
    check_from(lambda: Noisy(val=drawing), range(4, 12), hooks, num_sanity_val_steps=sanity, **flags)


def test_what_the_transfer_hooks_draw_when_they_run_ahead():
    class Augmenting(Noisy):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] + draw() / 8, batch[1]]

    check_from(Augmenting, range(7), overlap_transfer=True, val_check_interval=2)


def test_a_dataset_that_outlasts_its_reloaded_loaders():
    class Reloading(Noisy):
        def __init__(self):
            super().__init__(self.shuffled)
            self.data = Records()
            self.noise = torch.Generator().manual_seed(0)

        def shuffled(self):
            self.data.reshuffle()
            return DataLoader(self.data, 2)

        def on_train_batch_start(self, batch, batch_idx):
            batch[0].add_(torch.rand((), generator=self.noise))

    check_from(Reloading, reload_dataloaders_every_n_epochs=1)


def test_a_samplers_weights_that_the_steps_change():
    class Mining(Noisy):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.train_dataloader.sampler.weights[batch_idx] += outputs["loss"].item()

    check_from(lambda: Mining(lambda: DataLoader(PLAIN, 2, sampler=WeightedRandomSampler([1] * 8, 8))))


def test_files_that_are_listed_in_another_order_at_each_start():
    def listed():
        (data := Records()).records.sort(key=lambda _: random.SystemRandom().random())
        return DataLoader(data, 2)

    check_from(lambda: Reshuffling(listed), (4, 6))


@pytest.mark.parametrize("make", [list, np.array, lambda numbers: [f"{number}.png" for number in numbers]])
def test_a_million_entries_take_a_few_bytes_each(make):
    class Large(Indexed):
        def __init__(self):
            self.entries = make(range(1_000_000))

        def __getitem__(self, at):
            return PLAIN[int(str(self.entries[at]).removesuffix(".png")) % 64]

        def reshuffle(self):
            np.random.shuffle(self.entries)

    def new_model():
        return Reshuffling(lambda: DataLoader(Large(), 2))

    whole, saved = run(new_model(), hooks=["on_train_epoch_end"])
    check(whole, new_model, *saved[0])
    assert saved[0][0].stat().st_size < 8_000_000


def test_samples_stay_out_of_the_checkpoint():
    class Secrets(Records):
        def __init__(self):
            self.records = [(f"patient number {number}", number) for number in range(8)]

    _, saved = run(Reshuffling(lambda: DataLoader(Secrets(), 2)), hooks=["on_train_epoch_end"])
    assert b"patient" not in saved[0][0].read_bytes()


class Sharded(Indexed):
    """Notes which shard it has open, and which samples it has cached."""

    def __init__(self):
        self.open_shard = -1
        self.rows = None
        self.is_cached = np.zeros(8, bool)
        self.cache = [None] * 8

    def __getitem__(self, at):
        if not self.is_cached[at]:
            self.open(at // 4)
            self.cache[at] = self.rows[at % 4]
            self.is_cached[at] = True
        return self.cache[at]

    def open(self, shard):
        if shard != self.open_shard:
            self.rows = [PLAIN[4 * shard + offset] for offset in range(4)]
            self.open_shard = shard


def test_notes_about_what_is_loaded_are_not_restored_without_it():
    check_from(lambda: Noisy(lambda: DataLoader(Sharded(), 2, shuffle=True)))


def test_data_that_a_hook_has_replaced_is_pointed_out_and_keeps_its_own_labels():
    class Rotating(Indexed):
        def __init__(self):
            self.inputs, self.labels = [torch.zeros(3)] * 8, [0] * 8

        def __getitem__(self, at):
            assert self.inputs[at][0] == self.labels[at]
            return self.inputs[at], torch.ones(1)

        def reshuffle(self):
            self.labels = [label + 1 for label in self.labels]
            self.inputs = [row + 1 for row in self.inputs]

    _, saved = run(Reshuffling(lambda: DataLoader(Rotating(), 2)), hooks=["on_train_batch_end"])
    with pytest.warns(UserWarning, match=r"in a Rotating, \['inputs'\] had been replaced"):
        run(Reshuffling(lambda: DataLoader(Rotating(), 2)), saved[1][0])


def test_an_attribute_that_training_never_changed_can_be_set_otherwise():
    def model(count):
        return Noisy(lambda: DataLoader(Samples(count), 2))

    _, saved = run(model(8), hooks=["on_train_epoch_end"])
    resumed, _ = run(model(4), saved[0][0])
    assert [event[0] for event in resumed.events].count("train") == 2


def test_a_random_split_that_was_not_seeded_is_pointed_out():
    def model(seed):
        part = random_split(Samples(64), [8, 56], torch.Generator().manual_seed(seed))[0]
        return Noisy(lambda: DataLoader(part, 2))

    _, saved = run(model(0), hooks=["on_train_epoch_end"])
    with pytest.warns(UserWarning, match="a `Subset` has other samples"):
        run(model(1), saved[0][0])


@pytest.mark.parametrize("stage", ["train", "val"])
def test_a_stream_that_reads_from_one_iterator_is_pointed_out(stage):
    class Continuing(IterableDataset):
        def __init__(self):
            self.numbers = itertools.count()

        def __iter__(self):
            return (PLAIN[number] for number in itertools.islice(self.numbers, 4))

    _, saved = run(Noisy(**{stage: lambda: DataLoader(Continuing(), 2)}), hooks=["on_train_epoch_end"])
    with pytest.warns(UserWarning, match="reads from an iterator"):
        run(Noisy(**{stage: lambda: DataLoader(Continuing(), 2)}), saved[0][0])


def test_a_saved_order_cannot_name_a_function():
    with pytest.raises(Exception, match=r"names os\.getcwd"):
        plain_numbers.unpack(b"cos\ngetcwd\n(tR.")


@pytest.mark.parametrize("count", [4, 16])
def test_an_order_is_not_forced_on_more_or_fewer_samples(count):
    class Drawn(OwnList):
        def __init__(self, count):
            self.order = np.arange(count)[::-1].copy()

        def __len__(self):
            return len(self.order)

    _, saved = run(Reshuffling(lambda: DataLoader(Drawn(8), 2)), hooks=["on_train_epoch_end"])
    resumed, _ = run(Reshuffling(lambda: DataLoader(Drawn(count), 2)), saved[0][0])
    assert [event[0] for event in resumed.events].count("train") == count // 2


def test_what_the_start_of_training_sets_up_is_the_new_processs_own():
    class Prepared(Indexed):
        is_ready, folder, gain = False, "", 1

        def prepare(self):
            if not self.is_ready:
                self.open_file = lambda at: PLAIN[at * self.gain]
                self.is_ready = True

        def __getitem__(self, at):
            assert self.folder == scratch[-1]
            return self.open_file(at)

    class Preparing(Noisy):
        def on_train_start(self):
            scratch.append(f"scratch/{len(scratch)}")
            data = self.trainer.train_dataloader.dataset
            data.prepare()
            data.folder = scratch[-1]
            if self.global_step == 0:
                data.gain = 2

    scratch = []
    check_from(lambda: Preparing(lambda: DataLoader(Prepared(), 2)))


def test_objects_that_resist_being_looked_at_do_no_harm():
    class Configuration:
        def __getattr__(self, name):
            raise KeyError(name)

        def __iter__(self):
            raise AssertionError

    class Lazy(list):
        def __getitem__(self, at):
            raise AssertionError

        __iter__ = __len__ = __getitem__

    def loader():
        data = OwnList()
        vars(data).update(
            settings=Configuration(), lazy=Lazy([1]), gone=weakref.proxy(Lazy()), ragged=[1, 0] * 40 + [[]]
        )
        return DataLoader(data, 2)

    check_from(lambda: Reshuffling(loader), (6,))


def test_a_stream_that_carries_samples_into_the_next_pass_is_pointed_out():
    class Buffering(IterableDataset):
        def __init__(self):
            self.waiting = []

        def __iter__(self):
            for number in range(6):
                self.waiting.append(PLAIN[number])
                if len(self.waiting) > 2:
                    yield self.waiting.pop(0)

    def new_model():
        return Noisy(lambda: DataLoader(Buffering(), 2))

    _, saved = run(new_model(), hooks=["on_train_epoch_end"])
    with pytest.warns(UserWarning, match="carries samples from one pass to the next"):
        run(new_model(), saved[0][0])


class Cursor(IterableDataset):
    """Its running pass reads the position from an attribute. It starts each pass anew, or rewinds at its end."""

    def __init__(self, rewinds):
        self.rewinds = rewinds
        self.upcoming = 0

    def __iter__(self):
        if not self.rewinds:
            self.upcoming = 0
        while self.upcoming < 4:
            self.upcoming += 1
            yield torch.full((2, 3), float(self.upcoming)), torch.ones(2, 1)
        self.upcoming = 0


def cursor_run(rewinds, path=None, hooks=(), **flags):
    def training_step(self, batch):
        seen.append(int(batch[0][0, 0]))
        return self.loss(batch)

    seen = []
    saver = Saver(hooks)
    fitted = trainer(max_epochs=2, callbacks=saver, **flags)
    fitted.fit(with_hooks(Regression, training_step=training_step)(), DataLoader(Cursor(rewinds), None), ckpt_path=path)
    return seen, fitted, [path for path, _ in saver.saved]


@pytest.mark.parametrize("rewinds", [False, True])
@pytest.mark.parametrize("lookahead", [0, 1, 2])
def test_a_streams_cursor_loses_no_batch_to_a_checkpoint_from_inside_one(rewinds, lookahead):
    warnings.filterwarnings("ignore", "Resuming.*middle of a batch")
    whole, _, saved = cursor_run(rewinds, hooks=["on_train_batch_start"], prefetch_batches=lookahead)
    assert whole == [1, 2, 3, 4] * 2
    for done, path in enumerate(saved):
        assert cursor_run(rewinds, path, prefetch_batches=lookahead)[0] == whole[done:], done


@pytest.mark.parametrize("rewinds", [False, True])
@pytest.mark.parametrize("lookahead", [0, 1, 2])
def test_a_streams_cursor_repeats_no_batch_after_a_step_limit(rewinds, lookahead):
    for steps in range(1, 8):
        first, fitted, _ = cursor_run(rewinds, max_steps=steps, prefetch_batches=lookahead)
        fitted.save_checkpoint("cut.ckpt")
        assert first + cursor_run(rewinds, "cut.ckpt", prefetch_batches=lookahead)[0] == [1, 2, 3, 4] * 2, steps

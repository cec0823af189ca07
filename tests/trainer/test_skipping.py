"""A resumed epoch loads no batch that it does not train on, wherever that is still exact."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from reference_trainer._resume import replay
from tests.trainer.noisy import LOADERS, Noisy, Samples
from tests.trainer.test_exact_resume import check, run

pytestmark = pytest.mark.filterwarnings("error:Resuming", "ignore:This DataLoader will create")
FLAGS = {"max_epochs": 2, "limit_val_batches": 0}


class Counting(Samples):
    loaded = 0

    def __getitem__(self, index):
        self.loaded += 1
        return super().__getitem__(index)


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("point", [7, 17])
def test_samples_that_were_trained_on_are_not_loaded(point, prefetch):
    def new_model():
        datasets.append(Counting(20))
        return Noisy(lambda: DataLoader(datasets[-1], 2, shuffle=True))

    datasets = []
    whole, saved = run(new_model(), hooks=["on_train_batch_end"], prefetch_batches=prefetch, **FLAGS)
    check(whole, new_model, *saved[point], prefetch_batches=prefetch, **FLAGS)
    assert datasets[-1].loaded == 2 * (19 - point)


def test_a_dataset_that_reaches_a_generator_of_its_own_goes_on_from_its_state():
    def loader():
        noise = np.random.default_rng(0)

        class Augmented(Samples):
            def __getitem__(self, index):
                return torch.full((3,), noise.random()), torch.ones(1)

        return DataLoader(Augmented(), 2)

    whole, saved = run(Noisy(loader), hooks=["on_train_batch_end"], **FLAGS)
    check(whole, lambda: Noisy(loader), *saved[2], **FLAGS)


def batches_of(model):
    return [event[3] for event in model.events if event[0] == "train"]


def test_without_a_replay_workers_go_on_with_the_right_samples():
    def new_model():
        return Noisy(lambda: DataLoader(Samples(12, augmented=False), 2, shuffle=True, num_workers=1))

    whole, saved = run(new_model(), hooks=["on_train_batch_end"], **FLAGS)
    with pytest.warns(UserWarning, match="the right samples, but other random augmentations"):
        resumed, _ = run(new_model(), saved[2][0], replay_on_resume=False, **FLAGS)
    assert batches_of(resumed) == batches_of(whole)[3:]


def test_without_a_replay_a_stream_starts_again():
    _, saved = run(Noisy(LOADERS["unsized"]), hooks=["on_train_batch_end"], limit_train_batches=4)
    with pytest.warns(UserWarning, match="gives the rest of the epoch from its start"):
        resumed, _ = run(Noisy(LOADERS["unsized"]), saved[1][0], replay_on_resume=False, limit_train_batches=4)
    assert [event[1:3] for event in resumed.events if event[0] == "train"][:3] == [(0, 2), (0, 3), (1, 0)]


def test_a_long_replay_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(replay, "_SILENT_SECONDS", 0)
    _, saved = run(Noisy(LOADERS["unsized"]), hooks=["on_train_batch_end"], **FLAGS)
    run(Noisy(LOADERS["unsized"]), saved[2][0], enable_progress_bar=True, **FLAGS)
    assert "Replaying the resumed epoch: 100%" in capsys.readouterr().out

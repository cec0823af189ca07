"""The things that can serve as a loader, and loaders that misbehave."""

import pytest
import torch
from torch.utils.data import DataLoader, SequentialSampler

from reference_trainer import CombinedLoader, MisconfigurationException
from tests.programs import Regression, loader, trainer, weights
from tests.trainer.helpers import Recorder, Sized, Unsized, batch, datamodule, module

SHAPES = {
    "tuple": batch,
    "list": lambda number: list(batch(number)),
    "dict": lambda number: dict(enumerate(batch(number))),
    "tensor": lambda number: torch.zeros(2, 3),
    "with text": lambda number: (torch.zeros(2, 3), ["a", "b"]),
    "number": lambda number: number,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_list_of_batches_is_one_loader_and_a_list_of_those_is_several(shape):
    model = module(predict_step=lambda self, batch, batch_idx, dataloader_idx=0: (batch_idx, type(batch).__name__))
    batches = [SHAPES[shape](number) for number in range(3)]
    expected = [(index, type(batches[0]).__name__) for index in range(3)]
    assert trainer().predict(model, batches) == expected
    assert trainer().predict(model, {"a": batches, "b": batches[:1]}) == [expected, expected[:1]]


@pytest.mark.parametrize("interval", [None, 4, 0.5])
def test_validation_runs_when_the_loader_is_shorter_than_it_says(interval):
    model = Recorder()
    trainer(val_check_interval=interval).fit(model, Sized(3, claims=4), Sized(1))
    assert model.validated == ([2, 3] if interval == 0.5 else [3])


@pytest.mark.parametrize(("short", "prefetch"), [(Sized(3, claims=4), None), (Unsized(3), 0)])
def test_an_end_that_nobody_foresaw_still_steps_on_the_open_window(short, prefetch):
    surprised, informed = Recorder(), Recorder()
    trainer(max_epochs=2, accumulate_grad_batches=2, prefetch_batches=prefetch).fit(surprised, short, Sized(1))
    trainer(max_epochs=2, accumulate_grad_batches=2).fit(informed, Sized(3), Sized(1))
    assert surprised.validated == informed.validated == [2, 4]
    assert weights(surprised) == weights(informed)


@pytest.mark.parametrize("kind", [Sized, Unsized])
def test_an_empty_training_loader_is_an_error(kind):
    with pytest.raises(MisconfigurationException, match="no batches in epoch 0"):
        trainer().fit(Regression(), kind(0))


def test_a_spent_generator_is_an_error():
    with pytest.raises(MisconfigurationException, match=r"no batches in epoch 1.*spent"):
        trainer(max_epochs=2).fit(Regression(), iter(Unsized(2)))


@pytest.mark.parametrize("kind", [Sized, Unsized])
@pytest.mark.parametrize("lengths", [(0, 3), (3, 0)])
def test_an_empty_loader_cannot_be_cycled(kind, lengths):
    with pytest.raises(MisconfigurationException, match=f"Loader {lengths.index(0)} .* is empty"):
        list(CombinedLoader([kind(length) for length in lengths], "max_size_cycle"))


def test_an_empty_evaluation_loader_does_not_hide_the_others():
    results = trainer().validate(Regression(), [Sized(0), Unsized(0), Sized(2)], verbose=False)
    assert [list(result) for result in results] == [[], [], ["val_loss/dataloader_idx_2"]]


def test_a_loader_hook_that_returns_nothing():
    with pytest.raises(MisconfigurationException, match="`train_dataloader` gave None, which is not a loader"):
        trainer().fit(Regression(), datamodule(train_dataloader=lambda self: None))


def test_a_sampler_is_told_each_epoch_before_it_is_iterated():
    used = []

    class Sampler(SequentialSampler):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            used.append(self.epoch)
            return super().__iter__()

    dataset = loader().dataset
    trainer(max_epochs=3).fit(Regression(), DataLoader(dataset, batch_size=2, sampler=Sampler(dataset)))
    assert used == [0, 1, 2]

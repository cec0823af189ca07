"""A copy made during a run takes nothing of the trainer along."""

import copy
import pickle

import pytest
import torch

from reference_trainer import Callback, DataModule
from tests.programs import trainer, weights
from tests.trainer.helpers import Recorder, Sized, callback

every_way = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))], ids=["deepcopy", "pickle"]
)


@every_way
def test_a_copy_of_the_module_is_detached_and_can_be_trained(duplicate):
    copies, model, undisturbed = [], Recorder(), Recorder()
    copier = callback(on_train_epoch_start=lambda self, trainer, module: copies.append(duplicate(module)))
    trainer(callbacks=copier, profiler="simple", gradient_clip_val=0.1).fit(model, Sized(2))
    (twin,) = copies
    with pytest.raises(RuntimeError, match="not attached"):
        _ = twin.trainer
    assert twin.clip_gradients.__self__ is twin

    for each in (twin, undisturbed):
        trainer(gradient_clip_val=0.1).fit(each, Sized(2))
    assert weights(twin) == weights(model) == weights(undisturbed)


@every_way
def test_callbacks_and_datamodules_leave_the_run_behind(duplicate):
    listener, data, model = Callback(), DataModule(), Recorder()
    model.train_dataloader = lambda: Sized(1)
    trainer(callbacks=listener).fit(model, datamodule=data)
    assert data.trainer is not None
    assert vars(duplicate(listener)) == vars(duplicate(data)) == {}


def test_an_averaged_model_kept_inside_the_module():
    class Averaging(Recorder):
        def on_train_start(self):
            self.average = torch.optim.swa_utils.AveragedModel(self)

    model = Averaging()
    trainer().fit(model, Sized(2))
    assert weights(model.average.module) == weights(Recorder()) != weights(model.net)

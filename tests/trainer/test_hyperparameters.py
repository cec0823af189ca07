"""`save_hyperparameters` and `load_from_checkpoint`, beyond what is compared with Lightning."""

import copy
import datetime
import enum
import os
import pickle
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch

from reference_trainer import MisconfigurationException
from tests.programs import Regression, trainer, weights
from tests.trainer.helpers import Sized


class Configured(Regression):
    def __init__(self, setting, other=1):
        super().__init__()
        self.save_hyperparameters()


class Colour(enum.Enum):
    RED = "red"


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def saved(model):
    fitted = trainer()
    fitted.fit(model, Sized(1))
    fitted.save_checkpoint("saved.ckpt")
    return "saved.ckpt"


@pytest.mark.parametrize(
    "value",
    [
        Path("data/train"),
        {"folders": [Path("/data")], "shape": (1, 2), "tags": {"a"}},
        Namespace(root=Path("data")),
        datetime.timedelta(hours=1),
        datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
        Colour.RED,
        np.float32(0.5),
        np.int64(3),
        range(3),
        torch.bfloat16,
        Configured(1).hparams,
    ],
    ids=repr,
)
def test_ordinary_values_round_trip_without_trusting_the_file(value):
    allowed = torch.serialization.get_safe_globals()
    loaded = Configured.load_from_checkpoint(saved(Configured(value))).hparams.setting
    assert loaded == value
    assert isinstance(value, type(loaded))
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


def test_a_file_runs_code_only_if_it_is_trusted():
    torch.save({**torch.load(saved(Configured(1))), "extra": MakesAFolder()}, "saved.ckpt")
    with pytest.raises(MisconfigurationException, match=r"saved\.ckpt holds a `posix\.mkdir`.*weights_only=False"):
        Configured.load_from_checkpoint("saved.ckpt")
    assert not Path("made").exists()
    Configured.load_from_checkpoint("saved.ckpt", weights_only=False)
    assert Path("made").exists()


def test_what_cannot_be_pickled_is_left_out_and_asked_for():
    with pytest.warns(UserWarning, match="'setting' is left out"):
        path = saved(model := Configured(lambda: 0, other=2))
    assert model.hparams.setting() == 0
    with pytest.raises(TypeError, match=r"needs \['setting'\]"):
        Configured.load_from_checkpoint(path)
    assert Configured.load_from_checkpoint(path, setting=5).hparams == {"setting": 5, "other": 2}


def test_an_override_that_the_class_does_not_take():
    with pytest.warns(UserWarning, match=r"takes no \['seting'\]"):
        assert Configured.load_from_checkpoint(saved(Configured(1)), seting=2).hparams.setting == 1


def test_loading_is_refused_on_an_instance():
    with pytest.raises(TypeError, match=r"new = Configured\.load_from_checkpoint"):
        Configured(1).load_from_checkpoint(saved(Configured(1)))


def test_late_layers_the_load_hook_and_strictness():
    class Late(Regression):
        def configure_model(self):
            self.extra = torch.nn.Linear(1, 1)

        def on_load_checkpoint(self, checkpoint):
            self.step_seen = checkpoint["global_step"]

    loaded = Late.load_from_checkpoint(saved(model := Late()))
    assert (weights(loaded), loaded.step_seen, loaded._trainer) == (weights(model), 1, None)
    assert "clip_gradients" not in vars(loaded)
    with pytest.raises(RuntimeError, match=r"extra\.weight"):
        Regression.load_from_checkpoint("saved.ckpt")
    with pytest.warns(UserWarning, match=r"extra\.weight"):
        assert weights(Regression.load_from_checkpoint("saved.ckpt", strict=False)) == weights(model.net)


@pytest.mark.parametrize("args", [("absent",), (5,), ({}, {})])
def test_bad_arguments(args):
    with pytest.raises(ValueError, match="`save_hyperparameters` got"):
        Regression().save_hyperparameters(*args)


def test_copies_have_hyperparameters_of_their_own():
    model = Configured([1])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.hparams.setting.append(2)
        assert (twin.hparams.setting, twin.hparams_initial.setting, model.hparams.setting) == ([1, 2], [1], [1])

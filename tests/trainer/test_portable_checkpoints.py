"""A checkpoint opens on another machine, and where this package is absent."""

import dataclasses
import errno
import os
import pathlib
import zipfile
from argparse import Namespace
from collections import namedtuple
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import pytorch_lightning
import torch

from reference_trainer import CheckpointError, DataModule, MisconfigurationException
from reference_trainer._checkpoint_io.files import read_checkpoint
from reference_trainer.callbacks import ModelCheckpoint
from reference_trainer.utilities import AttributeDict
from tests.programs import Regression, regression, trainer, weights
from tests.trainer.helpers import Sized, callback
from tests.trainer.test_hyperparameters import Configured, MakesAFolder, saved

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    part: object


def rename_in_pickle(path, old, new):
    """Gives the file the name that another Python or NumPy would have written for a class or a function."""
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    (name,) = (name for name in records if name.endswith("data.pkl"))
    old, new = (b"c%s\n%s\n" % tuple(each.encode().rsplit(b".", 1)) for each in (old, new))
    assert old in records[name]
    records[name] = records[name].replace(old, new)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in records.items():
            archive.writestr(name, content)


def name_of(thing):
    return f"{thing.__module__}.{thing.__name__}"


@pytest.mark.parametrize("device", ["cuda:7", "mps:7", "xpu:7", "npu:7"])
@pytest.mark.parametrize("on_a_mac", [False, True])
def test_from_a_device_that_is_absent(monkeypatch, device, on_a_mac):
    with monkeypatch.context() as saving:
        saving.setattr(torch.serialization, "location_tag", lambda storage: device)
        path = saved(model := Regression())
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: on_a_mac)
    assert weights(Regression.load_from_checkpoint(path)) == weights(model)
    (resumed := trainer(max_epochs=2)).fit(Regression(), Sized(1), ckpt_path=path)
    assert resumed.global_step == 2
    with pytest.raises(CheckpointError, match="cannot be put where `map_location"):
        Regression.load_from_checkpoint(path, map_location={})


@pytest.mark.parametrize("weights_only", [None, False])
@pytest.mark.parametrize("module", ["pathlib", "pathlib._local"])
@pytest.mark.parametrize(
    ("kind", "value"), [("WindowsPath", PureWindowsPath(r"C:\data\train")), ("PosixPath", PurePosixPath("/data/train"))]
)
def test_paths_of_any_python_and_system(kind, value, module, weights_only):
    rename_in_pickle(path := saved(Configured(value)), name_of(type(value)), f"{module}.{kind}")
    loaded = Configured.load_from_checkpoint(path, weights_only=weights_only).hparams.setting
    assert loaded == value
    assert isinstance(loaded, Path) == (getattr(pathlib, kind) is type(Path()))


@pytest.mark.parametrize("core", ["core", "_core"])
def test_scalars_of_either_numpy(core):
    values = [np.float32(0.5), np.int64(3), np.bool_(True), np.str_("a"), np.complex64(1j)]
    path = saved(Configured(values))
    rename_in_pickle(path, name_of(values[0].__reduce__()[0]), f"numpy.{core}.multiarray.scalar")
    assert repr(Configured.load_from_checkpoint(path).hparams.setting) == repr(values)


def test_no_class_of_this_package_is_in_the_file():
    class Data(DataModule):
        def __init__(self, source):
            super().__init__()
            self.save_hyperparameters()

        def setup(self, stage):
            self.stage = stage

        def state_dict(self):
            return {"stage": self.stage, "seen": {self.stage: self.hparams}}

        def train_dataloader(self):
            return Sized(1)

    setting = AttributeDict(inner=AttributeDict(rate=1), layers=[(AttributeDict(width=2),)], plain={"a": 3})
    model, adds = Configured(setting), callback(on_save_checkpoint=lambda *args: args[-1].update(more=setting))
    (fitted := trainer(callbacks=adds)).fit(model, Data(AttributeDict(root="here")))
    fitted.save_checkpoint("saved.ckpt")
    assert model.hparams.setting.layers[0][0].width == 2

    assert torch.serialization.get_unsafe_globals_in_checkpoint("saved.ckpt") == []
    assert torch.load("saved.ckpt", weights_only=True)["hyper_parameters"]["setting"] == setting
    assert weights(regression(pytorch_lightning).load_from_checkpoint("saved.ckpt")) == weights(model)

    loaded = Configured.load_from_checkpoint("saved.ckpt").hparams.setting
    assert (loaded.inner.rate, loaded.layers[0][0].width, type(loaded.plain)) == (1, 2, dict)
    assert Data.load_from_checkpoint("saved.ckpt").hparams.source.root == "here"
    assert read_checkpoint(Path("saved.ckpt"), weights_only=True)["more"].inner.rate == 1


def test_attribute_dicts_inside_records_and_beside_a_cycle():
    cycle = []
    cycle.append(cycle)
    path = saved(Configured(Namespace(pair=Pair(cycle, Record(AttributeDict(rate=1))))))
    assert not [name for name in torch.serialization.get_unsafe_globals_in_checkpoint(path) if "reference" in name]
    cycle, record = Configured.load_from_checkpoint(path, weights_only=False).hparams.setting.pair
    assert (cycle[0] is cycle, record.part.rate) == (True, 1)


def test_a_file_that_was_edited_or_that_pickles_attribute_dict():
    checkpoint = torch.load(path := saved(Configured(AttributeDict(rate=1))))
    for setting in (5, AttributeDict(rate=2)):
        torch.save(checkpoint | {"hyper_parameters": {"setting": setting}}, path)
        loaded = Configured.load_from_checkpoint(path).hparams.setting
        assert (loaded, type(loaded)) == (setting, type(setting))


@pytest.mark.parametrize(
    ("variable", "value", "weights_only", "runs_code"),
    [
        ("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1", None, True),
        ("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "Yes", None, True),
        ("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "0", None, False),
        ("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1", True, False),
        ("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "true", False, False),
    ],
)
def test_torchs_variables(monkeypatch, variable, value, weights_only, runs_code):
    torch.save({**torch.load(path := saved(Regression())), "extra": MakesAFolder()}, path)
    monkeypatch.setenv(variable, value)
    for load in (
        lambda: Regression.load_from_checkpoint(path, weights_only=weights_only),
        lambda: trainer().test(Regression(), Sized(1), ckpt_path=path, weights_only=weights_only, verbose=False),
    ):
        if runs_code:
            load()
            os.rmdir("made")
        else:
            with pytest.raises(CheckpointError, match="could run code"):
                load()
            assert not Path("made").exists()


def test_ordinary_values_load_when_safety_is_forced_and_both_variables_are_refused(monkeypatch):
    path = saved(Configured(Path("data")))
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    assert Configured.load_from_checkpoint(path, weights_only=False).hparams.setting == Path("data")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(MisconfigurationException, match="Unset one"):
        Configured.load_from_checkpoint(path)


def test_a_missing_package_is_not_called_damage():
    rename_in_pickle(path := saved(Configured(Record(1))), name_of(Record), "absent_package.Record")
    with pytest.raises(CheckpointError, match=r"cannot be imported.*absent_package"):
        Configured.load_from_checkpoint(path, weights_only=False)


def test_the_last_checkpoint_is_a_copy_where_there_are_no_symlinks(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    saver = ModelCheckpoint("saved", save_last="link")
    trainer(max_epochs=3, callbacks=saver, enable_checkpointing=True).fit(Regression(), Sized(2))
    assert sorted(os.listdir("saved")) == ["epoch=2-step=6.ckpt", "last.ckpt"]
    assert Path("saved/last.ckpt").read_bytes() == Path("saved/epoch=2-step=6.ckpt").read_bytes()

"""Checkpoints, logs and profiles at URLs, in file objects and behind a `CheckpointIO`."""

import copy
import csv
import io
import uuid
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from lightning_fabric.plugins import TorchCheckpointIO as FabricsIO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reference_trainer import CheckpointError, MisconfigurationException, Trainer
from reference_trainer.callbacks import ModelCheckpoint
from reference_trainer.loggers import CSVLogger, TensorBoardLogger
from reference_trainer.plugins import CheckpointIO, MixedPrecision, TorchCheckpointIO
from reference_trainer.profilers import SimpleProfiler
from tests.programs import Regression, loader, trainer, weights
from tests.trainer.helpers import calls

STORE = fsspec.filesystem("memory")


@pytest.fixture
def url():
    yield f"memory://{uuid.uuid4().hex}"
    assert not list(Path().iterdir())


def files(folder):
    return sorted(str(Path(each).relative_to(folder.removeprefix("memory:/"))) for each in STORE.find(folder))


def fit(epochs, saver, ckpt_path=None, **flags):
    model, fitting = Regression(0.3), trainer(max_epochs=epochs, callbacks=saver, enable_checkpointing=True, **flags)
    fitting.fit(model, loader(shuffle=True), loader(), ckpt_path=ckpt_path)
    return fitting, model


@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_job_restarts_from_a_url_as_from_a_folder(url, tmp_path_factory, save_last):
    folder = tmp_path_factory.mktemp("whole")
    _, whole = fit(4, ModelCheckpoint(folder, save_last=save_last))
    with pytest.warns(UserWarning, match="finds no checkpoint"):
        fit(2, ModelCheckpoint(url, save_last=save_last), "last")
    _, restarted = fit(4, ModelCheckpoint(url + "/", save_last=save_last), "last")
    assert weights(restarted) == weights(whole)
    assert files(url) == sorted(each.name for each in folder.iterdir())
    assert weights(Regression.load_from_checkpoint(f"{url}/last.ckpt")) == weights(whole)


def test_the_best_are_kept_and_found(url):
    fitted, _ = fit(4, saver := ModelCheckpoint(url, monitor="step", mode="max", save_top_k=2))
    saver.to_yaml()
    assert files(url) == ["best_k_models.yaml", "epoch=2-step=12.ckpt", "epoch=3-step=16.ckpt"]
    fitted.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    assert fitted.ckpt_path == f"{url}/epoch=3-step=16.ckpt"


def test_logs_checkpoints_and_profiles_go_under_a_root_url(url):
    for _ in range(2):
        fit(1, None, default_root_dir=url, logger=CSVLogger(url), profiler=SimpleProfiler(filename="time"))
    each_run = ("checkpoints/epoch=0-step=4.ckpt", "hparams.yaml", "metrics.csv")
    runs = [f"lightning_logs/version_{number}/{name}" for number in (0, 1) for name in each_run]
    assert files(url) == ["fit-time.json", "fit-time.txt", *runs]


def test_a_restarted_job_adds_its_rows(url):
    fit(1, ModelCheckpoint(url, save_last=True), logger=CSVLogger(url, "logs", "job"))
    fit(3, ModelCheckpoint(url, save_last=True), "last", logger=CSVLogger(url, "logs", "job"))
    rows = csv.DictReader(STORE.cat(f"{url}/logs/job/metrics.csv").decode().splitlines())
    assert [row["epoch"] for row in rows] == ["0", "1", "2"]


def test_tensorboard_reads_what_was_uploaded(url, tmp_path_factory):
    fit(2, None, logger=(logger := TensorBoardLogger(url)))
    STORE.get(logger.log_dir + "/", str(folder := tmp_path_factory.mktemp("events")), recursive=True)
    assert [each.step for each in EventAccumulator(str(folder)).Reload().Scalars("val_loss")] == [3, 7]


def test_a_failed_upload_leaves_the_earlier_checkpoint(url, monkeypatch):
    fitted, model = fit(1, ModelCheckpoint(url, "only"))

    def cut_short(self, source, target, **options):
        self.pipe_file(target, b"PK")
        raise ConnectionError("reset")

    monkeypatch.setattr(MemoryFileSystem, "put_file", cut_short)
    with pytest.raises(OSError, match=f"reset.*{url}/only.ckpt"):
        fitted.save_checkpoint(f"{url}/only.ckpt")
    assert files(url) == ["only.ckpt"]
    assert weights(Regression.load_from_checkpoint(f"{url}/only.ckpt")) == weights(model)


def test_bad_locations_are_named(url):
    STORE.pipe(f"{url}/cut.ckpt", b"PK\x03\x04")
    with pytest.raises(CheckpointError, match=f"{url}/cut.ckpt is damaged"):
        Regression.load_from_checkpoint(f"{url}/cut.ckpt")
    with pytest.raises(FileNotFoundError, match=f"{url}/none.ckpt"):
        Regression.load_from_checkpoint(f"{url}/none.ckpt")
    with pytest.raises(MisconfigurationException, match="both its slashes"):
        Trainer(default_root_dir=Path(url))


def test_a_file_url_is_a_local_path(tmp_path):
    assert ModelCheckpoint(f"file://{tmp_path}/saved").dirpath == str(tmp_path.resolve() / "saved")


def test_file_objects_are_loaded_and_resumed_from():
    _, whole = fit(2, None)
    _, first = fit(1, ModelCheckpoint(".", "first"))
    file = io.BytesIO(Path("first.ckpt").read_bytes())
    assert weights(Regression.load_from_checkpoint(file)) == weights(first)
    with pytest.raises(CheckpointError, match=r"seek\(0\)"):
        Regression.load_from_checkpoint(file)
    with open("first.ckpt", "rb") as opened:
        assert weights(fit(2, ModelCheckpoint(".", "first"), opened)[1]) == weights(whole)


class InMemory(CheckpointIO):
    def __init__(self):
        self.kept, self.options, self.teardowns = {}, None, 0

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.kept[path], self.options = copy.deepcopy(checkpoint), storage_options

    def load_checkpoint(self, path, map_location=None):
        return self.kept[path]

    def remove_checkpoint(self, path):
        del self.kept[path]

    def teardown(self):
        self.teardowns += 1


def test_a_plugin_does_all_the_saving_loading_and_removing(url):
    store = InMemory()
    fitted, _ = fit(2, ModelCheckpoint("saved"), plugins=store, profiler=SimpleProfiler())
    (path,) = store.kept
    assert (Path(path).name, store.teardowns) == ("epoch=1-step=8.ckpt", 1)
    assert calls(fitted)["[Strategy]SingleDeviceStrategy.save_checkpoint"] == 2
    fitted.save_checkpoint("more.ckpt", storage_options={"tier": "cold"})
    assert store.options == {"tier": "cold"}
    resumed = fit(3, ModelCheckpoint("saved"), path, plugins=[store])[1]
    assert weights(resumed) == weights(fit(3, None, plugins=InMemory())[1])


@pytest.mark.parametrize("kind", [TorchCheckpointIO, FabricsIO])
def test_a_plugin_goes_beside_a_precision_and_writes_a_plain_file(kind):
    fitted, _ = fit(1, ModelCheckpoint(".", "saved"), plugins=[kind(), MixedPrecision("bf16-mixed", "cpu")])
    assert (type(fitted.strategy.checkpoint_io), fitted.precision) == (kind, "bf16-mixed")
    assert torch.load("saved.ckpt", weights_only=True)["global_step"] == 4
    with pytest.raises(MisconfigurationException, match="one of each"):
        trainer(plugins=[kind(), kind()])

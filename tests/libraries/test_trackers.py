"""The loggers of wandb and MLflow, with the real clients, offline and on a local store, beside Lightning's."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import mlflow
import numpy as np
import pytest
import pytorch_lightning
import wandb
from wandb.proto import wandb_internal_pb2

import reference_trainer as L
from tests.programs import loader, regression, trainer, weights


def fit(library, logger, dirpath=None, fails=False):
    class Model(regression(library)):
        def __init__(self, depth=2, sizes=None, activation=abs):
            super().__init__()
            self.save_hyperparameters(ignore=["activation"])

        def training_step(self, batch, batch_idx):
            self.log("train/loss", loss := self.loss(batch))
            if fails and self.global_step:
                raise OverflowError
            return loss

    saver = library.callbacks.ModelCheckpoint(dirpath, monitor="step", mode="max")
    options = {"max_epochs": 2, "log_every_n_steps": 1, "enable_checkpointing": True}
    trainer(library, logger=logger, callbacks=[saver], **options).fit(Model(sizes={"inner": 4}), loader(3), loader(2))
    return saver


def wandb_records(folder):
    """An offline run's file: a header of 7 bytes, then blocks of 32 KiB that hold the pieces of each record."""
    raw, at, record = next(Path(folder).rglob("*.wandb")).read_bytes(), 7, b""
    while at + 7 <= len(raw):
        if (left := -at % 2**15) and left < 7:
            at += left
            continue
        size, kind = int.from_bytes(raw[at + 4 : at + 6], "little"), raw[at + 6]
        record, at = record + raw[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # A whole record, or a last piece.
            yield wandb_internal_pb2.Record.FromString(record)
            record = b""


def wandb_run(folder):
    wandb.finish()
    records = list(wandb_records(folder))

    def values(items):
        named = {each.key or each.nested_key[0]: json.loads(each.value_json) for each in items}
        return {name: value for name, value in named.items() if not name.startswith("_")}

    return {
        "rows": [values(each.history.item) for each in records if each.HasField("history")],
        "config": values(item for each in records for item in each.config.update),
        "artifacts": [(each.artifact.name, *each.artifact.aliases) for each in records if each.HasField("artifact")],
    }


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    yield
    wandb.teardown()


@pytest.mark.parametrize("options", [{"offline": True, "prefix": "run"}, {"log_model": "all"}, {"log_model": True}])
def test_wandb_gets_lightnings_rows_config_and_artifacts(options):
    def program(library):
        Path(folder := library.__name__).mkdir()
        saver = fit(library, library.loggers.WandbLogger(save_dir=folder, project="tests", id="abc", **options))
        return wandb_run(folder), Path(saver.best_model_path).resolve().relative_to(Path(folder).resolve())

    ours, theirs = program(L), program(pytorch_lightning)
    assert ours == theirs
    assert (len(ours[0]["rows"]), ours[0]["config"]["sizes"]) == (8, {"inner": 4})
    assert len(ours[0]["artifacts"]) == {None: 0, "all": 2, True: 1}[options.get("log_model")]


def test_wandb_takes_media_and_any_hyperparameter_and_can_be_pickled():
    logger = L.loggers.WandbLogger(offline=True, save_dir="new/folder")
    logger.log_hyperparams(Namespace(activation=abs, folder=Path("data")))
    logger.log_image("seen", [np.zeros((2, 2), "uint8")] * 2, step=3, caption=["one", "two"])
    logger.log_text("said", columns=["text"], data=[["hello"]])
    with pytest.raises(ValueError, match="caption"):
        logger.log_image("seen", [np.zeros((2, 2))], caption=[])
    assert pickle.loads(pickle.dumps(logger)).version == logger.version
    run = wandb_run("new/folder")
    assert run["config"] == {"activation": "abs", "folder": "data"}
    assert [sorted(row) for row in run["rows"]] == [["seen", "trainer/global_step"], ["said", "trainer/global_step"]]


def restarted(new_logger, folder, deaths):
    """Start a job again after each crash, and once more."""

    class Model(regression(L)):
        def training_step(self, batch, batch_idx):
            if self.global_step == dies_at:
                raise OverflowError
            self.log("loss", loss := self.loss(batch), on_epoch=True)
            return loss

    for dies_at in (*deaths, None):  # noqa: B007
        logger, saver = new_logger(), L.callbacks.ModelCheckpoint(folder, every_n_train_steps=3)
        fitted = trainer(logger=logger, callbacks=saver, enable_checkpointing=True, max_epochs=3, log_every_n_steps=1)
        with contextlib.suppress(OverflowError):
            fitted.fit(Model(), loader(3), loader(1), ckpt_path="last")
    return logger


DEATHS = (2, 5, 4, 8)


def test_a_wandb_run_that_a_job_goes_on_with_has_each_row_once():
    def rows(folder, deaths):
        Path(folder).mkdir()
        run = wandb.init(dir=folder, mode="offline")
        restarted(lambda: L.loggers.WandbLogger(experiment=run), folder, deaths)
        return wandb_run(folder)["rows"]

    assert rows("restarted", DEATHS) == rows("whole", ()) != []


def test_an_mlflow_run_that_a_job_goes_on_with_has_each_value_once(tmp_path):
    def rows(folder, deaths):
        store = str(tmp_path / "store")
        run_id = L.loggers.MLFlowLogger(tags={"team": "a"}, save_dir=store).run_id
        return mlflow_run(restarted(lambda: L.loggers.MLFlowLogger(save_dir=store, run_id=run_id), folder, deaths))[
            "rows"
        ]

    assert rows("restarted", DEATHS) == rows("whole", ()) != {}


def test_a_new_mlflow_run_does_not_start_over_beside_an_unfinished_one(tmp_path):
    with pytest.raises(L.CheckpointError, match="has not finished"):
        restarted(lambda: L.loggers.MLFlowLogger(save_dir=str(tmp_path / "store")), None, [5])


def test_mlflow_works_with_its_defaults_also_in_another_process():
    assert "MLFLOW_ALLOW_FILE_STORE" not in os.environ
    (logger := L.loggers.MLFlowLogger()).log_metrics({"loss": 1.0}, 0)
    program = "import pickle, sys; pickle.load(sys.stdin.buffer).log_metrics({'loss': 2.0}, 1)"
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(logger), check=True)
    assert [found.value for found in logger.experiment.get_metric_history(logger.run_id, "loss")] == [1, 2]


def mlflow_run(logger):
    client, run_id = mlflow.MlflowClient(f"file:{logger.save_dir}"), logger.run_id
    run = client.get_run(run_id)
    history = {name: client.get_metric_history(run_id, name) for name in run.data.metrics}
    return {
        "rows": {name: sorted((each.step, each.value) for each in found) for name, found in history.items()},
        "about": (run.data.params, run.info.status, run.info.run_name, run.data.tags["team"]),
        "files": sorted(
            each.path for top in client.list_artifacts(run_id) for each in client.list_artifacts(run_id, top.path)
        ),
    }


@pytest.mark.parametrize("log_model", [False, True, "all"])
def test_mlflow_gets_lightnings_rows_parameters_and_artifacts(log_model, tmp_path, monkeypatch):
    def program(library):
        if library is pytorch_lightning:  # Its logger cannot open a store of files without this.
            monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        folder = str(tmp_path / library.__name__)
        logger = library.loggers.MLFlowLogger(
            "tests", "first", tags={"team": "a"}, save_dir=folder, log_model=log_model
        )
        assert fit(library, logger).dirpath == f"{folder}/{logger.experiment_id}/{logger.run_id}/checkpoints"
        return mlflow_run(logger)

    ours = program(L)
    assert ours == program(pytorch_lightning)
    assert ours["about"] == ({"depth": "2", "sizes/inner": "4"}, "FINISHED", "first", "a")
    assert (len(ours["rows"]["train/loss"]), len(ours["files"])) == (6, {False: 0, True: 3, "all": 6}[log_model])


def test_mlflow_notes_a_failure_and_goes_on_with_the_run_from_a_url(tmp_path):
    first = L.loggers.MLFlowLogger(tags={"team": "a"}, save_dir=str(tmp_path / "store"))
    with pytest.raises(OverflowError):
        fit(L, first, fails=True)
    assert mlflow_run(first)["about"][1] == "FAILED"
    again = L.loggers.MLFlowLogger(save_dir=first.save_dir, run_id=first.run_id, log_model=True)
    saver = fit(L, again, f"memory://{tmp_path.name}")
    assert (mlflow_run(first)["about"][1], len(mlflow_run(first)["rows"]["train/loss"])) == ("FINISHED", 7)
    sent = next(Path("store").rglob("epoch=1-step=6.ckpt"))
    load = regression(L).load_from_checkpoint
    assert weights(load(sent)) == weights(load(saver.best_model_path))

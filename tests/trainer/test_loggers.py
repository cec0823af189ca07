"""The files that the built-in loggers write."""

import copy
import csv
import pickle
from pathlib import Path

import pytest
import torch
import yaml

from reference_trainer import DataModule, MisconfigurationException, Trainer, loggers
from reference_trainer.loggers import CSVLogger, TensorBoardLogger
from tests.programs import Regression, trainer
from tests.trainer.helpers import Sized, module


def rows(logger):
    with Path(logger.log_dir, "metrics.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def logging(values):
    return module(validation_step=lambda self, batch: self.log_dict(values))


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1"])
def test_a_name_is_never_a_formula(name):
    logger = CSVLogger(".")
    trainer(logger=logger).validate(logging({name: -2.0}), Sized(1), verbose=False)
    logger.log_metrics({"note": name, name: -3}, step=1)
    logger.save()
    first, second = rows(logger)
    assert (first[f"'{name}"], second[f"'{name}"], second["note"]) == ("-2.0", "-3", f"'{name}")
    assert first.keys() == {f"'{name}", "epoch", "note", "step"}


def test_commas_quotes_and_line_breaks_in_names_survive_a_growing_header():
    logger, names = CSVLogger("."), ["a,b", 'say "so"', "two\nlines", "größe"]
    for step, name in enumerate(names):
        logger.log_metrics({name: step}, step)
        logger.save()
    assert [row[name] for row, name in zip(rows(logger), names, strict=True)] == ["0", "1", "2", "3"]


def test_a_version_that_exists_keeps_its_rows():
    for name in ("first", "second"):
        logger = CSVLogger(".", version="same")
        trainer(logger=logger).validate(logging({name: 1.0}), Sized(1), verbose=False)
    assert [(row["first"], row["second"]) for row in rows(logger)] == [("1.0", ""), ("", "1.0")]


def test_rows_are_on_disk_when_a_run_fails():
    def on_train_epoch_start(self):
        self.logger.log_metrics({"own": 1}, step=0)
        raise KeyError

    failing = trainer(logger=CSVLogger("."))
    with pytest.raises(KeyError):
        failing.fit(module(on_train_epoch_start=on_train_epoch_start), Sized(1))
    assert rows(failing.logger) == [{"own": "1", "step": "0"}]


def test_the_next_version_follows_the_highest():
    for name in ("version_2", "version_10", "version_old", "notes"):
        Path("lightning_logs", name).mkdir(parents=True)
    assert CSVLogger(".").log_dir == "./lightning_logs/version_11"


def test_no_name_leads_out_of_tensorboards_folder(tmp_path):
    logger = TensorBoardLogger(tmp_path / "a" / "b")
    logger.log_metrics({"../../../up": 1.0, "../../..": {"/../../../../up": 1.0, str(tmp_path / "x"): 2.0}}, step=0)
    logger.finalize("success")
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(written) == 4
    assert all(path.is_relative_to(logger.log_dir) for path in written)


def test_the_default_is_tensorboard_where_it_is_installed(monkeypatch):
    assert [type(each) for each in Trainer().loggers] == [TensorBoardLogger]
    monkeypatch.setattr(loggers.tensorboard, "find_spec", lambda name: None)
    assert [type(each) for each in Trainer().loggers] == [CSVLogger]
    with pytest.raises(ModuleNotFoundError, match="pip install tensorboard"):
        TensorBoardLogger(".")


def test_the_graph_is_logged_and_the_modes_are_kept():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model, logger = module(example_input_array=torch.ones(2, 3)), TensorBoardLogger(".", log_graph=True)
    model.net[1].eval()
    trainer(logger=logger).fit(model, Sized(1))
    assert any("Linear" in node.name for node in EventAccumulator(logger.log_dir).Reload().Graph().node)
    assert [layer.training for layer in model.net] == [True, False, True]


def test_hyperparameters_are_plain_yaml():
    logger = TensorBoardLogger(".")
    logger.log_hyperparams({"path": Path("a/b"), "kind": torch.nn.ReLU, "shape": (1, 2), "no": "no", "x": {"y": None}})
    logger.finalize("success")
    written = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
    assert written == {"path": "a/b", "kind": "ReLU", "shape": [1, 2], "no": "no", "x": {"y": None}}


def test_hyperparameters_that_clash_are_named():
    model, data = Regression(), DataModule()
    model.save_hyperparameters({"size": 1, "same": 0})
    data.save_hyperparameters({"size": 2, "same": 0})
    data.val_dataloader = lambda: Sized(1)
    with pytest.raises(MisconfigurationException, match=r"\['size'\]"):
        trainer(logger=CSVLogger(".")).validate(model, data)
    assert trainer(logger=CSVLogger("."), enable_autolog_hparams=False).validate(model, data)


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_a_logger_in_use_can_be_copied(kind):
    logger = kind(".")
    logger.log_metrics({"value": 1.0}, 0)
    assert pickle.loads(pickle.dumps(logger)).log_dir == copy.deepcopy(logger).log_dir == logger.log_dir
    logger.finalize("success")


def test_a_dry_run_writes_nothing(tmp_path):
    model = module(on_train_start=lambda self: self.logger.experiment["images"].add(self.logger.log_image()))
    dry = Trainer(fast_dev_run=True)
    dry.fit(model, Sized(2), Sized(2))
    assert (dry.global_step, list(tmp_path.iterdir())) == (1, [])

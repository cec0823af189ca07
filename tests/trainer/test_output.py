"""What the entry points return, print and write."""

import os

import pytest

from tests.programs import Regression, trainer
from tests.trainer.helpers import Sized, module


def logs_a_quarter(self, batch):
    self.log("score", 0.25)


@pytest.mark.parametrize("entry", ["validate", "test"])
def test_verbose_prints_what_is_returned(capsys, entry):
    evaluate = getattr(trainer(), entry)
    model = module(validation_step=logs_a_quarter, test_step=logs_a_quarter)
    assert evaluate(model, Sized(2), verbose=False) == [{"score": 0.25}]
    assert capsys.readouterr().out == ""
    assert evaluate(model, Sized(2)) == [{"score": 0.25}]
    assert capsys.readouterr().out == f"Results of {entry}\n  score  0.25\n"


def test_fit_prints_and_writes_nothing(tmp_path, capsys):
    trainer(default_root_dir=tmp_path / "root").fit(Regression(), Sized(1), Sized(1))
    assert (capsys.readouterr().out, list(tmp_path.iterdir())) == ("", [])


def test_default_root_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert trainer().default_root_dir == os.getcwd()
    assert trainer(default_root_dir="~/runs/").default_root_dir == str(tmp_path / "runs")
    assert trainer(default_root_dir=tmp_path).default_root_dir == str(tmp_path)


def test_predictions_are_kept_unless_declined():
    model = module(predict_step=lambda self, batch, batch_idx: batch_idx)
    assert trainer().predict(model, Sized(3)) == [0, 1, 2]
    assert trainer().predict(model, Sized(3), return_predictions=False) is None

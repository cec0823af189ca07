"""Unchanged programs, in real processes. `tox -e libraries` does the same with whole libraries."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning  # noqa: F401

import reference_trainer
from reference_trainer.__main__ import main
from tests.conftest import ROOT

WITH_LIGHTNING = """
import multiprocessing, pickle, signal, sys
import lightning as L, pytorch_lightning as pl, torch
from lightning.pytorch.callbacks import BackboneFinetuning, EarlyStopping, LambdaCallback, TQDMProgressBar
from lightning.pytorch.demos.boring_classes import BoringModel
from pytorch_lightning.tuner import Tuner
import beside

def is_replaced():
    import reference_trainer
    return L.Trainer is pl.Trainer is L.pytorch.Trainer is reference_trainer.Trainer

def work():
    assert is_replaced()

if __name__ == "__main__":
    (worker := multiprocessing.get_context("spawn").Process(target=work)).start()
    assert is_replaced() and sys.argv[1:] == ["--help", "--", "-m", "two words"] and sys.customized
    steps, model = [], BoringModel()
    note = LambdaCallback(on_train_batch_end=lambda trainer, *_: steps.append(trainer.fit_loop.epoch_loop.batch_idx))
    trainer = L.Trainer(max_steps=9, logger=False, callbacks=[note, TQDMProgressBar()], accelerator="cpu")
    trainer.fit_loop.epoch_loop.max_steps = 3
    trainer.fit(model)
    assert steps == [0, 1, 2] and trainer.progress_bar_callback.train_progress_bar.n == 3
    if hasattr(torch.jit, "script"):
        assert model.to_torchscript()(torch.ones(1, 32)).shape == (1, 2)
    assert b"reference_trainer" not in pickle.dumps([EarlyStopping("loss"), trainer.checkpoint_callback, model.hparams])
    import lightning_fabric.utilities.exceptions as of_fabric
    assert issubclass(pl.utilities.exceptions.MisconfigurationException, of_fabric.MisconfigurationException)
    assert isinstance(model.hparams, pl.utilities.parsing.AttributeDict)
    model.lr = None
    found = Tuner(trainer).lr_find(model, num_training=15)
    assert model.lr == found.suggestion() > 0 and isinstance(found, pl.tuner.lr_finder._LRFinder)
    try:
        trainer.fit_loop.epoch_loop.batch_idx = 1
    except pl.utilities.exceptions.MisconfigurationException as error:
        print(error)
    warned = LambdaCallback(on_train_batch_end=lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        L.Trainer(max_steps=9, logger=False, callbacks=warned, accelerator="cpu").fit(model)
    except pl.utilities.exceptions.SIGTERMException as stop:
        print("stopped with", stop.code, isinstance(stop, L.pytorch.utilities.exceptions.SIGTERMException))
    worker.join()
    sys.exit(worker.exitcode or 7)
"""

WITHOUT_LIGHTNING = """
import sys
from importlib.machinery import PathFinder

find = PathFinder.find_spec  # As where neither is installed.
PathFinder.find_spec = lambda name, *rest: None if name in ("lightning", "pytorch_lightning") else find(name, *rest)
import reference_trainer
reference_trainer.replace_lightning()
reference_trainer.replace_lightning()

import lightning as L, lightning.pytorch as pl, pytorch_lightning
from lightning.pytorch.callbacks import *
from lightning.pytorch.core.module import LightningModule
from pytorch_lightning.callbacks.progress.tqdm_progress import TQDMProgressBar as Bar
from lightning_utilities.core.rank_zero import rank_zero_only

assert L.Trainer is pl.Trainer is pytorch_lightning.Trainer is reference_trainer.Trainer
assert (LightningModule, Bar) == (reference_trainer.Module, TQDMProgressBar)
assert rank_zero_only.rank == 3
try:
    import lightning.pytorch.loops
except ModuleNotFoundError as error:
    print(error.name)
"""


def python(*arguments, **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), "site"]), **variables}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=300)


def test_a_script_and_its_spawned_worker_run_unchanged():
    files = {
        "code/train.py": WITH_LIGHTNING,
        "code/beside.py": "",
        "site/sitecustomize.py": "import sys; sys.customized = 1",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text.replace("def work():\n", "def work():\n    assert sys.customized\n"))
    ran = python("-m", "reference_trainer", "code/train.py", "--help", "--", "-m", "two words")
    assert ran.returncode == 7, ran.stderr
    assert "batch_idx` cannot be given that value" in ran.stdout
    assert "stopped with 143 True" in ran.stdout


def test_the_imports_work_where_lightning_is_not_installed():
    ran = python("-c", WITHOUT_LIGHTNING, RANK="3")
    assert (ran.returncode, ran.stdout) == (0, "lightning.pytorch.loops\n"), ran.stderr


def test_a_module_is_run_with_its_arguments(monkeypatch, capsys):
    monkeypatch.setattr("reference_trainer._lightning.launcher.replace_lightning", lambda: print("replaced"))
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.syspath_prepend(".")
    Path("job_of_mine.py").write_text("import sys; print(__name__, sys.argv[1:])")
    main(["-m", "job_of_mine", "-h"])
    assert capsys.readouterr().out == "replaced\n__main__ ['-h']\n"
    for words in (["-m", "no.such"], ["none.py"]):
        with pytest.raises(SystemExit, match="2"):
            main(words)
        assert f"there is no {'module' if len(words) == 2 else 'file'}" in capsys.readouterr().err


def test_it_is_refused_once_lightning_has_been_imported():
    with pytest.raises(reference_trainer.MisconfigurationException, match="imported already"):
        reference_trainer.replace_lightning()

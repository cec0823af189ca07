"""Each library's program runs unchanged on Lightning and on the reference trainer, with the same outcome."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("with_*.py"))


def outcome(folder, file, *command):
    folder.mkdir(exist_ok=True)
    ran = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True, timeout=900)
    assert ran.returncode == 0, ran.stderr[-4000:]
    return as_lists(torch.load(folder / file))


def as_lists(value):
    if isinstance(value, dict):
        return {name: as_lists(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_lists(each) for each in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem.removeprefix("with_"))
def test_it_has_lightnings_results_and_its_files_open_without_this_package(program, tmp_path):
    ours = outcome(tmp_path / "ours", "trained.pt", "-m", "reference_trainer", program, "train")
    theirs = outcome(tmp_path / "theirs", "trained.pt", program, "train")
    assert (ours.pop("on_reference_trainer"), theirs.pop("on_reference_trainer")) == (True, False)
    assert all(theirs[name] for name in ("steps", "weights", "metrics", "predictions"))
    assert ours == theirs
    assert outcome(tmp_path / "ours", "opened.pt", program, "open")["predictions"] == theirs["predictions"]

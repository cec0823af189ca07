"""The examples at the top of docs/examples, each run as a user would run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.conftest import ROOT


def result_of(example, metric):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "docs" / "examples" / example]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert finished.returncode == 0, finished.stderr
    return float(re.search(rf"^  {metric} +(\S+)$", finished.stdout, re.MULTILINE)[1])


def test_first_run():
    assert result_of("first_run.py", "val_loss") < 1e-4


def test_digits():
    assert result_of("digits.py", "test_accuracy") > 0.95
    assert len(list(Path("lightning_logs/version_0/checkpoints").glob("epoch=*-val_loss=*.ckpt"))) == 1


def test_fine_tune():
    try:
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"The Hugging Face hub cannot be reached: {error!r:.200}")
    assert result_of("fine_tune.py", "test_accuracy") > 0.75  # Chance is a third.

import logging
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent

pytest.register_assert_rewrite("tests.differential.harness", "tests.differential.scripts")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)

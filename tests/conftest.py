import logging

import pytest
import torch

pytest.register_assert_rewrite("tests.differential.harness")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)

import logging
import os
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

ROOT = Path(__file__).parent.parent

pytest.register_assert_rewrite("tests.differential.harness", "tests.differential.scripts")
torch.set_num_threads(1)
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
for name in [name for name in os.environ if name.startswith("SLURM_")]:  # The tests' signals would requeue that job.
    del os.environ[name]
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # As under `nohup ... &`. Child processes would inherit it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def _own_environment():
    """`seed_everything` sets a variable, which a later test's child processes would inherit."""
    with patch.dict(os.environ):
        yield

import logging
import os
import random
import signal
import zlib
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

ROOT = Path(__file__).parent.parent
SLOW = (
    "benchmarks",
    "differential/test_drawn_scripts.py",
    "differential/test_tuner.py",
    "differential/test_worker_seeds.py",
    "distributed/test_benchmark.py",
    "distributed/test_evaluation.py",
    "distributed/test_launch.py",
    "distributed/test_spawning.py",
    "mutants",
    "on_gpu/test_command.py",
    "project/test_examples.py",
    "project/test_findings.py",
    "project/test_installation.py",
    "rehearse/test_jobs.py",
    "rehearse/test_records.py",
    "rehearse/test_safety.py",
    "sharding",
    "spec/test_shadowing.py",
    "suite/test_after_backward.py",
    "suite/test_custom_hooks.py",
    "suite/test_explore.py",
    "suite/test_files.py",
    "suite/test_other_trainers.py",
    "suite/test_own_trainer.py",
    "suite/test_reach.py",
    "suite/test_run.py",
    "suite/test_unfinished_runs.py",
    "trainer/test_replace_lightning.py",
    "trainer/test_restarts.py",
    "trainer/test_signals.py",
    "watch/test_changes_nothing.py",
    "watch/test_command.py",
    "watch/test_guest.py",
    "watch/test_old_lightning.py",
    "watch/test_stopping.py",
)
"""The files and folders whose tests get the mark `slow`. Most of them start a new Python for each test."""

pytest.register_assert_rewrite("tests.differential.harness", "tests.differential.scripts")
torch.set_num_threads(1)
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
for name in [name for name in os.environ if name.startswith("SLURM_")]:  # The tests' signals would requeue that job.
    del os.environ[name]
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # As under `nohup ... &`. Child processes would inherit it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    slow = {ROOT / "tests" / name for name in SLOW}
    for item in items:
        if item.path in slow or item.path.parent in slow:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def _own_seed(request):
    """A test draws the same numbers in every run, whichever tests its worker has had before it."""
    seed = zlib.crc32(request.node.nodeid.encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@pytest.fixture(autouse=True)
def _own_environment():
    """`seed_everything` sets a variable, which a later test's child processes would inherit."""
    with patch.dict(os.environ):
        yield

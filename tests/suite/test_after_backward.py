"""Where a device exists, torch forbids autograd in the forks of a process that has run a backward pass."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.suite.commands import ENVIRONMENT, conformance, statuses

backends = pytest.importorskip("torch.utils.backend_registration")
pytestmark = pytest.mark.skipif(
    not hasattr(backends, "_setup_privateuseone_for_python_backend"), reason="needs a torch that can register a device"
)

BACKWARD_WITH_A_DEVICE = """
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend()
torch.ones((), requires_grad=True).backward()
"""
USERS_TESTS = """
import threading

from conformance.adapters.reference import ReferenceAdapter
from conformance.testing import conformance_test
from spec import REGISTRY, Hook


class Mine(ReferenceAdapter):
    def __init__(self, lock=None):
        super().__init__()
        self.lock = lock


class Unsharded(ReferenceAdapter):
    def trainer_arguments(self, kit, call):
        return {**super().trainer_arguments(kit, call), "use_distributed_sampler": False}


test_sound = conformance_test(Mine(), registry=REGISTRY.extended(Hook(name="on_größe", doc="x", owners=["module"])))
test_broken = conformance_test(Unsharded)
test_locked = conformance_test(Mine(threading.Lock()))
"""


def test_a_users_pytest_suite_still_judges_ranks():
    Path("conftest.py").write_text(BACKWARD_WITH_A_DEVICE)
    Path("test_mine.py").write_text(USERS_TESTS, encoding="utf-8")
    chosen = ["-k", "fetch/ranks.train or sound and order/custom"]
    command = [sys.executable, "-m", "pytest", "-q", "--import-mode=importlib", *chosen]
    output = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT).stdout
    assert "2 failed, 2 passed" in output
    assert "Expected the ranks together to step" in output.partition("test_broken")[2]
    assert "the adapter cannot be sent to them" in output.partition("test_locked")[2]


def test_an_adapter_that_warms_up_as_it_loads_is_judged_on_ranks():
    Path("adapter.py").write_text(f"{BACKWARD_WITH_A_DEVICE}from conformance.adapters.reference import *")
    selection = ("-k", "effects/ranks and not apart")
    conformance("run", "--trainer", "adapter.py:ReferenceAdapter", *selection, "--json", "report.json")
    assert statuses() == {"effects/ranks": "pass"}


def test_a_mutant_reaches_ranks_that_are_no_forks():
    check = """
from tests.mutants import lightning, test_mutants

mutant = next(each for each in lightning.mutant if each.name == "every_rank_gets_all_data")
with mutant.applied():
    assert not test_mutants.other_than("fail", judge := mutant.judge(), mutant.fails)
    assert not test_mutants.other_than("pass", judge, mutant.spares)
"""
    subprocess.run([sys.executable, "-c", BACKWARD_WITH_A_DEVICE + check], env=ENVIRONMENT, check=True)

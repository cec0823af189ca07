"""No scenario fails for what an earlier one has left in the process."""

import json
import os
import random
import signal
import warnings
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from conformance.adapters.reference import ReferenceAdapter
from conformance.checks import all_checks
from conformance.execution.runner import Runner
from conformance.execution.sandbox import Sandbox
from conformance.explore import features
from conformance.explore.search import Examination
from conformance.judging.judge import Judge
from conformance.scenario.matrix import MATRIX
from conformance.trace import Kind
from tests.suite.commands import adapter_file, conformance

OPEN_BLOCKS = []


def never_leave(block):
    OPEN_BLOCKS.append(block)
    block.__enter__()


def state():
    return (
        repr(torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)),
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_float32_matmul_precision(),
        torch.get_num_threads(),
        os.getcwd(),
        dict(os.environ),
        signal.getsignal(signal.SIGUSR1),
        list(warnings.filters),
        random.getstate(),
    )


@pytest.mark.parametrize(
    ("change", "reported"),
    [
        (lambda: torch.set_default_dtype(torch.float64), {"the default dtype": "torch.float64"}),
        (lambda: torch.set_default_device("meta"), {"the default device": "meta"}),
        (lambda: torch.set_grad_enabled(False), {"grad mode": "off"}),
        (lambda: never_leave(torch.inference_mode()), {"grad mode": "off", "inference mode": "on"}),
        (lambda: never_leave(torch.autocast("cpu")), {"autocast for cpu": "on"}),
        (lambda: torch.use_deterministic_algorithms(True), {"deterministic algorithms": "on"}),
        (lambda: torch.set_float32_matmul_precision("medium"), {"the matmul precision": "medium"}),
        (lambda: torch.set_num_threads(2), {"the number of threads": "2"}),
        (lambda: os.chdir(".."), {"the working folder": "changed"}),
        (lambda: signal.signal(signal.SIGUSR1, signal.SIG_IGN), {"the SIGUSR1 handler": "SIG_IGN"}),
        (lambda: os.environ.update(LEFT_BEHIND="1"), {}),
        (lambda: warnings.simplefilter("error"), {}),
        (lambda: random.seed(1), {}),
    ],
)
def test_what_a_trainer_leaves_is_noted_and_put_back(change, reported):
    class Careless(ReferenceAdapter):
        def run(self, scenario, kit):
            super().run(scenario, kit)
            change()

    runner = Runner(Careless)
    before = state()
    assert runner.run(MATRIX["sized"]).left_behind == reported
    assert state() == before
    OPEN_BLOCKS.clear()


def test_the_handler_that_torch_sets_for_workers_is_not_the_trainers():
    with patch("torch.utils.data._utils.signal_handling._SIGCHLD_handler_set", False):
        assert Runner("reference").run(MATRIX["workers"]).left_behind == {}


class Poisonable:
    """A source whose shared process clips by mistake, once any scenario has clipped there."""

    def __init__(self):
        source = self

        class Adapter(ReferenceAdapter):
            def trainer_arguments(self, kit, call):
                arguments = super().trainer_arguments(kit, call)
                if call.settings.gradient_clip_val or source.is_poisoned:
                    arguments["gradient_clip_val"] = 0.01
                    source.is_poisoned = True
                return arguments

        self.is_poisoned = False
        self.run = Runner(Adapter).run
        self.capabilities = ReferenceAdapter().describe()

    def run_fresh(self, scenario):
        with patch.object(self, "is_poisoned", False):
            return self.run(scenario)

    def restart(self):
        self.is_poisoned = False


def test_explore_reports_the_real_failure_and_not_those_that_follow_from_it():
    source = Poisonable()
    source.is_poisoned = True
    examination = Examination(source, source.capabilities, {}, ())
    findings = examination.examine(features.completed(["clipping", "limit"]), ["weights"])
    assert [cause.id for cause in findings.causes] == ["explore/weights.clipping"]
    assert [cause.id for cause in findings.unconfirmed] == ["explore/weights.plain"]
    assert not source.is_poisoned


def test_a_check_that_passes_starts_no_fresh_process():
    source = Poisonable()
    source.run_fresh = None
    assert Judge(source).verdict(all_checks()["fetch/identity.sized"])[0].status == "pass"


WEARS_OUT = """
runs = 0

def trainer_arguments(self, kit, call):
    self.runs += 1
    arguments = super().trainer_arguments(kit, call)
    if self.runs > 1 or call.settings.limit_train_batches == 2:
        arguments["limit_train_batches"] = 1
    return arguments
"""


def test_run_keeps_only_the_failures_that_a_fresh_process_shows():
    chosen = "fetch/identity.sized or fetch/identity.one_batch or identity.limit_below or identity.limit_equal"
    run = conformance("run", "--trainer", adapter_file(WEARS_OUT), "-k", chosen, "--json", "report.json")
    results = {result["id"]: result for result in json.loads(Path("report.json").read_text())["results"]}
    assert [name for name, result in results.items() if result["status"] != "pass"] == ["fetch/identity.limit_below"]
    assert "Passed only in a fresh process: fetch/identity.limit_equal." in run.stdout


def test_without_sound_forks_a_fresh_process_is_a_new_one():
    with closing(Sandbox(adapter_file(WEARS_OUT), timeout=60)) as sandbox:
        sandbox._forks_are_sound = False
        assert [len(sandbox.run_fresh(MATRIX["sized"]).select(Kind.STEP)) for _ in range(2)] == [6, 6]


def test_a_fault_in_a_loader_hook_leaves_lightnings_patches_to_no_later_scenario():
    before = dict(vars(torch.utils.data.DataLoader))
    judge = Judge(Runner("pytorch-lightning"))
    assert judge.verdict(all_checks()["errors/datamodule.train_dataloader"])[0].status == "pass"
    assert dict(vars(torch.utils.data.DataLoader)) == before
    assert judge.verdict(all_checks()["loaders/own_class.nested.argument"])[0].status == "fail"

"""The suite judges hooks that were added to the registry."""

import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from conformance import Capabilities
from conformance.adapters.lightning import LightningAdapter
from conformance.adapters.reference import ReferenceAdapter
from conformance.checks import all_checks
from conformance.execution.runner import Runner
from conformance.judging.judge import Judge
from reference_trainer import Trainer
from spec import REGISTRY, Hook, Parameter, load_registry
from tests.conftest import ROOT
from tests.suite.commands import conformance, statuses

SPEC = ROOT / "docs/examples/custom_hook/hooks.toml"
EXTENDED = load_registry(SPEC)


def verdicts(adapter, registry=EXTENDED):
    judge = Judge(Runner(adapter, registry))
    custom = {id: check for id, check in all_checks(registry.custom_hooks()).items() if id not in all_checks()}
    return {id: judge.verdict(check)[0].status for id, check in custom.items()}


def failing(adapter):
    return {id for id, status in verdicts(adapter).items() if status != "pass"}


def test_the_command_line_takes_a_spec_file_under_xdist():
    run = conformance(
        "run", "--spec", SPEC, "-n", "2", "-k", "on_hard_batch", "--json", "report.json", "--html", "page"
    )
    assert run.returncode == 0
    assert list(statuses().values()) == ["pass"] * 10
    assert "<th>on_hard_batch</th>" in Path("page").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "facts",
    [
        {"owners": ("datamodule", "module"), "calling": "provider", "default": "pass_through", "stage": "test"},
        {"owners": ("module", "datamodule"), "calling": "provider", "stage": "predict"},
        {"owners": ("module", "datamodule", "callback"), "stage": "validation", "profiled": False},
        {"owners": ("callback",), "callback_context": True},
    ],
)
def test_the_reference_trainer_passes_with_each_kind_of_record(facts):
    hook = Hook(name="on_thing", doc="Runs.", parameters=(Parameter(name="batch"), Parameter(name="loss")), **facts)
    assert set(verdicts(ReferenceAdapter(), REGISTRY.extended(hook)).values()) == {"pass"}


def test_a_trainer_that_ignores_the_record_fails():
    class Stale(ReferenceAdapter):
        def trainer_arguments(self, kit, call):
            changed = kit.registry.with_hook(
                "on_hard_batch", profiled=False, logging=None, owners=("module", "callback")
            )
            return {**super().trainer_arguments(kit, call), "registry": changed}

    per_owner = {
        f"{family}/{owner}.on_hard_batch" for family in ("profiling", "logging") for owner in ("module", "callback")
    }
    assert failing(Stale()) == {*per_owner, "order/custom.on_hard_batch"}


def test_a_trainer_that_changes_the_arguments_and_drops_the_result_fails():
    call_hook = Trainer.call_hook
    with patch.object(Trainer, "call_hook", lambda self, name, loss: call_hook(self, name, None) and None):
        assert failing(ReferenceAdapter()) == {
            "arguments/callback.on_hard_batch",
            "arguments/module.on_hard_batch",
            "effects/custom.on_hard_batch",
        }


def test_a_trainer_without_custom_hooks_is_unsupported():
    assert set(verdicts(LightningAdapter()).values()) == {"unsupported"}


def test_a_trainer_may_call_a_custom_hook_at_a_point_of_its_own():
    loop_class = runpy.run_path(str(ROOT / "docs/examples/own_trainer/loop.py"))["Loop"]

    class Adapter:
        def describe(self):
            return Capabilities(name="loop", version="1", hooks={"module.training_step", "callback.on_hard_batch"})

        def run(self, scenario, kit):
            step, hard = kit.hook("module.training_step"), kit.hook("callback.on_hard_batch")
            listener = SimpleNamespace(epoch_started=dict, epoch_finished=dict, batch_finished=lambda *_: hard(1.0))
            loop = loop_class(
                kit.network, kit.optimizer(), lambda *each: step(*each)["loss"], None, listeners=[listener]
            )
            for call in kit.calls():
                kit.attempt(partial(loop.fit, kit.loaders("train"), epochs=call.settings.max_epochs))

    judged = {id: status for id, status in verdicts(Adapter()).items() if status != "unsupported"}
    assert judged == {"errors/callback.on_hard_batch": "pass", "order/custom.on_hard_batch": "pass"}

"""An adapter's mistake is an `error` that says what to do, and never a verdict on the trainer."""

import sys
from pathlib import Path

import pytest

from conformance import Capabilities
from conformance.adapter import AdapterError
from conformance.adapters.lightning import LightningAdapter
from conformance.adapters.reference import ReferenceAdapter
from conformance.checks import all_checks
from conformance.execution.runner import Runner
from conformance.execution.targets import load_adapter
from conformance.judging.judge import Judge
from tests.programs import with_hooks
from tests.suite.commands import adapter_file


def verdict(check="profiling/module.setup", **methods):
    return Judge(Runner(with_hooks(ReferenceAdapter, **methods)())).verdict(all_checks()[check])[0]


def without_profile(self, scenario, kit):
    ReferenceAdapter.run(self, scenario, kit)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda self, scenario, kit: None, "left calls out"),
        (lambda self, scenario, kit: list(kit.calls()), "did not make its fit call"),
        (lambda self, scenario, kit: kit.hook("training_step"), "Did you mean 'module.training_step'"),
        (lambda self, scenario, kit: kit.loaders("validation"), "Use one of train, val"),
        (lambda self, scenario, kit: sys.exit(0), "raised SystemExit"),
        (without_profile, "returned no profile"),
    ],
)
def test_a_mistake_in_run(run, message):
    result = verdict(run=run)
    assert result.status == "error"
    assert message in result.message


@pytest.mark.parametrize(
    ("describe", "message"),
    [
        (lambda self: {}, "returned a dict"),
        (lambda self: Capabilities(name="mine", version="1"), "`hooks`: Field required"),
        (
            lambda self: Capabilities(name="mine", version="1", hooks={"module.training_step", "x"}),
            "`hooks`: 'x' is not",
        ),
        (lambda self: Capabilities(name="mine", version="1", hooks=set()), "every trainer has `module.training_step`"),
    ],
)
def test_a_mistake_in_describe(describe, message):
    with pytest.raises(AdapterError, match=message):
        verdict(describe=describe)


def test_a_trainer_that_declares_nothing_is_still_judged_on_fetching_and_order():
    def describe(self):
        return Capabilities(name="bare", version="1", hooks={"module.training_step"})

    checks = (
        "fetch/identity.sized",
        "order/core.sized",
        "fetch/identity.accumulation",
        "profiling/module.training_step",
    )
    assert [verdict(check, describe=describe).status for check in checks] == [
        "pass",
        "pass",
        "unsupported",
        "unsupported",
    ]


def test_missing_lightning_says_how_to_add_it():
    with pytest.raises(AdapterError, match=r"pip install pytorch-lightning.*deps\+="):
        with_hooks(LightningAdapter, packages=("not_installed.pytorch",))()


@pytest.fixture
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.usefixtures("_own_import_path")
def test_targets_load_from_a_file_a_module_and_an_entry_point(tmp_path):
    adapter_file("pass", "house_adapter.py")
    metadata = tmp_path / "house-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: house\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[trainer_hookspec.adapters]\nhouse = house_adapter:Mine\n")
    for target in ("house_adapter.py:Mine", "house_adapter:Mine", "house"):
        assert type(load_adapter(target)).__name__ == "Mine"


@pytest.mark.usefixtures("_own_import_path")
@pytest.mark.parametrize(("name", "message"), [("Other", "has no `Other`"), ("Half", "has no `run` method")])
def test_a_target_that_is_no_adapter(name, message):
    Path("half.py").write_text("class Half:\n    def describe(self): ...")
    with pytest.raises(AdapterError, match=message):
        load_adapter(f"half.py:{name}")

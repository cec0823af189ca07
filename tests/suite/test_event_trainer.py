"""A hand-written trainer of another shape than the guide's passes, and each fault planted in it is found."""

import shutil
import sys
from pathlib import Path

import pytest

from conformance.checks import all_checks
from conformance.execution.runner import Runner
from conformance.execution.targets import load_adapter
from conformance.judging.judge import Judge

UPDATE = '    bus.emit("before_update", optimizer=optimizer)\n'


@pytest.fixture
def judge_with(monkeypatch):
    def build(*changes):
        shutil.copytree(Path(__file__).with_name("event_trainer"), ".", dirs_exist_ok=True)
        for old, new in changes:
            source = Path("event_trainer.py").read_text()
            assert old in source
            Path("event_trainer.py").write_text(source.replace(old, new))
        return Judge(Runner(load_adapter("event_adapter.py:EventAdapter")))

    monkeypatch.setattr(sys, "path", list(sys.path))
    yield build
    del sys.modules["event_trainer"]


def test_it_fails_no_must_check(judge_with):
    judge = judge_with()
    results = [judge.verdict(check)[0] for check in all_checks().values()]
    assert [each.id for each in results if each.status == "error" or (each.failed and each.level == "must")] == []
    assert sum(each.status == "pass" for each in results) > 250


@pytest.mark.parametrize(
    ("check", "changes"),
    [
        ("effects/modes.validation", [("model.eval()", "pass")]),
        ("effects/modes.validation", [("torch.no_grad()", "torch.enable_grad()")]),
        ("effects/modes.validation", [("module.training = mode", "pass")]),
        ("order/work.sized", [(UPDATE, ""), ("    bus.step += 1\n", f"    bus.step += 1\n{UPDATE}")]),
        ("transfer/results.train", [("queue.append(move(batch))", "queue.append(move(batch) and batch)")]),
        ("profiling/planted_delay", [("self.totals[name] +=", "self.totals[name] =")]),
    ],
)
def test_a_planted_fault_is_found(judge_with, check, changes):
    assert judge_with(*changes).verdict(all_checks()[check])[0].status == "fail"

"""MMEngine's iteration-based loop fails only where its epoch-based one does. `tox -e trainers` has MMEngine."""

import pytest

from conformance.checks import all_checks
from conformance.execution.runner import Runner
from conformance.judging.judge import Judge
from tests.releases import recorded


def test_its_must_failures_are_among_those_of_the_other_loop():
    pytest.importorskip("mmengine")
    judge = Judge(Runner("conformance.adapters.mmengine_iterations:IterationAdapter"))
    results = [judge.verdict(check)[0] for check in all_checks().values()]
    grave = {each.id for each in results if each.status == "error" or (each.failed and each.level == "must")}
    assert grave <= set(recorded.read("mmengine")["fail"])
    assert {"resume/data_position.mid_epoch", "fetch/identity.step_limit"} <= {
        each.id for each in results if each.status == "pass"
    }

"""The committed results show that the suite finds real defects. `tox -m matrix` shows that they are current."""

import pytest
from packaging.version import Version

from conformance.adapters.reference import ReferenceAdapter
from conformance.checks import all_checks
from conformance.execution.runner import Runner
from conformance.judging.judge import Judge
from tests.releases import recorded
from tests.releases.__main__ import differences
from tests.releases.defects import DEFECTS
from tests.suite.commands import report_of


@pytest.mark.parametrize("defect", DEFECTS, ids=lambda defect: defect.checks[0])
def test_a_defect_fails_on_its_bad_release_and_passes_where_it_is_absent(defect):
    for check in defect.checks:
        assert recorded.status(recorded.read(defect.bad), check) == "fail"
        assert Judge(Runner(ReferenceAdapter())).verdict(all_checks()[check])[0].status == "pass"
        if defect.good:
            assert recorded.status(recorded.read(defect.good), check) == "pass"


@pytest.mark.parametrize("release", [*recorded.releases(), *recorded.OTHER_TRAINERS])
def test_results_are_for_todays_checks_and_have_no_error(release):
    results = recorded.read(release)
    assert results["checks"] == len(all_checks())
    assert {*results["fail"], *results["unsupported"]} <= all_checks().keys()
    assert results["error"] == []


def test_the_matrix_has_every_minor_release():
    minors = {Version(release).release[:2] for release in recorded.releases()}
    assert minors == {*((1, minor) for minor in range(5, 10)), *((2, minor) for minor in range(7))}


def test_the_only_module_hooks_unprofiled_in_current_lightning_are_the_real_gaps():
    failed = [check for check in recorded.read("2.6.6")["fail"] if check.startswith("profiling/module.")]
    assert failed == ["profiling/module.backward.manual", "profiling/module.clip_gradients"]


def test_recording_a_selection_keeps_the_other_verdicts():
    fixed, new, kept, absent = sorted(all_checks())[:4]
    committed = {"checks": 9, "error": [], "fail": [fixed, kept, "removed/check"], "unsupported": [new, absent]}
    found = recorded.updated(committed, report_of({fixed: "pass", new: "fail"}, complete=False))
    assert (found["checks"], found["fail"], found["unsupported"]) == (len(all_checks()), [new, kept], [absent])


def test_a_changed_verdict_is_noticed_in_both_directions():
    committed = recorded.read("2.6.6")
    fixed, *rest = committed["fail"]
    found = {**committed, "fail": [*rest, "transfer/reshaped"]}
    assert differences(committed, committed) == []
    assert differences(committed, found) == [f"  {fixed}: was fail, is pass", "  transfer/reshaped: was pass, is fail"]

"""Ignite, Transformers and TorchTNT, as installed, get the verdicts that are committed for them."""

import gc
import re
from collections import Counter

import pytest

from conformance.checks import all_checks
from conformance.execution.runner import Runner
from conformance.execution.targets import load_adapter
from conformance.judging.judge import Judge
from tests.conftest import ROOT
from tests.releases import recorded


@pytest.fixture
def frozen_heap():
    """Transformers collects garbage in every run, which goes through all that earlier tests have left."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("frozen_heap")
@pytest.mark.parametrize("trainer", recorded.TESTED_TRAINERS)
def test_verdicts_are_the_committed_ones_and_cover_the_main_families(trainer):
    judge, committed = Judge(Runner(load_adapter(trainer))), recorded.read(trainer)
    results = [judge.verdict(check)[0] for check in all_checks().values()]
    assert {each.id: each.status for each in results} == {id: recorded.status(committed, id) for id in all_checks()}
    passed = Counter(each.family for each in results if each.status == "pass")
    assert passed.keys() >= {"fetch", "transfer", "order", "arguments", "errors", "effects"}
    assert passed.total() >= 25
    assert all(each.message for each in results if each.status == "unsupported")


@pytest.mark.parametrize("trainer", recorded.OTHER_TRAINERS)
def test_each_shipped_trainer_is_judged_on_resuming_and_logging(trainer):
    judged = Counter(id.partition("/")[0] for id in all_checks().keys() - set(recorded.read(trainer)["unsupported"]))
    assert judged["resume"] >= 10
    assert judged["logging"] >= 3


def test_a_trainer_without_a_profiler_is_unsupported_there_with_the_reason():
    result = Judge(Runner(load_adapter("transformers"))).verdict(all_checks()["profiling/module.training_step"])[0]
    assert (result.status, result.message) == ("unsupported", "The trainer has no profiler of its hooks.")


def test_no_check_names_a_trainer():
    sources = [*(ROOT / "conformance/checks").glob("*.py"), *(ROOT / "conformance/judging").glob("*.py")]
    names = re.compile("lightning|ignite|transformers|torchtnt|skorch|mmengine|fastai|keras", re.IGNORECASE)
    assert [path.name for path in sources if names.search(path.read_text())] == []

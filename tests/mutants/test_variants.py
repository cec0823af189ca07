"""A sound trainer passes if its adapter tells the truth about it, and fails if not."""

from fnmatch import fnmatch

import pytest

from conformance import Feature
from conformance.adapters.reference import ReferenceAdapter
from conformance.checks import all_checks
from conformance.kit import Kit
from tests.mutants import reference_data
from tests.mutants.mutation import new_judge, other_than, verdicts
from tests.mutants.variants import (
    Idle,
    LooksTwoAhead,
    NoEpochEndAtStepLimit,
    TransfersAfterBatchStart,
    adapter_for,
)

# The trainer, the truth about it, the checks that it could affect, and those that catch an untruth.
VARIANTS = {
    "two_ahead": (
        LooksTwoAhead,
        {"sized_lookahead": 2, "unsized_lookahead": 2},
        "fetch/* transfer/* order/co* resume/* effects/* profiling/fetch.* errors/dataset.* isolation/*",
        "fetch/lookahead.sized fetch/lookahead.unsized",
    ),
    "transfer_after_batch_start": (
        TransfersAfterBatchStart,
        {"transfers_before_batch_start": False},
        "transfer/* order/* arguments/* */*transfer* */*batch_start profiling/counts.* profiling/tight.*",
        "transfer/point.train transfer/point.val transfer/point.test transfer/point.predict",
    ),
    "no_epoch_end_at_step_limit": (
        NoEpochEndAtStepLimit,
        {"ends_epoch_at_step_limit": False},
        "*step_limit* resume/finished.*",
        "order/counts.step_limit order/core.step_limit",
    ),
}


def _matching(patterns):
    groups = [[each for each in all_checks() if fnmatch(each, pattern)] for pattern in patterns.split()]
    assert all(groups)
    return [each for group in groups for each in group]


@pytest.mark.parametrize("name", VARIANTS)
def test_a_sound_variant_passes_when_declared(name):
    trainer, truth, affected, _ = VARIANTS[name]
    declined = _matching("arguments/dataloader_iter.*several")  # The reference trainer refuses those programs.
    judged = [each for each in _matching(affected) if each not in declined]
    assert other_than("pass", new_judge(adapter_for(trainer, **truth)), judged) == {}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_that_is_not_declared_fails(name):
    trainer, _, _, catching = VARIANTS[name]
    assert other_than("fail", new_judge(adapter_for(trainer)), catching.split()) == {}


@pytest.mark.parametrize("name", VARIANTS)
def test_declaring_a_variant_that_the_trainer_is_not_fails(name):
    _, untruth, _, catching = VARIANTS[name]
    assert other_than("fail", new_judge(adapter_for(**untruth)), catching.split()[:1]) == {}


def test_a_hook_that_fires_without_being_declared_fails():
    hooks = ReferenceAdapter().describe().hooks - {"callback.on_train_start"}
    judge = new_judge(adapter_for(hooks=hooks))
    assert other_than("fail", judge, ["profiling/callback.on_train_start", "errors/callback.on_train_start"]) == {}
    assert other_than("pass", judge, ["profiling/module.on_train_start"]) == {}


def test_a_trainer_that_does_nothing_fails_every_check():
    judge = new_judge(adapter_for(Idle, features=frozenset(Feature)))
    damaged = _matching("resume/damaged.*")  # It has saved no file that could be damaged.
    # The trainer lacks these callbacks and files, so the adapter declines before any entry point.
    declined = _matching("*/*fine_tuning.* */*prun* state/after_exception.* state/rebuilt.*table")
    declined += _matching("*/*.fine_tuning */*.added_group */*.thawed_twice monitors/functions monitors/spike.*")
    # A constructor can refuse a setting, and those are not idle.
    others = all_checks().keys() - {*damaged, *declined, *_matching("refusals/*")}
    assert other_than("fail", judge, [*others, *_matching("refusals/loading.* refusals/data.* refusals/own_*")]) == {}
    assert other_than("unsupported", judge, [*damaged, *declined]) == {}


@pytest.fixture
def totals_only(monkeypatch):
    """An adapter that cannot see spans, as with a profiler that only adds up."""
    for name in ("span_started", "span_stopped"):
        monkeypatch.setattr(Kit, name, lambda kit, span: None)
    return adapter_for(profile_detail="totals")


def test_a_sound_profiler_of_totals_passes_what_totals_can_show(totals_only):
    judge = new_judge(totals_only)
    judged = _matching("profiling/*.on_train_batch_* profiling/module.training_step profiling/fetch.test*")
    assert other_than("pass", judge, [*judged, "profiling/counts.several_callbacks"]) == {}
    assert other_than("unsupported", judge, ["profiling/balance.unsized", "profiling/tight.unsized"]) == {}


@pytest.mark.parametrize("name", ["span_stops_before_its_call", "row_drops_its_first_call", "second_loader_unprofiled"])
def test_a_broken_profiler_is_caught_from_its_totals(totals_only, name):
    (mutant,) = [each for each in reference_data.mutant if each.name == name]
    with mutant.applied():
        judge = new_judge(totals_only)
        assert other_than("fail", judge, mutant.fails) == {}
        assert other_than("pass", judge, mutant.spares) == {}


def test_declaring_spans_without_reporting_them_fails(totals_only):
    results = verdicts(new_judge(ReferenceAdapter), ["profiling/module.training_step", "errors/spans"])
    assert [each.status for each in results.values()] == ["fail", "fail"]

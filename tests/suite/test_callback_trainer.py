"""A trainer with callbacks fails no `must` check for its sound habits, and the check that is due for each fault."""

import pickle
from functools import cache

import pytest

from conformance.checks import all_checks
from conformance.execution.runner import Runner
from conformance.judging.judge import Judge
from conformance.probes.updates import UpdateWatcher
from conformance.scenario.matrix import SIZED, fit, scenario
from tests.suite.callback_trainer.adapter import CallbackAdapter


@cache
def judge_of(habits):
    return Judge(Runner(CallbackAdapter(habits)))


def result(habits, check):
    return judge_of(habits).verdict(all_checks()[check])[0]


@pytest.mark.parametrize(
    ("habits", "conventions"),
    [
        (
            "adds_context refuses early_epoch fit_events restarts_counters warns_of_failed_save mean_of_batches",
            "advances_epoch_early=True fit_hooks_around_evaluation=True restarts_counters=True",
        ),
        ("starts_anew trains_twice", "validates_before_epoch_end=False sets_sampler_epoch='never'"),
    ],
)
def test_sound_habits_are_worked_out_and_fail_no_must_check(habits, conventions):
    results = [result(habits, check) for check in all_checks()]
    grave = [each for each in results if each.status == "error" or (each.failed and each.level == "must")]
    assert {each.id: each.message for each in grave} == {}
    assert set(conventions.split()) <= set(judge_of(habits).conventions())
    assert sum(each.status == "pass" for each in results) > 200


@pytest.mark.parametrize(
    ("check", "status"),
    [
        ("resume/validation.epoch_end", "pass"),  # It saves before the epoch's validation.
        ("arguments/callback.on_load_checkpoint", "pass"),  # No module marks its checkpoints.
        ("order/callbacks.predict", "unsupported"),
        ("order/core.accumulation", "pass"),  # It applies a short window after the last batch's end hook.
        ("order/work.accumulation", "pass"),
    ],
)
def test_a_check_asks_for_no_more_than_it_is_about(check, status):
    assert result("", check).status == status


@pytest.mark.parametrize(
    ("habits", "check"),
    [
        ("hides_attribute_errors", "errors/kind.built_in"),
        ("keeps_first_value", "errors/kind.two_values"),
        ("hides_failed_save", "errors/failed_save"),
        ("skips_missing_weights", "resume/damaged.missing"),
        ("saves_own_epochs", "resume/twice.epoch_end"),
        ("initialises_in_fit", "resume/evaluation.then_fit"),
        ("limit_goes_on", "resume/batches.limited"),
        ("restarts_counters", "resume/step_counter"),
        ("starts_anew trains_twice", "resume/finished.anew"),
        ("keeps_gradients", "resume/second_fit.after_a_fault"),
        ("keeps_gradients", "resume/second_fit.after_a_fault_in_window"),
        ("clears_scores_late", "logging/reported.val_loss.after_a_fault"),
        ("keeps_its_place", "errors/reusable.last_batch"),
        ("updates_after_batch_end", "order/work.accumulation"),
    ],
)
def test_a_fault_fails_its_check(habits, check):
    assert (result(habits, check).status, result("", check).status) == ("fail", "pass")


def test_a_worker_that_is_no_fork_can_be_sent_its_ledger_while_updates_are_read_from_the_weights():
    ledger = Runner(CallbackAdapter("")).run(scenario("fit", fit(SIZED)))
    with UpdateWatcher(ledger, lambda: None):
        sent = pickle.loads(pickle.dumps(ledger))
    assert sent.events
    assert (sent.events, sent.scenario) == (ledger.events, ledger.scenario)

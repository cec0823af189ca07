"""No check passes on nothing. Each case takes a part out of a sound trainer's evidence."""

import copy
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest

from conformance.adapters.lightning import LightningAdapter
from conformance.adapters.reference import ReferenceAdapter
from conformance.checks import all_checks, errors
from conformance.contract import Unsupported
from conformance.explore import features
from conformance.explore.rulebook import RULES
from conformance.judging.judge import Failure
from conformance.scenario import arithmetic
from conformance.trace import Kind
from tests.mutants.mutation import sound_judge


@cache
def evidence(adapter, scenario):
    return sound_judge(adapter).attempt(scenario)


def judge_after(*edits, adapter=ReferenceAdapter):
    """A judge whose events have been through the edits. Each changes an event, or returns true to have it left out."""

    def edited(ledger):
        events = [event for event in copy.deepcopy(ledger.events) if not any(edit(event) for edit in edits)]
        return replace(ledger, events=events, peers=list(map(edited, ledger.peers)))

    judge = copy.copy(sound_judge(adapter))
    vars(judge).update(_source=SimpleNamespace(run=lambda scenario: edited(evidence(adapter, scenario))), _evidence={})
    return judge


def without(kind, name=None, call=None):
    return lambda event: event.kind is kind and name in (None, event.name) and call in (None, event.call)


def having(kind, **data):
    return lambda event: event.data.update(data) if event.kind is kind else None


def without_keys(kind, part, *prefixes):
    """Empty the dict at the dotted path `part` of those events, or take out just the keys with these prefixes."""

    def edit(event):
        values = event.data if event.kind is kind else {}
        for key in part.split("."):
            values = values.get(key, {})
        if isinstance(values, dict):
            for name in [name for name in values if name.startswith(prefixes or "")]:
                del values[name]

    return edit


def no_sanity_check(event):
    return without(Kind.STEP, "val")(event) and event["weights"] == pytest.approx(arithmetic.INITIAL_WEIGHTS)


NO_FILES = having(Kind.FILES, updates={}, links={}, best=None, best_score=None, last=None)
NO_VALIDATION = without(Kind.STEP, "val")
NO_UPDATES = without(Kind.UPDATE)
NO_ROWS = without(Kind.ROW)
NO_VALUES = without(Kind.VALUE)
ROWS_OF_OTHERS = having(Kind.ROW, metrics={"speed": 1.0})
NO_SPANS = [without(Kind.SPAN_START), without(Kind.SPAN_STOP)]
NO_SECOND_FIT = without(Kind.STEP, call=1)


def no_backbone(part):
    return [without_keys(kind, f"state.{part}", "backbone.") for kind in (Kind.STEP, Kind.STATE)]


def only_spans_of_steps(event):
    return event.kind in (Kind.SPAN_START, Kind.SPAN_STOP) and not event.name.endswith("training_step")


def no_stamps(event):
    if "stamps" in event.data:
        event.data["stamps"] = [""]


def only_the_first_ranks_values(event):
    return event.kind is Kind.VALUE and event["value"] > 5


CHECKS = [
    ("checkpoints/last.top_three", [NO_FILES], "fail", "a last checkpoint"),
    ("checkpoints/last.top_three", [NO_FILES, NO_VALIDATION], "fail", "a validation"),
    ("checkpoints/kept.lowest", [NO_FILES, NO_VALIDATION], "fail", "a validation"),
    ("checkpoints/best.lowest", [NO_FILES, NO_VALIDATION], "fail", "a validation"),
    ("checkpoints/untouched.another_run", [NO_FILES], "fail", "checkpoints from the first call"),
    ("effects/modes.no_inference.validation", [NO_VALIDATION], "fail", "a validation"),
    ("stopping/never", [NO_VALIDATION], "fail", "a validation"),
    ("logging/module.training_step", [without(Kind.LOG)], "unsupported", "no chance to log"),
    ("logging/withheld", [ROWS_OF_OTHERS], "fail", "logged values"),
    *(
        (
            f"attributes/stopping.{name}",
            [without_keys(Kind.READING, "value", "stopping_reason_m")],
            "unsupported",
            "why",
        )
        for name in ("patience_exhausted", "not_stopped")
    ),
    ("weights/frozen.throughout", no_backbone("weights"), "fail", "to have weights"),
    ("loaders/own_class.mixin.predict", [without(Kind.ITER)], "fail", "never iterated"),
    (
        "arguments/module.on_before_batch_transfer",
        [without_keys(Kind.ENTER, "arguments", "dataloader_idx")],
        "unsupported",
        "no parameter",
    ),
    ("arguments/positions.unsized", [without_keys(Kind.ENTER, "arguments")], "unsupported", "No hook gets"),
    ("isolation/checkpoint_path", [NO_UPDATES], "fail", "call 3 to train"),
    ("isolation/weights_kept", [NO_UPDATES], "fail", "call 1 to train"),
    ("isolation/frozen_part", [NO_VALIDATION], "fail", "a validation"),
    ("isolation/sanity_check_metrics", [no_sanity_check], "fail", "a sanity check"),
    ("isolation/sanity_check_metrics", [having(Kind.STEP, metrics={})], "unsupported", "no metrics at all"),
    ("isolation/sanity_check_randomness", [no_sanity_check], "fail", "a sanity check"),
    ("metrics/own_epoch.sized", [NO_UPDATES, NO_ROWS], "fail", "updates"),
    ("metrics/rates.each_step", [NO_UPDATES, NO_ROWS], "fail", "updates"),
    ("metrics/labels.test_several", [ROWS_OF_OTHERS], "fail", "rows with"),
    ("metrics/labels.test_several", [ROWS_OF_OTHERS, NO_VALUES], "unsupported", "No row has"),
    ("metrics/results.test_several", [NO_VALUES], "unsupported", "No epoch value"),
    ("metrics/synced.steps", [only_the_first_ranks_values, NO_ROWS], "fail", "every rank"),
    ("profiling/tight.unsized", [only_spans_of_steps], "unsupported", "whole span"),
    ("transfer/once.sized", [having(Kind.STEP, batches=())], "fail", "the suite's batches"),
    ("transfer/around.train", [no_stamps], "unsupported", "transfer/results.train"),
    *(
        (f"resume/second_fit.{name}", [NO_SECOND_FIT], "unsupported", "nothing to do")
        for name in ("epoch_schedule", "step_schedule", "window")
    ),
]


@pytest.mark.parametrize(("check", "edits", "status", "words"), CHECKS, ids=[row[0] for row in CHECKS])
def test_a_check_does_not_pass_without_its_evidence(check, edits, status, words):
    assert judge_after().verdict(all_checks()[check])[0].status == "pass"
    result = judge_after(*edits).verdict(all_checks()[check])[0]
    assert result.status == status
    assert words in result.message


def test_fine_tuning_does_not_pass_without_the_buffers_that_it_judges():
    check = all_checks()["weights/fine_tuning.frozen"]
    assert judge_after(adapter=LightningAdapter).verdict(check)[0].status == "pass"
    result = judge_after(*no_backbone("buffers"), adapter=LightningAdapter).verdict(check)[0]
    assert result.status == "fail"
    assert "to have buffers" in result.message


def test_a_trainer_that_never_sets_up_still_has_to_tear_down(monkeypatch):
    sites = [site for site in errors._FAULTY_SITES if str(site) == "module.on_train_batch_end"]
    monkeypatch.setattr(errors, "_FAULTY_SITES", sites)  # A fault in each hook takes seconds.
    check = all_checks()["errors/teardown"]
    assert judge_after().verdict(check)[0].status == "pass"
    result = judge_after(without(Kind.ENTER, "module.setup"), without(Kind.ENTER, "module.teardown")).verdict(check)[0]
    assert result.status == "fail"
    assert "teardown ran 0 times" in result.message


def test_missing_validations_are_one_cause_in_all_families():
    judge = judge_after(NO_FILES, NO_VALIDATION)
    ids = ("checkpoints/kept.lowest", "checkpoints/best.lowest", "stopping/never", "isolation/frozen_part")
    assert len({judge.verdict(all_checks()[check])[1].cause for check in ids}) == 1


def test_early_stopping_without_a_message_is_still_held_to_its_epoch():
    def stops_at_once(event):
        if event.name == "EarlyStopping":
            event.data["value"] = {"stopped_epoch": 0}

    result = judge_after(stops_at_once).verdict(all_checks()["attributes/stopping.patience_exhausted"])[0]
    assert result.status == "fail"


@pytest.mark.parametrize(
    ("name", "wrong"),
    [("epoch_schedule", "learning_rate"), ("step_schedule", "learning_rate"), ("window", "weights")],
)
def test_a_trainer_that_takes_its_run_for_finished_is_judged_on_a_second_fit_after_a_stop(name, wrong):
    def spoil(event):
        if without(Kind.STEP, "train", 1)(event) and event["batch_idx"]:
            event.data[wrong] = {"learning_rate": 0.123, "weights": [9.0, 9.0]}[wrong]

    result = judge_after(spoil).verdict(all_checks()[f"resume/second_fit.{name}"])[0]
    assert result.status == "fail"
    assert "_stopped" in result.message


def test_a_refusal_to_fit_after_a_fault_is_no_pass():
    judge = judge_after(NO_SECOND_FIT)
    run = judge._source.run

    def refusing(scenario):
        ledger = run(scenario)
        refusal = replace(ledger.outcomes[1], error="RuntimeError: The model is already trained.")
        return replace(ledger, outcomes=ledger.outcomes | {1: refusal})

    judge._source.run = refusing
    assert judge.verdict(all_checks()["resume/second_fit.after_a_fault"])[0].status == "unsupported"


def apply(rule, text, *edits):
    case = features.completed(text.split())
    assert features.is_consistent(case)
    assert RULES[rule].applies(case)
    RULES[rule].judge(case, judge_after(*edits))


@pytest.mark.parametrize(
    ("rule", "text", "edits", "outcome", "words"),
    [
        ("best", "ranked every_n_steps", [NO_FILES], Failure, "a best checkpoint"),
        ("kept", "ranked every_n_steps", [NO_FILES], Failure, "a last checkpoint"),
        ("resumed_rates", "resume scheduler", [having(Kind.STEP, learning_rate=None)], Unsupported, "own optimizer"),
        ("resumed_sampler", "resume sampler", [having(Kind.SAMPLING, epoch=None)], Unsupported, "Neither run"),
        ("resumed_files", "from_last", [NO_FILES], Unsupported, "Neither run"),
        ("resumed_pairs", "resume", [without(Kind.ENTER, call=1)], Unsupported, "No start hook"),
        ("fault_spans", "fault profiler", NO_SPANS, Unsupported, "No span"),
        ("state", "clipping", [without(Kind.STEP)], Unsupported, "No step"),
    ],
)
def test_a_rule_does_not_hold_without_its_evidence(rule, text, edits, outcome, words):
    apply(rule, text)
    with pytest.raises(outcome, match=words):
        apply(rule, text, *edits)


@pytest.mark.parametrize(
    ("rule", "text", "words"),
    [
        ("best", "ranked step_limit", "No validation"),
        ("best", "ranked every_n_steps step_limit", "No validation"),
        ("kept", "ranked step_limit", "No validation"),
        ("stopping", "early_stopping step_limit", "No validation"),
        ("kept", "checkpoints every_n_steps stop_request accumulation", "No checkpoint"),
        ("logged_rates", "rate_monitor stop_request long_windows", "No row"),
        ("ranks_resumed", "ranks resume step_limit", "Nothing is left"),
    ],
)
def test_a_sound_run_without_an_occasion_is_not_judged(rule, text, words):
    with pytest.raises(Unsupported, match=words):
        apply(rule, text)

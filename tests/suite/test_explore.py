"""Generated scenarios: what they cover, how failures shrink, and how their ids are used."""

import json
import os
from itertools import islice
from pathlib import Path

import pytest

import reference_trainer
from conformance.adapters.reference import ReferenceAdapter
from conformance.contract import Feature, Unsupported
from conformance.execution.runner import Runner
from conformance.explore import exemptions, features, scenarios
from conformance.explore.covering import Covering, groups
from conformance.explore.explorer import Explorer, Request, parse_id
from conformance.explore.grouping import grouped
from conformance.explore.rulebook import RULES
from conformance.explore.search import Examination, Ruling, shrunk
from conformance.report.diff import compare
from conformance.report.known_failures import KnownFailures
from conformance.report.terminal import summary
from conformance.results import Detail, Traces
from conformance.rules.pairs import StartsHaveEnds
from conformance.trace import Kind, Trace
from tests.mutants.mutation import patched
from tests.suite.commands import adapter_file, conformance, report_of, statuses


def case(text):
    return features.completed(text.split())


class Small(ReferenceAdapter):
    """The reference trainer, with a few of its features."""

    def describe(self):
        declared = frozenset({Feature.ACCUMULATION, Feature.CLIPPING, Feature.BATCH_LIMITS})
        return super().describe().model_copy(update={"features": declared})


class TwoFaults(Small):
    """It clips too tightly under accumulation, and does not accumulate under a limit."""

    def trainer_arguments(self, kit, call):
        arguments = super().trainer_arguments(kit, call)
        if call.settings.accumulate_grad_batches > 1 and call.settings.gradient_clip_val:
            arguments["gradient_clip_val"] /= 2
        if call.settings.limit_train_batches == 3:
            arguments["accumulate_grad_batches"] = 1
        return arguments


class ClearsAgain(reference_trainer.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        module.optimizer_zero_grad(trainer.current_epoch, batch_idx, trainer.optimizers[0])


def causes(adapter, text, rules=RULES):
    runner = Runner(adapter)
    return Examination(runner, runner.capabilities, {}, ()).examine(case(text), rules).causes


def explored(adapter, seed=0):
    request = Request(seed, budget=12, selects=lambda text: "weights" in text and "workers" not in text)
    explorer = Explorer([Runner(adapter)], request)
    explorer.run(lambda *progress: None)
    return explorer.report()


def test_every_name_in_the_tables_is_a_feature_or_a_rule():
    texts = [text for choice in features.CHOICES.values() for text in (choice.builds_on, choice.not_with)]
    texts += [text for rule in RULES.values() for text in (rule.needs, rule.unless)]
    lists = (exemptions.NEUTRAL, exemptions.LATER, exemptions.RESUMED, exemptions.RANKS, exemptions.LATER_RANKS)
    texts += [exemption.features for listed in lists for exemption in listed]
    assert (
        set(" ".join(texts).replace("|", " ").replace("+", " ").split()) | scenarios.NEUTRAL <= features.CHOICES.keys()
    )
    assert {name for rule in RULES.values() for name in rule.after.split()} <= RULES.keys()


def test_every_pair_is_covered_early_in_the_default_budget_and_each_case_reads_back_from_its_id():
    covering = Covering(features.CHOICES, lambda each: True, seed=3)
    assert covering.names == sorted(features.CHOICES)
    cases = list(islice(covering.cases(), 400))
    assert set(covering.pairs) <= {pair for each in cases for pair in groups(each, 2)}
    assert [parse_id(f"explore/steps.{features.label(each)}") for each in cases] == [("steps", each) for each in cases]


def test_shrinking_keeps_what_a_feature_builds_on():
    whole = case("sanity_check long_windows clipping logs profiler")
    assert shrunk(whole, lambda part: {"sanity_check", "accumulation"} <= part) == case("sanity_check accumulation")


def test_one_cause_does_not_hide_another_of_the_same_rule():
    found = {cause.id for cause in causes(TwoFaults, "long_windows clipping even_length few_hooks", ["weights"])}
    assert found == {"explore/weights.accumulation+clipping"}
    runner = Runner(TwoFaults)
    known = causes(TwoFaults, "accumulation clipping", ["weights"])
    wider = [case(f"accumulation clipping limit {name}") for name in ("even_length", "few_hooks", "unsized", "sampler")]
    found = [Examination(runner, runner.capabilities, {}, known).examine(each, ["weights"]).causes for each in wider]
    assert {cause.id for each in found for cause in each} == {"explore/weights.accumulation+limit"}


def test_a_declined_feature_is_no_failure_and_does_not_cost_the_others():
    class Picky(TwoFaults):
        def run(self, scenario, kit):
            if not scenario.calls[0].train[0].sized:
                raise Unsupported("It needs a length.")
            return super().run(scenario, kit)

    found = {cause.id: cause.verdict.ruling for cause in causes(Picky, "unsized accumulation clipping", ["weights"])}
    assert found == {
        "explore/finishes.unsized": Ruling.DECLINED,
        "explore/weights.accumulation+clipping": Ruling.FAILED,
    }


@pytest.mark.parametrize(
    ("owner", "attribute", "text", "expected"),
    [
        (reference_trainer.callbacks.EarlyStopping, "load_state_dict", "early_stopping after_fit", "resumed_steps"),
        (reference_trainer.Module, "on_validation_model_eval", "validation", "modes"),
        (reference_trainer.Module, "lr_scheduler_step", "scheduler frequency", "rates"),
        (reference_trainer.Module, "optimizer_zero_grad", "earlier_call", "weights"),
        (reference_trainer.callbacks.ModelCheckpoint, "load_state_dict", "top_two after_crash", "resumed_files"),
    ],
)
def test_a_rule_fails_when_the_trainer_skips_its_work(owner, attribute, text, expected):
    with patched(owner, attribute, lambda *args, **kwargs: None):
        assert expected in {cause.rule for cause in causes(ReferenceAdapter, text)}


@pytest.mark.parametrize(
    "text",
    [
        "plateau top_two logs mid_epoch",
        "earlier_validate ranked same_trainer step_limit",
        "accumulation across_epochs dataloader_iter",
        "epoch_scheduler last_batch overstated_length",
        "rare_reloads second_epoch stateful unsized",
        "in_validation ranks step_limit",
        "persistent_workers reloads resume",
        "ranks accumulation validation double after_crash console progress",
        "accumulation scaler validation_interval hook_logs earlier_test same_trainer",
        "test several_loaders datamodule profiler fault metric_objects",
    ],
)
def test_the_reference_trainer_holds_every_rule_of_a_full_case(text):
    assert features.is_consistent(case(text))
    assert [cause.id for cause in causes(ReferenceAdapter, text)] == []


@pytest.mark.parametrize(("fault", "rule"), [("unshared", "ranks_steps"), ("unsynced", "ranks_weights")])
def test_a_rule_on_ranks_fails_when_they_do_not_work_together(fault, rule):
    class Apart(ReferenceAdapter):
        def trainer_arguments(self, kit, call):
            if fault == "unsynced" and os.environ.get("RANK") == "1":
                kit.network.weight.register_hook(lambda gradient: gradient * 0)
            return super().trainer_arguments(kit, call) | {"use_distributed_sampler": fault != "unshared"}

    assert [cause.id for cause in causes(Apart, "ranks", ["ranks_steps", "ranks_weights"])] == [f"explore/{rule}.ranks"]


@pytest.mark.parametrize(
    ("is_affected", "text", "expected"),
    [
        (lambda kit, call: kit.scenario.steps == "shortened", "short_signature limit", "neutral.short_signature"),
        (lambda kit, call: call.resume, "resume", "resumed_whole.resume"),
        (lambda kit, call: os.environ.get("RANK") == "1", "ranks", "ranks_whole.ranks"),
        (lambda kit, call: call.resets_weights, "earlier_call", "later_whole.earlier_call"),
    ],
)
def test_a_difference_that_no_rule_looks_for_shows_in_the_whole_run(is_affected, text, expected):
    class Repeating(ReferenceAdapter):
        def trainer_arguments(self, kit, call):
            arguments = super().trainer_arguments(kit, call)
            if is_affected(kit, call):
                arguments["callbacks"].append(ClearsAgain())
            return arguments

    (cause,) = causes(Repeating, text, ["neutral", "resumed_whole", "ranks_whole", "later_whole"])
    assert cause.id == f"explore/{expected}"
    assert "after 1 step" in str(cause.verdict.problem)
    assert "Seen: the call of module.optimizer_zero_grad." in str(cause.verdict.problem)


def test_failures_that_diverge_alike_or_need_the_same_features_are_one_cause():
    differences = {
        "resumed_steps.mid_epoch": ("batch 2 of epoch 0", "batch 1 of epoch 0"),
        "resumed_steps.twice": ("batch 1 of epoch 1", "batch 0 of epoch 1"),
        "resumed_steps.epoch_start": ("batch 0 of epoch 1", "batch 5 of epoch 1"),
        "weights.accumulation+limit": ("(0.6, -0.1)", "(0.5, -0.2)"),
        "weights.accumulation+unsized": ("(0.6, -0.1)", "(0.5, -0.2)"),
        "order.accumulation+unsized": ("an end", "a start"),
        "weights.clipping": ("(0.7, -0.1)", "(0.6, -0.3)"),
    }
    report = report_of({f"explore/{name}": "fail" for name in differences})
    details = {
        f"explore/{name}": Detail(cause=name, traces=Traces(expected=[ours], observed=[theirs], first_difference=0))
        for name, (ours, theirs) in differences.items()
    }
    report = report.model_copy(update={"details": grouped(report.results, details)})
    assert [[result.id.removeprefix("explore/") for result in cause.results] for cause in report.causes()] == [
        ["order.accumulation+unsized", "weights.accumulation+limit", "weights.accumulation+unsized"],
        ["resumed_steps.mid_epoch", "resumed_steps.twice"],
        ["resumed_steps.epoch_start"],
        ["weights.clipping"],
    ]


def test_a_start_without_its_end_is_a_violation():
    trace = Trace()
    for name in ("a.on_x_start", "a.on_x_end", "a.on_x_start"):
        trace.add(Kind.ENTER, name)
    assert [each.seen for each in StartsHaveEnds({"a.on_x_start"})(trace)] == ["the end of the call"]
    assert StartsHaveEnds({"a.on_x_start"})(trace.events[:2]) == []


def test_a_seed_gives_one_report_on_which_diff_and_known_failures_work(tmp_path):
    sound, broken = explored(Small), explored(TwoFaults)
    assert explored(TwoFaults) == broken
    failed = [result.id for result in broken.results if result.failed]
    assert "explore/weights.accumulation+clipping" in failed
    assert "With accumulation and clipping: The weights" in summary(broken, "mine", strict=False)

    text, regressed = compare(sound, broken)
    assert regressed
    assert f"{len(failed)} regressed, 0 fixed" in text
    assert f"0 regressed, {len(failed)} fixed" in compare(broken, sound)[0]

    path = tmp_path / "known.toml"
    path.write_text('[[failure]]\nid = "explore/weights.*"\nreason = "a"\n[[failure]]\nid = "fetch/*"\nreason = "b"\n')
    assert KnownFailures(path, failed, explored=True).apply(broken).verdict(strict=True) == "PASSED"


def test_an_id_replays_a_crash_with_its_traceback_and_can_be_listed_as_known():
    target = adapter_file("""
        def precision_arguments(self, kit):
            return {"precision": "none"} if kit.scenario.precision else {}
    """)
    crash = "explore/finishes.double"
    files = ["--json", "report.json", "--html", "report.html", "--junitxml", "report.xml"]
    run = conformance("explore", "--trainer", target, "-v", "-k", crash, *files)
    assert (run.returncode, statuses()) == (1, {crash: "fail"})
    assert f"explore --trainer {target} -v -k {crash}" in run.stdout
    for text in (run.stdout, *(Path(name).read_text() for name in files[1::2])):
        assert "Traceback (most recent call last)" in text

    listed = [crash, "explore/weights.clipping"]
    Path("known.toml").write_text("".join(f'[[failure]]\nid = "{each}"\nreason = "why"\n' for each in listed))
    run = conformance("explore", "--trainer", target, "--budget", "0", "--known-failures", "known.toml", *files[:2])
    assert statuses() == dict(zip(listed, ("known", "pass"), strict=True))
    (problem,) = json.loads(Path("report.json").read_text())["known_failure_problems"]
    assert "unexpected pass of explore/weights.clipping" in problem

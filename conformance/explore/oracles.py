"""Rules of `run`, fitted to any generated scenario, and those that only generated scenarios need."""

from dataclasses import replace

from conformance.checks import checkpoints, effects, errors, fetch, isolation, order, profiling
from conformance.contract import Feature, Unsupported
from conformance.explore import scenarios
from conformance.explore.features import Case
from conformance.judging.judge import Judge, expect, expect_sequence, steps_of
from conformance.judging.plan import plan
from conformance.judging.samplers import told_epoch
from conformance.ledger import Ledger
from conformance.scenario import Scenario, arithmetic, builtins
from conformance.trace import Kind


def planned_steps(scenario: Scenario, judge: Judge) -> None:
    """Expect the planned batches, unless sound trainers differ on whether a last validation is due."""
    ledger = judge.run(scenario)
    steps = plan(ledger).steps
    call = scenario.calls[0]
    last = next((step for step in reversed(steps) if step.stage == "train"), None)
    # Whether a run that ends on a loader's last batch validates depends on its knowing that the batch is the last.
    if last and last.ends_epoch and (call.stop_at or call.settings.max_steps >= 0) and call.val:
        is_known = all(loader.sized and not loader.claims for loader in call.train)
        if not is_known and steps[-1].stage == "val" and steps_of(ledger)[-1].name == "train":
            raise Unsupported("The trainer cannot know that the epoch is over.")
    declared = judge.capabilities
    if call.stop_at and declared.validates_cut_short_epoch and steps[-1].stage != steps_of(ledger)[-1].name:
        raise Unsupported("A trainer that validates at its step limit need not do so after a stop request.")
    fetch.expect_planned_batches(scenario, judge)


def hook_counts(scenario: Scenario, judge: Judge) -> None:
    """Expect the planned number of calls of each hook, unless the run ends inside a window."""
    if not all(step.updates for step in plan(judge.run(scenario)).of("train")[-1:]):
        raise Unsupported("Gradients may be cleared as a window opens or as it closes, and the last one stays open.")
    order.expect_counts(scenario, judge)


def rates(scenario: Scenario, judge: Judge) -> None:
    """Expect the rates of the schedule. A plateau scheduler's are worked out from the scores that were seen."""
    ledger = judge.run(scenario)
    if not scenario.monitor:
        effects.expect_rates(ledger)
        return
    expected: list[float] = []
    rate = arithmetic.LEARNING_RATE
    best = float("inf")
    latest = None
    planned = iter(plan(ledger).of("train"))
    for step in ledger.select(Kind.STEP):
        if step.name == "val":
            latest = builtins.score(step["updates"]) if expected else None  # A sanity check does not count.
            continue
        if next(planned).batch_idx == 0 and latest is not None:
            if latest < best:
                best = latest
            else:
                rate *= arithmetic.DECAY
        expected.append(rate)
    expect_sequence(
        "the learning rates", expected, [step["learning_rate"] for step in steps_of(ledger, "train")], ledger
    )


def sampler_epochs(scenario: Scenario, judge: Judge) -> None:
    """Expect each training batch to be drawn while the sampler is at that batch's epoch."""
    ledger = judge.run(scenario)
    declared = judge.capabilities
    loader = scenario.calls[0].train[0]
    if declared.sets_sampler_epoch != "always" and not (loader.distributed and declared.sets_sampler_epoch != "never"):
        raise Unsupported("The trainer leaves this sampler to its user.")
    if not declared.restarts_limited_loader and scenario.calls[0].settings.limit_train_batches != 1.0:
        raise Unsupported("The trainer's passes over a loader are not its epochs.")
    expected = [declared.first_sampler_epoch + step.epoch for step in plan(ledger).of("train")]
    seen = [told_epoch(ledger, step) for step in steps_of(ledger, "train")]
    if loader.workers:  # They may draw before the first epoch is told, which is where a sampler starts anyway.
        seen = [declared.first_sampler_epoch if epoch is None else epoch for epoch in seen]
    expect_sequence("batches drawn with the sampler at the epochs", expected, seen, ledger)


def reloads(scenario: Scenario, judge: Judge) -> None:
    """Expect each batch to be from a loader that was built when the latest reload was due."""
    ledger = judge.run(scenario)
    every = scenario.calls[0].settings.reload_dataloaders_every_n_epochs
    expected = [step.epoch - step.epoch % every for step in plan(ledger).of("train")]
    seen = [step["made_at"][0] for step in steps_of(ledger, "train")]
    expect_sequence("batches from loaders built in the epochs", expected, seen, ledger)


def frozen_part(scenario: Scenario, judge: Judge) -> None:
    """Expect a part that starts in eval mode to be in it at every training step."""
    ledger = judge.run(scenario)
    seen = [step["modes"]["frozen part training"] for step in steps_of(ledger, "train")]
    expect_sequence("the part's training mode at each step", [False] * len(seen), seen, ledger)


def predictions(scenario: Scenario, judge: Judge) -> None:
    """Expect `predict` to return one result for each planned step, in order."""
    ledger = judge.run(scenario)
    if scenario.transfer == "default" or not ledger.outcomes[0].returned:
        raise Unsupported("The predictions do not say which batches they are for.")
    expect_sequence(
        "predictions for", [step.batches[0] for step in plan(ledger).steps], ledger.outcomes[0].returned, ledger
    )


def best_checkpoint(scenario: Scenario, judge: Judge) -> None:
    """Expect the right file to be called best or, where saving goes by steps, at least its score to be true."""
    assert scenario.checkpointing is not None
    if scenario.checkpointing.every_n_train_steps:  # One that is due between validations may wait, or be left out.
        checkpoints.expect_true_score(judge.run(scenario))
    else:
        checkpoints.expect_best(scenario, judge)


def kept_checkpoints(scenario: Scenario, judge: Judge) -> None:
    """Expect the right files to be kept, where only one choice is sound, and a last one that is no older."""
    settings = scenario.checkpointing
    call = scenario.calls[0]
    assert settings is not None
    interval = call.settings.val_check_interval
    follows_validation = isinstance(interval, int) or interval < 1 or call.settings.check_val_every_n_epoch != 1
    if not (settings.monitor or settings.every_n_train_steps) and follows_validation:
        raise Unsupported("A trainer may save at the epochs' ends, or at the validations.")
    if not (settings.monitor and settings.every_n_train_steps):
        checkpoints.expect_kept(scenario, judge)
    checkpoints.expect_last(scenario, judge)


def profiled_fetches(scenario: Scenario, judge: Judge) -> None:
    """Expect the fetches of each stage that ran to be profiled."""
    for stage in dict.fromkeys(step.name for step in steps_of(judge.run(scenario))):
        profiling.expect_profiled_fetches(stage, scenario, judge)


def _after_fault(case: Case, judge: Judge) -> Ledger:
    """Return the case's run with a fault. If the run never reaches the fault, the rule is not judged."""
    ledger = judge.attempt(scenarios.faulty(case))
    if "fault_in_dataset" in case:
        batches = [batch for step in plan(ledger).steps for batch in step.batches]
        if not any(batch.number >= 1 and _is_own(ledger, batch.stage) for batch in batches):
            raise Unsupported("No step needs the broken batch.")
    elif not ledger.select(Kind.FAULT):
        raise Unsupported("The hook does not run that often.")
    return ledger


def _is_own(ledger: Ledger, stage: str) -> bool:
    """Return whether the stage is the entry point's own, which a fit's validation is not."""
    return (stage == "train") == bool(ledger.scenario.calls[0].train)


def fault_is_raised(case: Case, judge: Judge) -> None:
    """Expect the planted exception to reach the caller."""
    ledger = _after_fault(case, judge)
    error = ledger.outcomes[0].error
    if "fault_in_dataset" in case:
        expect(
            (error or "").startswith("OSError") or "planted in the dataset" in (error or ""),
            "the exception from the dataset",
            error or "a normal return",
            ledger,
        )
    elif "stop_iteration" in case:
        expect(error, "an exception", "a normal return", ledger)
    else:
        errors.expect_raised(ledger)


def fault_is_told(case: Case, judge: Judge) -> None:
    """Expect each callback's `on_exception` to run once."""
    judge.require("callback.on_exception")
    ledger = _after_fault(case, judge)
    if ledger.scenario.hooks_on not in ("all", "callback"):
        raise Unsupported("The callbacks have no hooks.")
    told = [entry["host"] for entry in ledger.entries("callback.on_exception")]
    expect_sequence("`on_exception` on the callbacks", range(ledger.scenario.callbacks), told, ledger)


def fault_closes_spans(case: Case, judge: Judge) -> None:
    """Expect no profiler span to be open after the fault."""
    judge.require_spans()
    ledger = _after_fault(case, judge)
    if not ledger.select(Kind.SPAN_START):
        raise Unsupported("No span began before the fault. `spans` judges whether the profiler has any.")
    left = [name for name, _, stop in ledger.spans() if stop is None]
    expect(not left, "no span left open", ", ".join(left), ledger)


def state_restored(case: Case, judge: Judge) -> None:
    """Expect the process's global settings to be put back, with the case's fault and without."""
    ledger = judge.run(scenarios.alone(case))
    isolation.expect_nothing_left(ledger)
    if "fault" in case:
        isolation.expect_nothing_left(judge.attempt(scenarios.faulty(case)))
    if not ledger.select(Kind.STEP):
        raise Unsupported("No step ran, which `steps` judges.")


def early_end_spares_other_epochs(case: Case, judge: Judge) -> None:
    """Expect the first epoch to end after one batch, and the others to be whole."""
    ledger = judge.run(scenarios.ended_early(case))
    call = ledger.scenario.calls[0]
    planned = plan(ledger, replace(call, end_epoch_at=None)).of("train")
    expected = [step.batches for step in planned[:1] + [step for step in planned if step.epoch]]
    expect_sequence("training steps on", expected, [step["batches"] for step in steps_of(ledger, "train")], ledger)


def counters(scenario: Scenario, judge: Judge) -> None:
    """Expect the planned epoch and global step in each training step."""
    judge.require_feature(Feature.COUNTERS)
    effects.expect_counted(judge.run(scenario))

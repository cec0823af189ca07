"""What the trainer says of its own progress is true, in every step and in the hooks around it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from conformance.checks.fetch import expect_clear, expect_planned_batches
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.judging.plan import plan
from conformance.ledger import Ledger
from conformance.scenario import Loader, Scenario
from conformance.scenario.matrix import SIZED, fit, from_matrix, scenario
from conformance.trace import Kind
from spec import Level

_SCENARIOS = from_matrix(
    "validation_interval sanity_check_several limit_below limit_fraction limit_one unsized_validation",
    "unsized_limit_below combined_cycled test_several_limit predict_several",
)
_NOTHING_TO_VALIDATE = (
    scenario("empty_validation", fit(SIZED, val=(Loader(0),), num_sanity_val_steps=1)),
    scenario("empty_among_several", fit(SIZED, val=(Loader(0), Loader(4)), limit_val_batches=0.5)),
    scenario("validation_off", fit(SIZED, val=(SIZED,), limit_val_batches=0, val_check_interval=5)),
)
STAGE = "The trainer names the stage that it is in, or hooks that ask take a validation for training or a sanity check."
LAST_BATCH = "The trainer calls an epoch's last batch the last, and no other, or code that waits for it misfires."
BATCHES = "The number of batches that the trainer announces is the number it takes, or schedules and bars are wrong."


def checks() -> Iterator[Check]:
    console = "A progress bar and a summary change nothing about the steps, whatever the loaders and flags."
    for name, case in _SCENARIOS.items():
        reading = replace(case, reads_progress=True)
        yield Check(f"progress/stage.{name}", Level.MUST, STAGE, partial(expect_stage, reading))
        if case.calls[0].train:
            yield Check(f"progress/last_batch.{name}", Level.SHOULD, LAST_BATCH, partial(expect_last_batch, reading))
        if "unsized" not in name:
            yield Check(f"progress/batches.{name}", Level.MUST, BATCHES, partial(expect_batches, reading))
        shown = replace(case, console=True)
        yield Check(f"progress/console.{name}", Level.MUST, console, partial(expect_planned_batches, shown))
    reason = "With nothing to validate on, a run trains as usual or names the empty loader, and does not trip over it."
    for case in _NOTHING_TO_VALIDATE:
        shown = replace(case, console=True)
        yield Check(f"progress/console.{case.name}", Level.SHOULD, reason, partial(_nothing_to_validate, shown))


def _nothing_to_validate(case: Scenario, judge: Judge) -> None:
    """Expect the planned steps, or a clear error if a validation loader is empty."""
    ledger = judge.attempt(case)
    if (error := ledger.outcomes[0].error) and not all(loader.batches for loader in case.calls[0].val):
        expect_clear(error, ledger)
    else:
        expect_planned_batches(case, judge)


def _planned_stages(ledger: Ledger) -> list[str]:
    """Return the stage of each planned step, with the sanity check as a stage of its own."""
    return ["sanity" if step.sanity else step.stage for step in plan(ledger).steps]


def expect_stage(case: Scenario, judge: Judge) -> None:
    """Expect the trainer to name the right stage in each step, and in each hook that is named after a stage."""
    ledger = judge.run(case)
    seen = [step["progress"].stage for step in steps_of(ledger)]
    expect_sequence("steps in the stages", _planned_stages(ledger), seen, ledger)
    first_training = next((step.at for step in ledger.select(Kind.STEP, "train")), 0)
    for entry in (entry for entry in ledger.select(Kind.ENTER) if "progress" in entry.data):
        word = entry.name.partition(".on_")[2].partition("_")[0]
        validation = "sanity" if entry.at < first_training else "val"
        stage = {"train": "train", "validation": validation, "test": "test", "predict": "predict"}.get(word)
        seen_stage = entry["progress"].stage
        expect(stage in (None, seen_stage), f"the stage to be {stage} in {entry.name}", seen_stage, ledger)


def expect_last_batch(case: Scenario, judge: Judge) -> None:
    """Expect the trainer to call just the last batch of each epoch the last."""
    ledger = judge.run(case)
    expected = [step.ends_epoch for step in plan(ledger).of("train")]
    seen = [bool(step["progress"].is_last_batch) for step in steps_of(ledger, "train")]
    expect_sequence("whether each batch is the last,", expected, seen, ledger)


def expect_batches(case: Scenario, judge: Judge) -> None:
    """Expect the trainer to announce, in each step, how many batches the stage's loaders will give.

    A step limit or a stop is no part of the number, so the plan is that of a call without them.
    """
    ledger = judge.run(case)
    call = case.calls[0]
    whole = plan(ledger, replace(call, stop_at=None, settings=replace(call.settings, max_steps=-1, max_time=None)))
    for step, stage in zip(steps_of(ledger), _planned_stages(ledger), strict=False):
        same = [
            planned for planned in whole.steps if planned.stage == step.name and planned.sanity == (stage == "sanity")
        ]
        # The last step of each loader sets its count. Training loaders are combined, and have one.
        counts = {0 if stage == "train" else planned.batches[0].loader: planned.batch_idx + 1 for planned in same}
        expected = list(counts.values())
        seen = list(step["progress"].batches)
        expect(seen == expected or not same, f"{expected} batches to be announced in a {stage} step", seen, ledger)

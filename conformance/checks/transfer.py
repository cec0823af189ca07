"""A batch is moved once, and what the hooks make of it is what the step gets."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from conformance.judge import Check, Judge, Unsupported, expect, expect_sequence
from conformance.ledger import Event, Kind, Ledger
from conformance.scenario import SPEC_STAGE, TRANSFER_HOOKS, Scenario
from conformance.scenarios import COVERAGE, MATRIX
from spec import Level

_ONCE = {name: each for name, each in MATRIX.items() if each.steps != "dataloader_iter"}
_STAGES = {"train": "sized", "val": "validation", "test": "test_sized", "predict": "predict_sized"}


def checks() -> Iterator[Check]:
    for name, scenario in _ONCE.items():
        reason = "Each transfer hook runs once for each batch, or augmentations and copies are repeated or missed."
        yield Check(f"transfer/once.{name}", Level.MUST, reason, partial(_once, scenario))
    for stage, name in _STAGES.items():
        reason = "The transfer hooks run in order, and each one's result goes on, or the step gets the wrong data."
        yield Check(f"transfer/results.{stage}", Level.MUST, reason, partial(_results, stage, MATRIX[name]))
        from_datamodule = replace(MATRIX[name], provider="datamodule")
        yield Check(
            f"transfer/results.{stage}.datamodule", Level.MUST, reason, partial(_results, stage, from_datamodule)
        )
        reason = "The batch is transferred on the side of batch start that the adapter declares, which hooks rely on."
        yield Check(f"transfer/point.{stage}", Level.MUST, reason, partial(_point, stage, MATRIX[name]))
        reason = "Without overrides, each batch is moved to the device once, since every move can be a copy."
        yield Check(f"transfer/default.{stage}", Level.MUST, reason, partial(_default, MATRIX[name]))
    reason = "A transfer hook may return another kind of container, and the batch still passes each hook once."
    yield Check("transfer/reshaped", Level.MUST, reason, _reshaped)
    reason = "A datamodule's transfer hooks take the place of the module's, or a batch is transformed twice."
    yield Check("transfer/precedence", Level.MUST, reason, _precedence)


def _sites(judge: Judge, scenario: Scenario) -> list[str]:
    owner = "datamodule" if scenario.provider == "datamodule" else "module"
    if sites := [f"{owner}.{name}" for name in TRANSFER_HOOKS if judge.has(f"{owner}.{name}")]:
        return sites
    raise Unsupported(f"The trainer's {owner} has no transfer hooks.")


def _steps(ledger: Ledger, stage: str | None = None) -> list[Event]:
    steps = ledger.select(Kind.STEP, stage)
    expect(steps, "steps", "none", ledger)
    return steps


def _once(scenario: Scenario, judge: Judge) -> None:
    sites, ledger = _sites(judge, scenario), judge.run(scenario)
    stepped = [step["batches"] for step in _steps(ledger)]
    for site in sites:
        # Stage by stage, because a trainer may transfer the next training batch before it validates.
        for stage in dict.fromkeys(batches[0].stage for batches in stepped if batches):
            received = [entry["arguments"]["batch"] for entry in ledger.entries(site)]
            expected, seen = (
                [each for each in both if each and each[0].stage == stage] for both in (stepped, received)
            )
            expect_sequence(f"{site} to get the batches", _flat(expected), _flat(seen), ledger)


def _flat(batches: list[tuple[object, ...]]) -> list[str]:
    return ["+".join(map(str, parts)) for parts in batches]


def _results(stage: str, scenario: Scenario, judge: Judge) -> None:
    names = [site.partition(".")[2] for site in _sites(judge, scenario)]
    ledger = judge.run(scenario)
    for step in _steps(ledger, stage):
        passed = [TRANSFER_HOOKS[int(digit) - 1] for digit in "".join(step["trails"])]
        expect_sequence(f"the {stage} step's batch to be the result of", names, passed, ledger)


def _point(stage: str, scenario: Scenario, judge: Judge) -> None:
    transfer, start = _sites(judge, scenario)[-1], f"module.on_{SPEC_STAGE[stage]}_batch_start"
    judge.require(start)
    ledger = judge.run(scenario)
    batch = _steps(ledger, stage)[0]["batches"]
    entries = [each for each in ledger.select(Kind.ENTER) if each.name in (transfer, start)]
    seen = [each.name for each in entries if each["arguments"].get("batch") == batch][:2]
    expected = [transfer, start] if judge.capabilities.transfers_before_batch_start else [start, transfer]
    expect_sequence("the first batch to meet", expected, seen, ledger)


def _default(scenario: Scenario, judge: Judge) -> None:
    ledger = judge.run(replace(scenario, transfer="default"))
    stepped = _flat([step["batches"] for step in _steps(ledger)])
    moved = _flat([move["batches"] for move in ledger.select(Kind.MOVE)])
    expect_sequence("`.to()` on the batches", sorted(stepped), sorted(moved), ledger)


def _reshaped(judge: Judge) -> None:
    scenario = replace(MATRIX["validation"], transfer="reshape")
    _once(scenario, judge)
    ledger = judge.run(scenario)
    containers = {step["container"] for step in _steps(ledger)}
    expect(
        containers == {"tuple"}, "steps to get the tuple that a hook returned", ", ".join(sorted(containers)), ledger
    )


def _precedence(judge: Judge) -> None:
    scenario = COVERAGE["datamodule_fit"]
    sites, ledger = _sites(judge, scenario), judge.run(scenario)
    ran = {entry.name: None for entry in ledger.select(Kind.ENTER) if entry.name.partition(".")[2] in TRANSFER_HOOKS}
    expect_sequence("these transfer hooks to run:", sorted(sites), sorted(ran), ledger)

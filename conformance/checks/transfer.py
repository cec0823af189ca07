"""A batch is moved once, and what the hooks make of it is what the step gets."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.contract import Unsupported
from conformance.judging.judge import Check, Judge, expect, expect_none, expect_sequence, steps_of
from conformance.ledger import Ledger
from conformance.rules.transfer import TransferOnce
from conformance.scenario import SPEC_STAGE, TRANSFER_HOOKS, Scenario
from conformance.scenario.matrix import COVERAGE, MATRIX, RANKS_FIT, RANKS_TEST, from_matrix
from conformance.trace import Kind
from spec import Level

ONCE = "Each transfer hook runs once for each batch, or augmentations and copies are repeated or missed."
_ONCE = {name: case for name, case in MATRIX.items() if case.steps != "dataloader_iter"}
_STAGES = {"train": "sized", "val": "validation", "test": "test_sized", "predict": "predict_sized"}
_CORNERS = from_matrix(
    "unsized_validation accumulation_validation sanity_check_several datamodule_several combined_cycled manual",
    "workers step_limit validate_several_unsized test_several_unsized predict_several_unsized",
)
# Each with the name of the class that the step has to get.
_CONTAINERS = {
    "named_tuple": "NamedBatch",
    "dataclass": "DataBatch",
    "frozen_dataclass": "FrozenBatch",
    "default_dict": "defaultdict",
    "own_class": "MovableBatch",
}
_RESULTS = "The transfer hooks run in order, and each one's result goes on, or the step gets the wrong data."
_DEFAULT = "Without overrides, each batch is moved to the device once, since every move can be a copy."


def checks() -> Iterator[Check]:
    for name, case in _ONCE.items():
        yield Check(f"transfer/once.{name}", Level.MUST, ONCE, partial(expect_transferred_once, case))
    for stage, name in _STAGES.items():
        yield Check(
            f"transfer/results.{stage}", Level.MUST, _RESULTS, partial(expect_transfer_results, stage, MATRIX[name])
        )
        provided = replace(MATRIX[name], provider="datamodule")
        yield Check(
            f"transfer/results.{stage}.datamodule",
            Level.MUST,
            _RESULTS,
            partial(expect_transfer_results, stage, provided),
        )
        reason = "The batch is transferred on the side of batch start that the adapter declares, which hooks rely on."
        yield Check(f"transfer/point.{stage}", Level.MUST, reason, partial(_point, stage, MATRIX[name]))
        yield Check(f"transfer/default.{stage}", Level.SHOULD, _DEFAULT, partial(_default, MATRIX[name]))
        reason = "The hooks around a step get the transferred batch too, or they read it on the wrong device."
        yield Check(f"transfer/around.{stage}", Level.SHOULD, reason, partial(_around, stage, MATRIX[name]))
    for name, case in _CORNERS.items():
        yield Check(f"transfer/results.{name}", Level.MUST, _RESULTS, partial(expect_transfer_results, None, case))
    for name in ("unsized_validation", "combined_cycled", "sanity_check_several", "predict_several"):
        yield Check(f"transfer/default.{name}", Level.SHOULD, _DEFAULT, partial(_default, MATRIX[name]))
    reason = "A batch is moved whatever its container, and keeps that type, or a step fails or reads the wrong device."
    for name, type_name in _CONTAINERS.items():
        level = Level.SHOULD if name == "frozen_dataclass" else Level.MUST  # It can only be built again, not changed.
        yield Check(f"transfer/container.{name}", level, reason, partial(_container, name, type_name))
    reason = "A datamodule takes over only the transfer hooks that it has, or the module's others are skipped."
    yield Check("transfer/precedence.split", Level.MUST, reason, _split)
    reason = "A transfer hook may return another kind of container, and the batch still passes each hook once."
    yield Check("transfer/reshaped", Level.MUST, reason, _reshaped)
    reason = "A datamodule's transfer hooks take the place of the module's, or a batch is transformed twice."
    yield Check("transfer/precedence", Level.MUST, reason, _precedence)
    reason = "On every rank, each transfer hook runs once for each batch, or copies are repeated or missed."
    for name, case in (("fit", RANKS_FIT), ("test", RANKS_TEST)):
        yield Check(f"transfer/ranks.{name}", Level.MUST, reason, partial(_once_on_ranks, case))


def _require_transfer_sites(judge: Judge, case: Scenario) -> list[str]:
    """Return the declared transfer hooks that the scenario uses. With none, the check is unsupported."""
    owner = "datamodule" if case.provider == "datamodule" else "module"
    if sites := [f"{owner}.{name}" for name in TRANSFER_HOOKS if judge.has(f"{owner}.{name}")]:
        return sites
    raise judge.unsupported([*judge.lacks(case), f"a transfer hook of the {owner}"])


def expect_transferred_once(case: Scenario, judge: Judge) -> None:
    """Run the scenario, and expect each transfer hook to run once for each batch."""
    _require_transfer_sites(judge, case)
    _expect_once(judge, judge.run(case))


def _expect_once(judge: Judge, ledger: Ledger) -> None:
    """Expect each transfer hook to run once for each batch, allowing for a declared lookahead."""
    sites = _require_transfer_sites(judge, ledger.scenario)
    declared = judge.capabilities
    has_batches = any(step["batches"] for step in steps_of(ledger))
    expect(has_batches, "steps to get the suite's batches", "something else", ledger)
    lookahead = max(declared.sized_lookahead, declared.unsized_lookahead) * declared.transfers_lookahead
    for site in sites:
        expect_none(TransferOnce(site, lookahead)(ledger), ledger)


def expect_transfer_results(stage: str | None, case: Scenario, judge: Judge) -> None:
    """Expect each step's batch to have passed through every transfer hook, in order."""
    names = [site.partition(".")[2] for site in _require_transfer_sites(judge, case)]
    ledger = judge.run(case)
    for step in steps_of(ledger, stage):
        # Each hook stamps the batch with a digit: its place among the transfer hooks, from 1.
        for digits in step["stamps"] or [""]:
            passed = [TRANSFER_HOOKS[int(digit) - 1] for digit in digits]
            expect_sequence(f"the {step.name} step's batch to be the result of", names, passed, ledger)


def _around(stage: str, case: Scenario, judge: Judge) -> None:
    """Expect the hooks that follow the transfer, around a step, to get the batch that the step gets."""
    _require_transfer_sites(judge, case)
    moments = ("start", "end") if judge.capabilities.transfers_before_batch_start else ("end",)
    sites = [f"{owner}.on_{SPEC_STAGE[stage]}_batch_{moment}" for owner in ("module", "callback") for moment in moments]
    ledger = judge.run(case)
    expected = [step["stamps"] for step in steps_of(ledger, stage)]
    given = [site for site in sites if any("batch" in entry["arguments"] for entry in ledger.entries(site))]
    if not given and (any(map(ledger.entries, sites)) or not any(map(judge.has, sites))):
        raise judge.unsupported(["a hook around a step that gets the batch"])
    for site in given or filter(judge.has, sites):
        seen = [entry["stamps"] for entry in ledger.entries(site)]
        expect_sequence(f"{site} to get batches with the transfer stamps", expected, seen, ledger)
    if not any(map(any, expected)):
        raise Unsupported(f"No step gets a transferred batch, which `transfer/results.{stage}` judges.")


def _point(stage: str, case: Scenario, judge: Judge) -> None:
    """Expect each batch to meet its transfer and its start hook in the order that the adapter declares."""
    starts = [f"{owner}.on_{SPEC_STAGE[stage]}_batch_start" for owner in ("module", "callback")]
    transfer = _require_transfer_sites(judge, case)[-1]
    start = next(filter(judge.has, starts), starts[0])
    judge.require(start)
    ledger = judge.run(case)
    stepped = [step["batches"] for step in steps_of(ledger, stage)]
    entries = [entry for entry in ledger.select(Kind.ENTER) if entry.name in (transfer, start)]
    expected = [transfer, start] if judge.capabilities.transfers_before_batch_start else [start, transfer]
    # A start hook that is not given the batch belongs to the step that follows it.
    following = {
        entry.at: next((step["batches"] for step in steps_of(ledger) if step.at > entry.at), None) for entry in entries
    }
    for batch in dict.fromkeys(stepped):
        seen = [entry.name for entry in entries if entry["arguments"].get("batch", following[entry.at]) == batch]
        expect_sequence(f"the batch {'+'.join(map(str, batch))} to meet", expected * stepped.count(batch), seen, ledger)


def _default(case: Scenario, judge: Judge) -> None:
    """Expect `.to()` once on each batch that a step gets, and on no other."""
    ledger = judge.run(replace(case, transfer="default"))
    stepped = [batch for step in steps_of(ledger) for batch in step["batches"]]
    moved = [batch for move in ledger.select(Kind.MOVE) for batch in move["batches"]]
    if not moved:
        judge.require("module.transfer_batch_to_device")
    expect(stepped, "steps to get the suite's batches", "something else", ledger)
    expect_sequence("`.to()` on the batches", sorted(stepped), sorted(moved), ledger)


def _container(container: Any, type_name: str, judge: Judge) -> None:
    """Expect a batch in that container to be moved, and to reach the step as the same type."""
    ledger = judge.run(replace(MATRIX["validation"], transfer="default", container=container))
    moved = {batch for move in ledger.select(Kind.MOVE) for batch in move["batches"]}
    for step in steps_of(ledger):
        expect(step["container"] == type_name, f"a step to get a {type_name}", step["container"], ledger)
        expect(step["batches"] and moved >= set(step["batches"]), "`.to()` on the batch's tensor", "none", ledger)


def _reshaped(judge: Judge) -> None:
    """Expect the steps to get the tuple that a transfer hook made of the batch."""
    case = replace(MATRIX["validation"], transfer="reshape")
    expect_transferred_once(case, judge)
    ledger = judge.run(case)
    containers = ", ".join(sorted({step["container"] for step in steps_of(ledger)}))
    # A trainer that unpacks its batches gives the step the tuple's first member.
    expect(containers in ("tuple", "Tensor"), "steps to get the tuple that a hook returned", containers, ledger)


def _precedence(judge: Judge) -> None:
    """Expect the datamodule's transfer hooks to run, and none of the module's."""
    case = COVERAGE["datamodule_fit"]
    sites = _require_transfer_sites(judge, case)
    ledger = judge.run(case)
    ran = {entry.name: None for entry in ledger.select(Kind.ENTER) if entry.name.partition(".")[2] in TRANSFER_HOOKS}
    expect_sequence("these transfer hooks to run:", sorted(sites), sorted(ran), ledger)


def _split(judge: Judge) -> None:
    """Expect the datamodule's one transfer hook to run between the module's other two."""
    expected = list(map("{}.{}".format, ("module", "datamodule", "module"), TRANSFER_HOOKS))
    judge.require(*expected)
    ledger = judge.run(replace(MATRIX["datamodule"], transfer="split"))
    ran = [entry.name for entry in ledger.select(Kind.ENTER) if entry.name.partition(".")[2] in TRANSFER_HOOKS]
    expect_sequence("the transfer hooks", expected * len(steps_of(ledger)), ran, ledger)


def _once_on_ranks(case: Scenario, judge: Judge) -> None:
    """Expect each transfer hook to run once for each batch, on every rank."""
    for rank in judge.run(case).ranks():
        _expect_once(judge, rank)

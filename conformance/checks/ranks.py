"""On two ranks, each sample is used once, and each rank keeps the contract. The ids belong to several families."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from conformance.checks.profiling import expect_counts
from conformance.checks.transfer import expect_transferred_once
from conformance.judging.judge import Check, Judge, expect, expect_sequence
from conformance.ledger import BatchId, Kind, Ledger
from conformance.scenario import Loader, Scenario, arithmetic
from conformance.scenario.matrix import evaluate, fit, scenario
from spec import Level

_RANKS = 2
_FIT = scenario("ranks_fit", fit(Loader(6), val=(Loader(4),)), ranks=_RANKS)
_TEST = scenario("ranks_uneven_test", evaluate("test", Loader(5)), ranks=_RANKS)


def checks() -> Iterator[Check]:
    reason = "The ranks' shards are disjoint and complete in every epoch, or samples are repeated or lost."
    for stage in ("train", "val"):
        yield Check(f"fetch/ranks.{stage}", Level.MUST, reason, partial(_shards, stage, _FIT))
    reason = "Evaluation does not pad uneven shards, or the repeated samples skew its results."
    yield Check("fetch/ranks.uneven", Level.SHOULD, reason, partial(_shards, "test", _TEST))
    reason = "On every rank, each transfer hook runs once for each batch, or copies are repeated or missed."
    for name, each in (("fit", _FIT), ("test", _TEST)):
        yield Check(f"transfer/ranks.{name}", Level.MUST, reason, partial(_transfer, each))
    reason = "Every rank's profile counts and encloses that rank's hooks, or a slow rank cannot be found."
    yield Check("profiling/ranks", Level.MUST, reason, _profiled)
    reason = "Each optimizer step uses the mean gradient of all ranks, or the replicas drift apart."
    yield Check("effects/ranks", Level.MUST, reason, _weights)


def _shards(stage: str, each: Scenario, judge: Judge) -> None:
    ledger, call = judge.run(each), each.calls[0]
    samples = [BatchId(stage, 0, number) for number in range(call.loaders(stage)[0].batches)]
    shards = [[step["batches"][0] for step in rank.select(Kind.STEP, stage)] for rank in ledger.ranks()]
    passes = call.settings.max_epochs
    for index in range(passes):
        used = [batch for shard in shards for batch in shard[index * len(shard) // passes :][: len(shard) // passes]]
        expect_sequence(f"the ranks together to step, in pass {index + 1}, on", samples, sorted(used), ledger)
    expect(all(shards), "steps on every rank", [len(shard) for shard in shards], ledger)
    expect(sum(map(len, shards)) == passes * len(samples), "no other steps", shards, ledger)


def _transfer(each: Scenario, judge: Judge) -> None:
    for rank in judge.run(each).ranks():
        expect_transferred_once(judge, rank)


def _profiled(judge: Judge) -> None:
    for rank in judge.run(replace(_FIT, profiled=True)).ranks():
        expect_counts(judge, rank)


def _weights(judge: Judge) -> None:
    """The shards may be shuffled, so the calculation follows the batches that were seen."""
    ledger: Ledger = judge.run(_FIT)
    weights, velocity = list(arithmetic.INITIAL_WEIGHTS), [0.0, 0.0]
    together = list(zip(*(rank.select(Kind.STEP, "train") for rank in ledger.ranks()), strict=False))
    expect(together, "training steps", "none", ledger)
    for steps in together:
        gradients = [arithmetic.gradient(weights, step["batches"][0].number) for step in steps]
        mean = [sum(parts) / len(steps) for parts in zip(*gradients, strict=True)]
        weights, velocity = arithmetic.updated(weights, velocity, mean)
    for number, rank in enumerate(ledger.ranks()):
        expected, seen = ([round(part, 4) for part in each] for each in (weights, rank.outcomes[0].weights))
        expect(math.dist(expected, seen) < 1e-3, f"rank {number} to end with the weights {expected}", seen, ledger)

"""Rules that hold a run on two ranks to the same run in one process."""

from collections import Counter
from dataclasses import replace
from typing import Any

from conformance.checks import effects
from conformance.contract import Unsupported
from conformance.explore import exemptions, relations, scenarios
from conformance.explore.features import Case
from conformance.explore.whole_runs import Part, expect_same_run
from conformance.judging.judge import Judge, expect, expect_none, steps_of
from conformance.judging.plan import plan
from conformance.ledger import Ledger
from conformance.rules import field_difference
from conformance.trace import Event, Kind


def _runs(case: Case, judge: Judge) -> tuple[Ledger, Ledger]:
    """Return the case's run in one process, and its run on two ranks."""
    scenario = scenarios.whole(case)
    return judge.run(scenario), judge.run(scenarios.on_ranks(scenario))


def finishes(case: Case, judge: Judge) -> None:
    """Expect both runs to finish."""
    _runs(case, judge)


def same_steps(case: Case, judge: Judge) -> None:
    """Expect each rank's steps to have the stages, indices, counters and rates of one process's."""

    def place(step: Event) -> dict[str, Any]:
        return {
            "stage": step.name,
            "index": step["batch_idx"],
            "counters": step["counters"],
            "rate": relations.rate(step),
        }

    one, both = _runs(case, judge)
    for number, rank in enumerate(both.ranks()):
        expected, seen = (list(map(place, steps_of(ledger))) for ledger in (one, rank))
        expect_none(field_difference(f"step {{}} of rank {number}", expected, seen), both)


def whole(case: Case, judge: Judge) -> None:
    """Expect all that each rank records to be as in one process, apart from the exemptions."""
    one, both = _runs(case, judge)
    for number, rank in enumerate(both.ranks()):
        allowed = exemptions.RANKS + exemptions.LATER_RANKS * (number > 0)
        expect_same_run(f"on rank {number} as in one process", Part(one), Part(rank), allowed, case)


def disjoint_batches(case: Case, judge: Judge) -> None:
    """Expect no batch of a sharded loader to be used twice in a pass, by the same rank or by both."""
    ledger = _runs(case, judge)[1]
    call = ledger.scenario.calls[0]
    used = Counter[tuple[Any, ...]]()
    for rank in ledger.ranks():
        passes = 0
        for step in steps_of(rank):
            passes += step.name != "train" and step["batch_idx"] == 0
            batch = step["batches"][0]
            if scenarios.is_sharded(call.loaders(batch.stage)[batch.loader]):
                used[step["counters"][0] if step.name == "train" else passes, batch] += 1
    if not used:
        raise Unsupported("No loader can be shared out.")
    repeated = [batch for (_, batch), count in used.items() if count > 1]
    expect(not repeated, "each batch on one rank, once in a pass", f"{repeated} more often", ledger)


def mean_gradients(case: Case, judge: Judge) -> None:
    """Expect each rank's weights to follow from the mean of both ranks' gradients.

    The shards may be shuffled, so the calculation follows the batches that were seen.
    """
    one, both = _runs(case, judge)
    together = zip(plan(one).of("train"), *(steps_of(rank, "train") for rank in both.ranks()), strict=False)
    steps = [
        replace(planned, batches=(*first["batches"], *second["batches"]), window=2 * planned.window)
        for planned, first, second in together
    ]
    for rank in both.ranks():
        effects.expect_weights(rank, steps)


def resumed(case: Case, judge: Judge) -> None:
    """Expect each resumed rank to take the batches, with the weights, that it had left in the whole run."""
    relations.resumed_finishes(case, judge)
    left = len(relations.Resumed(case, judge).expected)
    whole = _runs(case, judge)[1]
    ledger = judge.run(scenarios.on_ranks(relations.resumed_scenario(case, judge)))
    last = len(ledger.scenario.calls) - 1
    for number, ranks in enumerate(zip(whole.ranks(), ledger.ranks(), strict=True)):
        steps = steps_of(ranks[0], "train")
        runs = (steps[len(steps) - left :], ranks[1].select(Kind.STEP, "train", last))
        expected, seen = (
            [{"batch": relations.batches(step), "weights": relations.weights(step)} for step in run] for run in runs
        )
        expect_none(field_difference(f"step {{}} of rank {number} after resuming", expected, seen), ledger)
    if not left:
        raise Unsupported("Nothing is left to train.")

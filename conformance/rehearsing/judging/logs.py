"""Compares what a restart logs, and when it evaluates, with the uninterrupted run."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from conformance.rehearsing import catalogue
from conformance.rehearsing.catalogue import Finding
from conformance.rehearsing.history import Feed, LoggedValue, RankHistory, Run
from conformance.rehearsing.judging.trial import Pair, RestartTrial

_OF_THE_PROCESS = re.compile(r"time|sec|mem|speed|throughput|[cg]pu|alloc|(?<![a-z])eta(?![a-z])|/s$", re.IGNORECASE)
"""A name for something that a new process rightly has otherwise."""
_ROUNDING = 1e-4


@dataclass(frozen=True)
class Habits:
    """What the repeated runs have shown of the job's logs. Nothing else can be expected of a restart."""

    regular: frozenset[str] = frozenset()
    """The names that each run has logged at the same moments, and so not by the clock."""
    repeating: frozenset[str] = frozenset()
    """Those of them that another run has logged with the same values."""


def find_habits(first: Run, repeats: Sequence[Run]) -> Habits:
    """Work out from runs from the start which logged names keep their moments, and which their values."""
    irregular: set[str] = set()
    regular: set[str] = set()
    repeating: set[str] = set()
    for run in repeats:
        feeds = min(first.first.fed, run.disturbed_at or run.first.fed)
        ours = _by_name(first.first, feeds)
        theirs = _by_name(run.first, feeds)
        for name, rows in ours.items():
            has_same_moments = [position for position, _ in rows] == [position for position, _ in theirs[name]]
            if has_same_moments:
                regular.add(name)
            else:
                irregular.add(name)
            if repr(rows) == repr(theirs[name]) and not _OF_THE_PROCESS.search(name):
                repeating.add(name)
    return Habits(frozenset(regular - irregular), frozenset(repeating - irregular))


def _by_name(trace: RankHistory, feeds: int) -> defaultdict[str, list[tuple[int, LoggedValue]]]:
    """Return what was logged between the first so many feeds, each row with its position."""
    found = defaultdict(list)
    for position in range(1, feeds):
        for name, row in trace.logs.get(position, {}).items():
            found[name].append((position, row))
    return found


def judge_evaluation(trial: RestartTrial, *, keeps_count: bool) -> Iterator[Finding]:
    """Judge whether a restart leaves out an evaluation. `keeps_count` says that it knows its step and its epoch."""
    if not trial.reference.evaluates or trial.save.is_in_background:
        return
    pairs = list(_in_step(trial, trial.restart))
    if not keeps_count:
        del pairs[1:]
    for pair in pairs:
        assert pair.expected.fed is not None
        assert pair.seen.fed is not None
        is_first = pair.position == trial.start
        is_due = pair.expected.fed.has_evaluated_since_saving if is_first else bool(pair.expected.fed.evaluated)
        if is_due and not pair.seen.fed.evaluated:
            when = "right after that save" if is_first else f"after {pair.expected.updates} updates"
            yield Finding(catalogue.EVALUATIONS, f"The evaluation that is due {when} is left out.")
            return
        if is_due:
            yield Finding(catalogue.EVALUATIONS)


def judge_logs(trial: RestartTrial, habits: Habits, *, trains_alike: bool) -> Iterator[Finding]:
    """Judge the rows that a restart logs. Their values count only if it `trains_alike`, with what was lost put back."""
    run = trial.closest
    for before, after in pairwise(_in_step(trial, run)):
        trains_alike &= _has_same_loss(before) and after.expected.opening.weights == after.seen.opening.weights
        seen = run.traces[trial.rank].logs.get(after.position - trial.start, {})
        when = f"After {after.expected.updates} updates, it"
        for name, row in trial.reference.logs.get(after.position, {}).items():
            other = seen.get(name)
            if other is None:
                if name in habits.regular:
                    yield Finding(catalogue.LOGS, f"{when} does not log `{name}`.", cause="row")
            elif other.step != row.step and name in habits.regular:
                yield Finding(catalogue.LOGS, f"{when} logs `{name}` at step {other.step}, and not {row.step}.")
            elif trains_alike and name in habits.repeating and _are_apart(row.value, other.value):
                text = f"{when} logs `{name}` as {other.value:.6g}, and not {row.value:.6g}, from equal losses."
                yield Finding(catalogue.LOGS, text, cause="value")
            else:
                yield Finding(catalogue.LOGS)


def _in_step(trial: RestartTrial, run: Run) -> Iterator[Pair]:
    """Yield a restart's feeds for as long as its epochs begin where those of the uninterrupted run do."""
    earlier = None
    for pair in trial.pairs(run):
        if earlier and _begins_pass(earlier.expected, pair.expected) != _begins_pass(earlier.seen, pair.seen):
            return
        yield pair
        earlier = pair


def _begins_pass(before: Feed, after: Feed) -> bool:
    return before.batch is not None and after.batch is not None and before.batch.pass_number != after.batch.pass_number


def _has_same_loss(pair: Pair) -> bool:
    expected = pair.expected.fed
    seen = pair.seen.fed
    return expected is not None and seen is not None and expected.loss == seen.loss


def _are_apart(expected: float, seen: float) -> bool:
    return math.isfinite(expected) and not math.isclose(expected, seen, rel_tol=_ROUNDING, abs_tol=1e-9)

from dataclasses import replace
from random import Random

import pytest

from conformance.watching.checks.batches_used import BatchesUsed
from conformance.watching.events import BatchUse, Pass, PassEnd, PassStart, Pull, RunEnd
from tests.watch.checks.helpers import verdict

LOADER = Pass()
PULL = Pull(LOADER)
USE = BatchUse("Net")


def one_pass(*events):
    return [PassStart(LOADER), *events, PassEnd(LOADER)]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (one_pass(PULL, USE, PULL, USE), "pass"),
        (one_pass(PULL, PULL, USE, PULL, USE, USE), "pass"),
        (one_pass(PULL, USE, PULL, PULL, USE), "fail"),
        (one_pass(PULL, USE, Pull(LOADER, is_none=True), PULL, USE), "pass"),
        (one_pass(PULL, PULL), "unsupported"),
    ],
)
def test_verdict(events, expected):
    assert verdict(BatchesUsed, events) == expected


def test_a_batch_that_is_lost_after_many_steps_alike_is_counted():
    check = BatchesUsed.after(one_pass(*[PULL, USE] * 50, PULL, *[PULL, USE] * 50, PULL, *[PULL, USE] * 50))
    (finding,) = check.findings()
    assert finding.seen.endswith("(2 times)")


def test_steps_that_repeat_are_judged_like_any_others():
    """Only the very same objects are taken for a repetition, so copies of them are each counted."""
    chance = Random(0)
    other = Pass(source=1)
    kinds = [PULL, PULL, USE, USE, BatchUse("backward"), Pull(other), Pull(LOADER, is_none=True)]
    failures = 0
    for _ in range(300):
        events = [PassStart(LOADER), PassStart(other)]
        for _ in range(5):
            cycle = chance.choice([[PULL, USE], [PULL, *chance.choices(kinds, k=2)], chance.choices(kinds, k=1)])
            events += cycle * chance.choice([1, 3, 6])
        events += [PassEnd(LOADER, is_exhausted=True), PassEnd(other), RunEnd()]
        found = list(BatchesUsed.after(events).findings())
        assert found == list(BatchesUsed.after(map(replace, events)).findings())
        failures += bool(found)
    assert 30 < failures < 270

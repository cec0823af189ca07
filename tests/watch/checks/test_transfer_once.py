import pytest

from conformance.watching.checks.transfer_once import TransferOnce
from conformance.watching.events import BatchEnd, Hook, TransferFound
from tests.watch.checks.helpers import verdict

HOOK = Hook(0, "on_after_batch_transfer", "Model.on_after_batch_transfer", place="train.py:3")


def batch(calls, stage="train"):
    return BatchEnd(0, stage, (HOOK,) * calls)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([TransferFound(HOOK), batch(1), batch(1)], "pass"),
        ([TransferFound(HOOK), batch(2)], "fail"),
        ([TransferFound(HOOK), batch(1), batch(0)], "fail"),
        ([TransferFound(HOOK, changes_nothing=True), batch(2)], "note"),
        ([TransferFound(HOOK), batch(2, stage=None)], "unsupported"),
    ],
)
def test_verdict(events, expected):
    assert verdict(TransferOnce, events) == expected

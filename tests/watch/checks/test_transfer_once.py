import pytest

from conformance.watching.checks.transfer_once import TransferOnce
from conformance.watching.events import BatchEnd, Hook, Transfer, TransferFound
from tests.watch.checks.helpers import verdict

HOOK = Hook(0, "on_after_batch_transfer", "Model.on_after_batch_transfer", place="train.py:3")
RUNS = Transfer(HOOK)
END = BatchEnd(0, "train")


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([TransferFound(HOOK), RUNS, END, RUNS, END], "pass"),
        ([TransferFound(HOOK), RUNS, RUNS, END], "fail"),
        ([TransferFound(HOOK), RUNS, END, END], "fail"),
        ([TransferFound(HOOK, changes_nothing=True), RUNS, RUNS, END], "note"),
        ([TransferFound(HOOK), RUNS, RUNS, BatchEnd(0, None)], "unsupported"),
    ],
)
def test_verdict(events, expected):
    assert verdict(TransferOnce, events) == expected

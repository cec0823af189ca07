import pytest

from conformance.watching.checks.hooks_run import HooksRun
from conformance.watching.events import CallEnd, Defined
from tests.watch.checks.helpers import verdict


def call(calls, occasion="train", *, succeeded=True):
    return CallEnd(0, succeeded, (Defined("Model.on_train_ends", "train.py:3", calls, occasion),), frozenset({"train"}))


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([call(1)], "pass"),
        ([call(0)], "fail"),
        ([call(0), call(1)], "pass"),
        ([call(0, "test")], "unsupported"),
        ([call(0, succeeded=False)], "unsupported"),
    ],
)
def test_verdict(events, expected):
    assert verdict(HooksRun, events) == expected

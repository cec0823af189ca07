import pytest

from conformance.watching.checks.lifecycle import Lifecycle
from conformance.watching.events import CallEnd, CutShort, Hook, HookCall, HooksFound
from tests.watch.checks.helpers import verdict

START = Hook(0, "on_train_start", "Log.on_train_start", site="callback.on_train_start")
END = Hook(0, "on_train_end", "Log.on_train_end", site="callback.on_train_end")


def fit(*events):
    return [HooksFound("fit", (START, END)), *events, CallEnd(0)]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (fit(HookCall(START), HookCall(END)), "pass"),
        (fit(HookCall(END), HookCall(START)), "fail"),
        (fit(HookCall(START), HookCall(END, caller=START)), "fail"),
        (fit(HookCall(START)), "fail"),
        (fit(HookCall(START), CutShort(0)), "pass"),
    ],
)
def test_verdict(events, expected):
    assert verdict(Lifecycle, events) == expected


def test_a_hook_that_may_repeat_excuses_no_other():
    step = Hook(0, "on_train_batch_end", "Log.on_train_batch_end", site="callback.on_train_batch_end")
    steps = [HookCall(step)] * 5
    found = HooksFound("fit", (START, step, END))
    assert verdict(Lifecycle, [found, HookCall(START), *steps, HookCall(END), CallEnd(0)]) == "pass"
    assert verdict(Lifecycle, [found, HookCall(START), *steps, HookCall(END), *steps, CallEnd(0)]) == "fail"
    assert verdict(Lifecycle, [found, *[HookCall(START)] * 3, *steps, HookCall(END), CallEnd(0)]) == "fail"

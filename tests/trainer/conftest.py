import signal

import pytest


@pytest.fixture
def guarded_signals():
    """Stand-ins, so that a signal that the trainer misses fails the test and spares pytest."""

    def missed(number, frame):
        raise AssertionError("The trainer did not take the signal.")

    originals = {number: signal.signal(number, missed) for number in (signal.SIGTERM, signal.SIGINT)}
    yield
    assert [signal.signal(number, handler) for number, handler in originals.items()] == [missed, missed]

"""An `EXCEPTION_RAISED` handler that lets the exception through is called twice."""

import contextlib

from ignite.engine import Engine, Events

engine, calls = Engine(lambda engine, batch: 1 / 0), []


@engine.on(Events.EXCEPTION_RAISED)
def report(engine, exception):
    calls.append(exception)
    raise exception


with contextlib.suppress(ZeroDivisionError):
    engine.run([0])
print(f"one exception in a step: expected 1 call of the handler, seen {len(calls)}")
assert len(calls) == 2

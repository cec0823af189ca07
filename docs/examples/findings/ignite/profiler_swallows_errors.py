"""With `HandlersTimeProfiler` attached, an engine that has no `EXCEPTION_RAISED` handler swallows exceptions."""

from ignite.engine import Engine
from ignite.handlers import HandlersTimeProfiler

engine = Engine(lambda engine, batch: 1 / batch)
HandlersTimeProfiler().attach(engine)
state = engine.run([1, 0, 1])

print(f"expected ZeroDivisionError, seen a normal return after {state.iteration} of 3 steps")
assert state.iteration == 2

"""After a `run` that raised, the engine's next `run` returns `None` at once."""

import contextlib

from ignite.engine import Engine

seen = []
engine = Engine(lambda engine, batch: seen.append(1 / batch))
with contextlib.suppress(ZeroDivisionError):
    engine.run([0, 1, 1], max_epochs=2)
state = engine.run([1, 1, 1], max_epochs=2)

print(f"a run after a failed one: expected steps, seen {len(seen)} and the result {state}")
assert (seen, state) == ([], None)

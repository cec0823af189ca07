"""A generator that is empty, or that one epoch spends, ends in a warning and a normal return."""

from ignite.engine import Engine

empty, spent = (Engine(lambda engine, batch: None).run(iter(range(size)), max_epochs=2).iteration for size in (0, 3))
print(f"no batch: expected an error, seen a normal return after {empty} steps")
print(f"2 epochs on a generator of 3 batches: expected an error, seen a normal return after {spent} steps")
assert (empty, spent) == (0, 3)

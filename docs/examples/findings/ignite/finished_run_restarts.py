"""An engine that loads the checkpoint of a finished run trains all of it again."""

from ignite.engine import Engine

finished = Engine(lambda engine, batch: None)
finished.run([0, 1, 2], max_epochs=2)

seen = []
restarted = Engine(lambda engine, batch: seen.append(batch))
restarted.load_state_dict(finished.state_dict())
restarted.run([0, 1, 2], max_epochs=2)

print(f"resuming a finished run: expected 0 steps, seen {len(seen)}")
assert len(seen) == 6

"""Resumed inside an epoch, an engine counts on from its iteration but starts the data again."""

from ignite.engine import Engine

seen = []
engine = Engine(lambda engine, batch: seen.append(batch))
engine.load_state_dict({"iteration": 2, "epoch_length": 4, "max_epochs": 1})
engine.run([0, 1, 2, 3])

print(f"resumed after 2 of 4 batches: expected [2, 3], seen {seen}")
assert seen == [0, 1]

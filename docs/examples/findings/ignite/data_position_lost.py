"""A resumed engine counts on from its iteration but starts the data again."""

from ignite.engine import Engine


def resumed(**state):
    seen = []
    engine = Engine(lambda engine, batch: seen.append(batch))
    engine.load_state_dict({"iteration": 2, **state})
    engine.run([0, 1, 2, 3])
    return seen


between, inside = resumed(epoch_length=2, max_epochs=2), resumed(epoch_length=4, max_epochs=1)
print(f"resumed after an epoch of 2 of the 4 batches: expected [2, 3], seen {between}")
print(f"resumed after 2 of 4 batches: expected [2, 3], seen {inside}")
assert between == inside == [0, 1]

"""A checkpoint from the first pass over data without a length cannot be loaded."""

from ignite.engine import Engine, Events

saved = []
engine = Engine(lambda engine, batch: None)
engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: saved.append(engine.state_dict()))
engine.run(iter(range(4)))
try:
    Engine(lambda engine, batch: None).load_state_dict(saved[0])
    seen = "a loaded state"
except ValueError as error:
    seen = type(error).__name__

print(f"expected a loaded state, seen {seen}")
assert seen == "ValueError"

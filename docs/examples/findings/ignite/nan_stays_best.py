"""If the first score is NaN, a `Checkpoint` with a `score_function` keeps that file, and never saves again."""

import os
import tempfile

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint

engine = Engine(lambda engine, batch: batch)
with tempfile.TemporaryDirectory() as folder:
    best = Checkpoint({"model": torch.nn.Linear(1, 1)}, folder, score_function=lambda engine: engine.state.output)
    engine.add_event_handler(Events.ITERATION_COMPLETED, best)
    engine.run([float("nan"), 1.0, 2.0])
    files = os.listdir(folder)

print(f"expected the model that scored 2, seen {files}")
assert files == ["model_nan.pt"]

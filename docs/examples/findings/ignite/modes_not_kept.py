"""An evaluator leaves the model in eval mode, and a trainer puts every part of it in training mode."""

import contextlib

import torch
from ignite.engine import create_supervised_evaluator, create_supervised_trainer

model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout())
data = [(torch.ones(1), torch.ones(1))]

create_supervised_evaluator(model).run(data)
after_evaluating = model.training
with contextlib.suppress(TypeError, ValueError):
    create_supervised_evaluator(model.train()).run(["a broken batch"])
after_failing = model.training
model.train()[1].eval()
create_supervised_trainer(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()).run(data)

print(f"after evaluating, and after failing to: expected training=True, seen {after_evaluating} and {after_failing}")
print(f"a part that was put in eval mode: expected training=False, seen {model[1].training}")
assert (after_evaluating, after_failing, model[1].training) == (False, False, True)

"""Resumed inside an epoch, an engine fires `EPOCH_STARTED` again, so a scheduler on that event steps twice."""

import torch
from ignite.engine import Engine, Events
from ignite.handlers.param_scheduler import LRScheduler


def run(saved=None):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = LRScheduler(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch))
    rates, checkpoints = [], []
    engine = Engine(lambda engine, batch: rates.append(optimizer.param_groups[0]["lr"]))
    parts = (engine, optimizer, scheduler)
    engine.add_event_handler(Events.EPOCH_STARTED, scheduler)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: checkpoints.append([x.state_dict() for x in parts]))
    for part, state in zip(parts, saved or (), strict=False):
        part.load_state_dict(state)
    engine.run([0, 1], max_epochs=2)
    return rates, checkpoints


whole, checkpoints = run()
resumed, _ = run(checkpoints[0])
print(f"the rates after the first batch: expected {whole[1:]}, seen {resumed}")
assert resumed == [0.5, 0.25, 0.25]

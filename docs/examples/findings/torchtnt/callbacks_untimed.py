"""The timer has no row for any callback."""

import time

import torch
from torchtnt.framework.auto_unit import AutoUnit
from torchtnt.framework.callback import Callback
from torchtnt.framework.train import train
from torchtnt.utils.timer import Timer


class Unit(AutoUnit):
    def configure_optimizers_and_lr_scheduler(self, module):
        return torch.optim.SGD(module.parameters()), None

    def compute_loss(self, state, data):

        return self.module(torch.ones(1)).sum(), None


class Slow(Callback):
    calls = 0

    def on_train_step_end(self, state, unit):
        self.calls += 1
        time.sleep(0.01)


timer, slow = Timer(), Slow()
train(
    Unit(module=torch.nn.Linear(1, 1), device=torch.device("cpu")),
    range(3),
    max_epochs=1,
    callbacks=[slow],
    timer=timer,
)
rows = [name for name in timer.recorded_durations if "Slow" in name or "on_train_step_end" in name]
print(f"control, compute_loss: expected 3 records, seen {len(timer.recorded_durations['Unit.compute_loss'])}")
print(f"a callback that ran {slow.calls} times: expected a row, seen {rows}")
assert (slow.calls, rows) == (3, [])

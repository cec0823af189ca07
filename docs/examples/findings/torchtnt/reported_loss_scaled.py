"""`TrainStepResults.loss` is documented as the loss of `compute_loss`, but is divided by the accumulation steps."""

import torch
from torchtnt.framework.auto_unit import AutoUnit
from torchtnt.framework.train import train


class Unit(AutoUnit):
    def __init__(self, **options):
        super().__init__(module=torch.nn.Linear(1, 1), device=torch.device("cpu"), **options)
        self.seen = []

    def configure_optimizers_and_lr_scheduler(self, module):
        return torch.optim.SGD(module.parameters()), None

    def compute_loss(self, state, data):
        return self.module.weight.sum() * 0 + 1, None

    def on_train_step_end(self, state, data, step, results):
        self.seen.append(results.loss.item())


unit = Unit(gradient_accumulation_steps=2)
train(unit, torch.arange(2), max_epochs=1)

print(f"the reported losses: expected [1.0, 1.0], seen {unit.seen}")
assert unit.seen == [0.5, 0.5]

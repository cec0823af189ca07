"""Only the training loader's sampler is told the epoch."""

import torch
from torch.utils.data import DataLoader, SequentialSampler
from torchtnt.framework.auto_unit import AutoUnit
from torchtnt.framework.fit import fit
from torchtnt.framework.predict import predict


class Unit(AutoUnit):
    def configure_optimizers_and_lr_scheduler(self, module):
        return torch.optim.SGD(module.parameters()), None

    def compute_loss(self, state, data):

        return self.module(torch.ones(1)).sum(), None


class Sampler(SequentialSampler):
    epochs = ()

    def set_epoch(self, epoch):
        self.epochs += (epoch,)


data = torch.ones(2, 1)
loaders = [DataLoader(data, sampler=Sampler(data)) for _ in range(3)]
unit = Unit(module=torch.nn.Linear(1, 1), device=torch.device("cpu"))
fit(unit, loaders[0], loaders[1], max_epochs=2)
predict(unit, loaders[2])
control, *seen = (loader.sampler.epochs for loader in loaders)
print(f"control, training: expected the epochs (0, 1), seen {control}")
print(f"evaluation and prediction: expected calls of set_epoch, seen {seen}")
assert (control, seen) == ((0, 1), [(), ()])

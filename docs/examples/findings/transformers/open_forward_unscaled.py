"""If `forward` takes `**kwargs`, an accumulation window's losses are summed, and not averaged."""

import tempfile

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, number, labels):
        self.seen.append(int(number))
        return {"loss": -self.weight.sum()}


class OpenModel(Model):
    def forward(self, number, labels, **unused):
        return super().forward(number, labels)


def train(model, data, folder, checkpoint=None, **options):
    arguments = TrainingArguments(
        folder, use_cpu=True, report_to="none", disable_tqdm=True, per_device_train_batch_size=1, **options
    )
    Trainer(model, arguments, train_dataset=data).train(checkpoint)
    return model


SAMPLES = [{"number": number, "labels": 0} for number in range(4)]
options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "gradient_accumulation_steps": 4}
with tempfile.TemporaryDirectory() as folder:
    plain, opened = (
        train(kind(), SAMPLES, folder, num_train_epochs=1, **options).weight.item() for kind in (Model, OpenModel)
    )

print(f"with **kwargs: expected an update of {plain}, seen {opened}")
assert (plain, opened) == (1.0, 4.0)

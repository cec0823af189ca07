"""Resuming a run that reached `max_steps` inside an epoch takes one more step."""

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


def train(model, data, folder, checkpoint=None, **options):
    arguments = TrainingArguments(
        folder, use_cpu=True, report_to="none", disable_tqdm=True, per_device_train_batch_size=1, **options
    )
    Trainer(model, arguments, train_dataset=data).train(checkpoint)
    return model


SAMPLES = [{"number": number, "labels": 0} for number in range(4)]
with tempfile.TemporaryDirectory() as folder:
    train(Model(), SAMPLES, folder, max_steps=6)
    resumed = train(Model(), SAMPLES, folder, f"{folder}/checkpoint-6", max_steps=6)

print(f"resuming a finished run: expected 0 steps, seen {len(resumed.seen)}")
assert len(resumed.seen) == 1

"""Resumed during a stream's second pass, training starts the stream again."""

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


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def train(model, data, folder, checkpoint=None, **options):
    arguments = TrainingArguments(
        folder, use_cpu=True, report_to="none", disable_tqdm=True, per_device_train_batch_size=1, **options
    )
    Trainer(model, arguments, train_dataset=data).train(checkpoint)
    return model


SAMPLES = [{"number": number, "labels": 0} for number in range(4)]
with tempfile.TemporaryDirectory() as folder:
    whole = train(Model(), Stream(), folder, max_steps=10, save_steps=6)
    resumed = train(Model(), Stream(), folder, f"{folder}/checkpoint-6", max_steps=10)

print(f"resumed after 6 of 10 steps: expected {whole.seen[6:]}, seen {resumed.seen}")
assert (whole.seen[6:], resumed.seen) == ([2, 3, 0, 1], [0, 1, 2, 3])

"""Evaluation leaves the model in eval mode, and training puts every part of it in training mode."""

import contextlib
import tempfile

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Sequential):
    def forward(self, x):
        return {"loss": super().forward(x).sum(), "logits": x}


model, data = Model(torch.nn.Linear(1, 1), torch.nn.Dropout()), [{"x": torch.ones(1)}]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, use_cpu=True, report_to="none", save_strategy="no", disable_tqdm=True)
    trainer, after = Trainer(model, arguments, train_dataset=data), []
    for call, samples in (
        (trainer.evaluate, data),
        (trainer.predict, data),
        (trainer.evaluate, [{"x": torch.ones(5)}]),
    ):
        model.train()
        with contextlib.suppress(RuntimeError):
            call(samples)
        after.append(model.training)
    model.train()[1].eval()
    trainer.train()
print(f"after evaluate, predict and a failed evaluate: expected training=True, seen {after}")
print(f"a part that was put in eval mode: expected training=False, seen {model[1].training}")
assert (after, model[1].training) == ([False] * 3, True)

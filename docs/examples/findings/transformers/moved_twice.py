"""Each batch gets `.to(device)` twice: from accelerate's loader, and again from the trainer."""

import tempfile

import torch
from torch.overrides import TorchFunctionMode
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


class Moves(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.Tensor.to and args[0].shape == (1, 7) and not args[0].requires_grad
        return func(*args, **(kwargs or {}))


with tempfile.TemporaryDirectory() as folder:
    quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(folder, num_train_epochs=1, per_device_train_batch_size=1, **quiet)
    trainer = Trainer(Model(7, 2), arguments, train_dataset=[{"x": torch.ones(7)}] * 3)
    with Moves() as moves:
        trainer.train()
print(f"3 batches: expected 3 calls of .to(), seen {moves.count}")
assert moves.count == 6

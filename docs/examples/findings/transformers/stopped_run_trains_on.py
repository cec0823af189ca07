"""Resumed from the checkpoint at which `EarlyStoppingCallback` ended it, a run trains on."""

import tempfile

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments


class RisingLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, labels):
        return {"loss": -self.weight.sum() if self.training else self.weight.sum()}


steps = []
samples = [{"labels": 0}] * 2
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=9,
        learning_rate=1.0,
        eval_strategy="epoch",
        save_strategy="epoch",
        metric_for_best_model="loss",
        restore_callback_states_from_checkpoint=True,
        report_to="none",
        disable_tqdm=True,
    )
    for resumes in (False, True):
        data = {"train_dataset": samples, "eval_dataset": samples}
        trainer = Trainer(RisingLoss(), arguments, callbacks=[EarlyStoppingCallback()], **data)
        steps.append(trainer.train(resume_from_checkpoint=resumes).global_step)

print(f"expected the run to stay at step {steps[0]}, seen {steps[1]}")
assert steps == [2, 3]

"""Fine-tune a pretrained Hugging Face encoder to sort support messages into three queues.

It needs transformers, and downloads about 90 MB the first time. The messages are made up, and kept few so that this
runs on a CPU. Logs and checkpoints go to `lightning_logs` in the current folder.
"""

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

import reference_trainer as L
from reference_trainer.callbacks import LearningRateMonitor, ModelCheckpoint

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
MESSAGES = {
    "billing": [
        "I was charged twice this month",
        "Please send me last year's invoices",
        "Why did the price go up?",
        "My card payment was declined",
        "I would like a refund",
        "The tax on my bill looks wrong",
        "Can I pay by bank transfer?",
        "You took too much money from me",
        "What is this extra fee?",
    ],
    "delivery": [
        "My parcel has not arrived",
        "The tracking number shows nothing",
        "Can you ship to Norway?",
        "The courier left the box in the rain",
        "When will my order be dispatched?",
        "It was delivered to the wrong house",
        "The package is a week late",
        "Nobody was home when the driver came",
        "How long does express shipping take?",
    ],
    "sign-in": [
        "I forgot my password",
        "My account is locked",
        "The verification code never works",
        "How do I change my username?",
        "I keep getting logged out",
        "Two-factor authentication rejects me",
        "The reset link has expired",
        "I cannot log in on my phone",
        "Someone else knows my credentials",
    ],
}


def loader(part, **options):
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)

    def collate(examples):
        texts, labels = zip(*examples, strict=True)
        return {**tokenizer(list(texts), padding=True, return_tensors="pt"), "labels": torch.tensor(labels)}

    examples = [(text, label) for label, texts in enumerate(MESSAGES.values()) for text in texts[part]]
    return DataLoader(examples, batch_size=6, collate_fn=collate, **options)


class Router(L.LightningModule):
    def __init__(self, pretrained=PRETRAINED, lr=2e-4):
        super().__init__()
        self.save_hyperparameters()
        # `from_pretrained` leaves the model in eval mode, and `fit` keeps the modes that it finds.
        self.model = AutoModelForSequenceClassification.from_pretrained(pretrained, num_labels=len(MESSAGES)).train()
        self.model.get_input_embeddings().requires_grad_(False)

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch):
        self.log("test_accuracy", (self.model(**batch).logits.argmax(1) == batch["labels"]).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=self.hparams.lr)
        schedule = get_linear_schedule_with_warmup(optimizer, 2, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


if __name__ == "__main__":
    L.seed_everything(0)
    saver = ModelCheckpoint(every_n_epochs=5, save_weights_only=True)
    trainer = L.Trainer(
        max_epochs=5, gradient_clip_val=1.0, callbacks=[saver, LearningRateMonitor()], log_every_n_steps=1
    )
    trainer.fit(Router(), loader(slice(6), shuffle=True))
    trainer.test(Router.load_from_checkpoint(saver.best_model_path), loader(slice(6, None)))

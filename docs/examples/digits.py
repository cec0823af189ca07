"""Classify scikit-learn's handwritten digits, stop early, and test the best checkpoint.

It needs scikit-learn. Logs and checkpoints go to `lightning_logs` in the current folder.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import reference_trainer as L
from reference_trainer.callbacks import EarlyStopping, ModelCheckpoint


class Digits(L.LightningDataModule):
    def __init__(self, batch_size=64):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        images, labels = load_digits(return_X_y=True)
        dataset = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
        # Its own generator, so that `fit` and `test` get the same split.
        self.train, self.val, self.test = random_split(dataset, [0.65, 0.15, 0.2], torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(self.train, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, self.hparams.batch_size)

    def test_dataloader(self):
        return DataLoader(self.test, self.hparams.batch_size)


class Classifier(L.LightningModule):
    def __init__(self, width=128, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 10))
        self.example_input_array = torch.zeros(1, 64)

    def forward(self, images):
        return self.net(images)

    def step(self, batch, stage):
        images, labels = batch
        logits = self(images)
        loss = nn.functional.cross_entropy(logits, labels)
        self.log(f"{stage}_loss", loss)
        self.log(f"{stage}_accuracy", (logits.argmax(1) == labels).float().mean(), prog_bar=stage == "val")
        return loss

    def training_step(self, batch):
        return self.step(batch, "train")

    def validation_step(self, batch):
        self.step(batch, "val")

    def test_step(self, batch):
        self.step(batch, "test")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


if __name__ == "__main__":
    L.seed_everything(0)
    best = ModelCheckpoint(monitor="val_loss", filename="{epoch}-{val_loss:.3f}")
    trainer = L.Trainer(max_epochs=60, callbacks=[best, EarlyStopping("val_loss", patience=6)], log_every_n_steps=10)
    trainer.fit(Classifier(), Digits())
    trainer.test(Classifier.load_from_checkpoint(best.best_model_path), Digits())

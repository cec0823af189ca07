import lightning as L
import outcome
import torch
from lightning.pytorch.callbacks import EarlyStopping
from mlcolvar.cvs import AutoEncoderCV
from mlcolvar.data import DictDataset, DictModule
from mlcolvar.utils.trainer import MetricsCallback
from torch.utils.data import DataLoader

POINTS = torch.arange(120.0).view(40, 3).sin()


def train():
    L.seed_everything(0)
    model, history = AutoEncoderCV([3, 4, 1]), MetricsCallback()
    callbacks = [history, EarlyStopping("valid_loss")]
    trainer = L.Trainer(max_epochs=3, callbacks=callbacks, accelerator="cpu")
    trainer.fit(model, DictModule(DictDataset({"data": POINTS}), lengths=[0.8, 0.2], batch_size=8))
    trainer.save_checkpoint("saved.ckpt")
    model.to_torchscript("traced.pt", method="trace")
    torch.save(model, "whole.pt")
    return trainer, model, {"history": history.metrics}


def reopen():
    models = [AutoEncoderCV.load_from_checkpoint("saved.ckpt"), torch.jit.load("traced.pt")]
    whole = torch.load("whole.pt", weights_only=False)
    predicted = L.Trainer(logger=False, **outcome.QUIET).predict(whole, DataLoader(POINTS, 40))
    return [each(POINTS).detach() for each in models] + predicted


outcome.run(train, reopen)

from pathlib import Path

import numpy as np
import outcome
import torch
from chemprop import data, models, nn
from lightning import pytorch as pl

SMILES = ["C", "CC", "CCC", "CCO", "CCN", "c1ccccc1", "CC(=O)O", "CCCl"]


def loader(shuffle):
    points = [data.MoleculeDatapoint.from_smi(each, np.array([len(each) / 4])) for each in SMILES]
    return data.build_dataloader(data.MoleculeDataset(points), batch_size=4, shuffle=shuffle)


def train():
    pl.seed_everything(0)
    parts = (nn.BondMessagePassing(d_h=8), nn.MeanAggregation(), nn.RegressionFFN(input_dim=8, hidden_dim=8))
    model = models.MPNN(*parts, metrics=[nn.metrics.RMSE()])
    saver = pl.callbacks.ModelCheckpoint("saved", monitor="val_loss")
    trainer = pl.Trainer(max_epochs=4, callbacks=[saver], logger=False, **outcome.QUIET)
    trainer.fit(model, loader(True), loader(False))
    return trainer, model, {"test": trainer.test(dataloaders=loader(False), ckpt_path="best", weights_only=False)}


def reopen():
    model = models.MPNN.load_from_checkpoint(next(Path("saved").iterdir()))
    return torch.cat(pl.Trainer(logger=False, **outcome.QUIET).predict(model, loader(False)))


outcome.run(train, reopen)

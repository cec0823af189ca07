from pathlib import Path

import lightning as L
import numpy as np
import outcome
import pandas as pd
import torch
from gluonts.model.predictor import Predictor
from gluonts.torch import DeepAREstimator

SERIES = [
    {"start": pd.Period("2020-01-01", "D"), "target": np.sin(np.arange(60) / 3 + at).astype("float32")}
    for at in range(3)
]


def train():
    L.seed_everything(0)
    sizes = {
        "hidden_size": 4,
        "lags_seq": [1, 2],
        "batch_size": 4,
        "num_batches_per_epoch": 3,
        "num_parallel_samples": 3,
    }
    options = {"max_epochs": 3, "logger": False, **outcome.QUIET}
    trained = DeepAREstimator("D", 2, **sizes, trainer_kwargs=options).train_model(SERIES, SERIES)
    Path("saved").mkdir()
    trained.predictor.serialize(Path("saved"))
    return trained.trainer, trained.trained_net, {}


def reopen():
    predictor = Predictor.deserialize(Path("saved"))
    L.seed_everything(1)
    return [torch.tensor(each.samples) for each in predictor.predict(SERIES)]


outcome.run(train, reopen)

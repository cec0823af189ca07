import lightning as L
import numpy as np
import outcome
import pandas as pd
import torch
from deeptab.models import MLPRegressor

TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(64, 2)), columns=["a", "b"])


def train():
    L.seed_everything(0)
    model = MLPRegressor()
    model.fit(TABLE, TABLE.eval("a - 2 * b").to_numpy(), max_epochs=3, batch_size=16, accelerator="cpu")
    model.save("saved.deeptab")
    return model._trainer, model._task_model, {}


def reopen():
    return torch.tensor(MLPRegressor.load("saved.deeptab").predict(TABLE))


outcome.run(train, reopen)

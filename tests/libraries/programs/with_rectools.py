import os

import lightning as L
import numpy as np
import outcome
import pandas as pd
import torch
from rectools.dataset import Dataset
from rectools.models import SASRecModel, load_model

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # Its hyperparameters hold arrays.
ITEMS = np.random.default_rng(0).integers(12, size=48)
TABLE = pd.DataFrame({"user_id": np.arange(48) % 8, "item_id": ITEMS, "weight": 1.0})
DATASET = Dataset.construct(TABLE.assign(datetime=pd.date_range("2020-01-01", periods=48)))


def train():
    L.seed_everything(0)
    model = SASRecModel(n_blocks=1, n_heads=1, n_factors=8, session_max_len=4, batch_size=4, epochs=2)
    model.fit(DATASET)
    model.save("saved.pkl")
    model = load_model("saved.pkl")
    L.seed_everything(1)
    model.fit_partial(DATASET, 2, 2)
    return model.fit_trainer, model.lightning_model, {"epochs": model.fit_trainer.current_epoch}


def reopen():
    return torch.tensor(load_model("saved.pkl").recommend([0, 1], DATASET, 3, filter_viewed=False)["score"])


outcome.run(train, reopen)

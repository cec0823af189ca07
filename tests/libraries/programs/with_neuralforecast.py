import numpy as np
import outcome
import pandas as pd
import torch
from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS
from pytorch_lightning.loggers import CSVLogger

DAYS = pd.date_range("2020-01-01", periods=48)
TABLE = pd.concat(pd.DataFrame({"unique_id": at, "ds": DAYS, "y": np.sin(np.arange(48) / 3 + at)}) for at in range(3))


def train():
    trainers = []
    NHITS.on_train_end = lambda self: trainers.append(self.trainer)  # The library keeps none.
    steps = {"max_steps": 8, "val_check_steps": 2, "early_stop_patience_steps": 2}
    model = NHITS(
        h=4, input_size=8, mlp_units=3 * [[8, 8]], batch_size=2, logger=CSVLogger("logs"), **steps, **outcome.QUIET
    )
    forecast = NeuralForecast([model], "D")
    forecast.fit(TABLE, val_size=4)
    forecast.save("saved")
    return trainers[0], forecast.models[0], {"history": forecast.models[0].valid_trajectories}


def reopen():
    return torch.tensor(NeuralForecast.load("saved").predict()["NHITS"].to_numpy())


outcome.run(train, reopen)

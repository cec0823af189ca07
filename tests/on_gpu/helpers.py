"""Shorthands for the tests in this folder."""

from reference_trainer.loggers import Logger
from reference_trainer.strategies import MixedPrecision


def float16(device):
    """The trainer's arguments for `16-mixed`. By that name, the CPU would run bfloat16."""
    return {"precision": "16-mixed"} if device == "cuda" else {"plugins": MixedPrecision("16-mixed", "cpu")}


class Rows(Logger):
    name, version, experiment = "rows", 0, None

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)

    def log_hyperparams(self, *args, **kwargs):
        pass

    def column(self, name):
        return [row[name] for row in self.rows if name in row]

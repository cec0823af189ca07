"""A trainer with Lightning's API that dispatches every hook from the registry in `spec`."""

from reference_trainer import accelerators, callbacks, loggers, profilers, strategies
from reference_trainer.callbacks import Callback
from reference_trainer.data.combined import CombinedLoader
from reference_trainer.data.fetcher import DataFetcher
from reference_trainer.datamodule import DataModule
from reference_trainer.errors import MisconfigurationException
from reference_trainer.module import Module
from reference_trainer.randomness import seed_everything
from reference_trainer.trainer import Trainer

LightningModule = Module
LightningDataModule = DataModule

__all__ = [
    "Callback",
    "CombinedLoader",
    "DataFetcher",
    "DataModule",
    "LightningDataModule",
    "LightningModule",
    "MisconfigurationException",
    "Module",
    "Trainer",
    "accelerators",
    "callbacks",
    "loggers",
    "profilers",
    "seed_everything",
    "strategies",
]

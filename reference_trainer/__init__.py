"""A trainer with Lightning's API that dispatches every hook from the registry in `spec`."""

import sys

from reference_trainer import accelerators, callbacks, cli, loggers, plugins, profilers, strategies, tuner, utilities
from reference_trainer.callbacks import Callback
from reference_trainer.data.combined import CombinedLoader
from reference_trainer.data.fetcher import DataFetcher
from reference_trainer.datamodule import DataModule
from reference_trainer.errors import CheckpointError, MisconfigurationException
from reference_trainer.module import Module
from reference_trainer.randomness import seed_everything
from reference_trainer.trainer import Trainer

LightningModule = Module
LightningDataModule = DataModule
pytorch = sys.modules[__name__]
"""After `import lightning as L`, programs write `L.pytorch.callbacks`."""

__all__ = [
    "Callback",
    "CheckpointError",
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
    "cli",
    "loggers",
    "plugins",
    "profilers",
    "seed_everything",
    "strategies",
    "tuner",
    "utilities",
]

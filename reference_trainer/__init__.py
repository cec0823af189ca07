"""A trainer with Lightning's API that dispatches every hook from the registry in `spec`."""

import sys

from reference_trainer import _find_spec  # noqa: F401

# isort: split
from reference_trainer import accelerators, callbacks, cli, loggers, plugins, profilers, strategies, tuner, utilities
from reference_trainer._base.errors import CheckpointError, MisconfigurationException
from reference_trainer._base.randomness import seed_everything
from reference_trainer._data.combined import CombinedLoader
from reference_trainer._data.fetcher import DataFetcher
from reference_trainer._lightning.paths import add_lightning_paths
from reference_trainer._lightning.replace import replace_lightning
from reference_trainer.callbacks import Callback
from reference_trainer.datamodule import DataModule
from reference_trainer.module import Module
from reference_trainer.trainer import Trainer

LightningModule = Module
LightningDataModule = DataModule
pytorch = sys.modules[__name__]
"""After `import lightning as L`, programs write `L.pytorch.callbacks`."""
__version__ = "2.6.6"
"""The Lightning release whose API this follows, since that is what programs read it for."""
add_lightning_paths()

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
    "replace_lightning",
    "seed_everything",
    "strategies",
    "tuner",
    "utilities",
]

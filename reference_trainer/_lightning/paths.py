"""Makes Lightning's longer import paths lead to where things are here."""

import importlib
import sys
from types import ModuleType

_PACKAGE = "reference_trainer"
# Each path, with the module that has its names, and those that go by another name there.
_PATHS: dict[str, tuple[str, dict[str, str]]] = {
    **{path: ("", {}) for path in ("core", "core.module", "core.datamodule", "utilities.seed")},
    "core.optimizer": ("._optim.tracked", {"LightningOptimizer": "TrackedOptimizer"}),
    "core.mixins": (".hyperparameters", {"HyperparametersMixin": "HasHyperparameters"}),
    "utilities.parsing": (".utilities", {}),
    "utilities.warnings": ("._base.errors", {}),
    "callbacks.device_stats_monitor": (".callbacks", {}),
    **{f"callbacks.progress.{name}": (".callbacks", {}) for name in ("progress_bar", "rich_progress", "tqdm_progress")},
    **{f"loggers.{name}": (".loggers", {}) for name in ("comet", "neptune")},
    **{f"plugins.{name}": (".plugins", {}) for name in ("environments", "io", "layer_sync", "precision")},
    **{
        f"plugins.environments.{name}": (".plugins", {})
        for name in ("cluster_environment", "lightning", "slurm", "torchelastic")
    },
    **{
        f"plugins.io.{name}": (".plugins", {})
        for name in ("checkpoint_io", "checkpoint_plugin", "torch_io", "torch_plugin")
    },
    "states": ("._base.states", {}),  # Files from the first release name its enums by this path.
    "tuner.lr_finder": (".callbacks.lr_sweep", {"_LRFinder": "LearningRateSweep"}),
    "tuner.tuning": (".tuner", {}),
}


def add_lightning_paths() -> None:
    for path, (source, renamed) in _PATHS.items():
        parent, _, name = f"{_PACKAGE}.{path}".rpartition(".")
        alias = sys.modules[f"{parent}.{name}"] = _alias(f"{parent}.{name}", _PACKAGE + source, renamed)
        setattr(sys.modules[parent], name, alias)


def _alias(path: str, source: str, renamed: dict[str, str]) -> ModuleType:
    def look_up(name: str) -> object:
        if name.startswith("_") and name not in renamed:
            raise AttributeError(f"module {path!r} has no attribute {name!r}")
        return getattr(importlib.import_module(source), renamed.get(name, name))

    alias = ModuleType(path)
    vars(alias)["__getattr__"] = look_up
    return alias

"""Gives our objects the private attributes of Lightning's, for libraries that read or assign them."""

from collections.abc import Callable
from typing import Any

from reference_trainer._base.urls import file_system
from reference_trainer.callbacks import ModelCheckpoint
from reference_trainer.loggers import CSVLogger, TensorBoardLogger
from reference_trainer.loggers.folder import FolderLogger
from reference_trainer.module import Module
from reference_trainer.strategies import Strategy
from reference_trainer.trainer import Trainer

# By class: Lightning's name, and ours.
RENAMED: dict[type, dict[str, str]] = {
    Trainer: {"_default_root_dir": "default_root_dir", "_loggers": "loggers"},
    Module: {f"_{name}": name for name in ("automatic_optimization", "example_input_array", "strict_loading")},
    Strategy: {f"_{name}": name for name in ("checkpoint_io", "lightning_module", "precision_plugin")},
    CSVLogger: {"_flush_logs_every_n_steps": "_flush_every"},
    TensorBoardLogger: {"_root_dir": "_save_dir", "_sub_dir": "sub_dir", "_kwargs": "_writer_options"},
}
DERIVED: dict[type, dict[str, Callable[[Any], Any]]] = {
    Module: {"_device": lambda module: module.device, "_dtype": lambda module: module.dtype},
    FolderLogger: {"_fs": lambda logger: file_system(logger.save_dir)[0]},
    CSVLogger: {"_root_dir": lambda logger: logger.save_dir},
    ModelCheckpoint: {"_fs": lambda saver: file_system(str(saver.dirpath or "."))[0]},
}


class _Renamed:
    """Goes straight to the instance's dict, since a subclass may make our name a property that uses Lightning's."""

    def __init__(self, kind: type, ours: str) -> None:
        self._kind = kind
        self._ours = ours

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return self
        return vars(instance)[self._ours] if self._ours in vars(instance) else getattr(self._kind, self._ours)

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._ours] = value


class _Derived:
    """Gives way to an attribute of that name on the instance, which may be the subclass's own."""

    def __init__(self, derive: Callable[[Any], Any]) -> None:
        self._derive = derive

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else self._derive(instance)


def add_private_attributes() -> None:
    for kind, names in RENAMED.items():
        for theirs, ours in names.items():
            setattr(kind, theirs, _Renamed(kind, ours))
    for kind, derivations in DERIVED.items():
        for name, derive in derivations.items():
            setattr(kind, name, _Derived(derive))

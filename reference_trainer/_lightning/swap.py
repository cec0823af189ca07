"""Puts this trainer's classes into an installed Lightning, in memory, and keeps the rest of it working on them.

Lightning is imported as it is. Then each of its modules that holds its `Trainer`, `LightningModule`, `Callback` and so
on gets ours under that name, and the callbacks and loggers that we leave to it get our base classes.
"""

import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from reference_trainer._lightning.set_aside import SET_ASIDE
from reference_trainer.callbacks import Callback
from reference_trainer.loggers import Logger
from reference_trainer.loggers.tensorboard import tensorboard_is_installed
from reference_trainer.strategies import ParallelStrategy, precision

# By their path, which is the same in both packages. Besides these, all that a module of ours has in `__all__`.
_EXPORTING = ("", "accelerators", "callbacks", "loggers", "plugins", "profilers", "strategies", "trainer.states")
_ALSO_OURS = {
    "callbacks.early_stopping": "EarlyStoppingReason",
    "callbacks.prediction_writer": "WriteInterval",
    "core.mixins": "HyperparametersMixin",
    "core.optimizer": "LightningOptimizer",
    "loggers.logger": "DummyLogger",
    "plugins.environments": "LightningEnvironment SLURMEnvironment TorchElasticEnvironment",
    "tuner.lr_finder": "_LRFinder",
    "tuner.tuning": "Tuner",
    "utilities": "AttributeDict CombinedLoader",
    "utilities.parsing": "AttributeDict",
    "utilities.types": "LRSchedulerConfig",
}
# Libraries use its connectors to parse `devices`, which works only among its own strategies and accelerators.
_UNTOUCHED = ("trainer.connectors.", "loops.")
# Libraries pickle these whole. Under Lightning's names, such files open where this package is absent.
_PICKLED = ("callbacks", "loggers", "plugins", "trainer.states", "utilities")


def put_our_classes_in(package: str) -> None:
    pairs = list(_counterparts(package))
    ours_by_id = {id(theirs): ours for _, theirs, ours in pairs}
    importlib.import_module(f"{package}.strategies").ParallelStrategy.register(ParallelStrategy)
    ours_by_id |= {id(theirs): ours for theirs, ours in _under_old_names(package)}
    if lit_logger := getattr(importlib.import_module(f"{package}.loggers"), "LitLogger", None):
        Logger.register(lit_logger)  # It is built on Fabric's class.
    for path, theirs, ours in pairs:
        if isinstance(ours, type) and issubclass(ours, Callback | Logger):
            for kept in (each for each in theirs.__subclasses__() if id(each) not in ours_by_id):
                kept.__bases__ = (*(base for base in kept.__bases__ if base is not theirs), ours)
        if path.startswith(_PICKLED) and isinstance(ours, type) and ours.__name__ == theirs.__name__:
            _name_after(ours, theirs, f"{package}.{path}")
    for module in _modules_of(package):
        names = vars(module)
        names.update({name: ours_by_id[id(value)] for name, value in names.items() if id(value) in ours_by_id})


def _counterparts(package: str) -> Iterator[tuple[str, Any, Any]]:
    """The path, Lightning's class or function, and ours. Another release of Lightning may lack some."""
    left = {kind.__name__ for kind in SET_ASIDE}
    if not tensorboard_is_installed():  # Lightning's also works with tensorboardX.
        left.add("TensorBoardLogger")
    for path in dict.fromkeys([*_EXPORTING, *_ALSO_OURS]):
        theirs, ours = (
            importlib.import_module(f"{each}.{path}".rstrip(".")) for each in (package, "reference_trainer")
        )
        for name in (*(ours.__all__ if path in _EXPORTING else ()), *_ALSO_OURS.get(path, "").split()):
            if name not in left and callable(getattr(theirs, name, None)):
                yield path, getattr(theirs, name), getattr(ours, name)


def _under_old_names(package: str) -> Iterator[tuple[type, type]]:
    """Lightning still has each precision under its name from 2.0, as a subclass."""
    theirs = importlib.import_module(f"{package}.plugins")
    for ours in (precision.Precision, precision.MixedPrecision, precision.DoublePrecision, precision.HalfPrecision):
        if old := getattr(theirs, f"{ours.__name__}Plugin", None):
            yield old, ours


def _name_after(ours: type, theirs: type, exporter: str) -> None:
    """Fabric keeps its own classes, so one that is defined there is named by the module that exports it."""
    if ours.__module__.startswith("reference_trainer"):
        ours.__module__ = exporter if "fabric" in theirs.__module__ else theirs.__module__


def _modules_of(package: str) -> Iterator[ModuleType]:
    untouched = tuple(f"{package}.{path}" for path in _UNTOUCHED)
    for name, module in list(sys.modules.items()):
        is_inside = f"{name}.".startswith(f"{package}.") and not f"{name}.".startswith(untouched)
        if is_inside or name == package.partition(".")[0]:
            yield module

"""Lets an object that a library pickles whole be opened by Lightning's class, and the other way round.

A pickle gets the attributes of both classes.
"""

import copy
import csv
import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from reference_trainer import callbacks, loggers
from reference_trainer._base.urls import file_system
from reference_trainer._lightning.private_attributes import DERIVED, RENAMED
from reference_trainer.datamodule import DataModule
from reference_trainer.loggers.folder import version_folder
from reference_trainer.module import Module

State = dict[str, Any]


def make_pickles_portable(package: str) -> None:
    """Call it once, while `package` still has its own classes."""
    theirs = importlib.import_module(package)
    _translate(Module, _defaults(theirs.LightningModule), loading=_with_placement)
    _translate(DataModule, _defaults(theirs.LightningDataModule))
    for name in ("LearningRateMonitor", "ModelCheckpoint", "ModelSummary", "ProgressBar"):
        _translate(getattr(callbacks, name), _defaults(getattr(theirs.callbacks, name)))
    _translate(loggers.TensorBoardLogger, {}, saving=_without_mirror)
    saving = partial(_with_csv_writer, theirs.loggers.csv_logs.ExperimentWriter)
    _translate(loggers.CSVLogger, {}, saving, loading=lambda state: {"hparams": {}} | state | {"_experiment": None})


def _defaults(theirs: type) -> State:
    of_torch = vars(nn.Module())
    return {name: value for name, value in vars(theirs()).items() if name not in of_torch}


def _translate(
    ours: Any, defaults: State, saving: Callable[[State], State] = dict, loading: Callable[[State], State] = dict
) -> None:
    """`defaults` are the attributes of a new instance of Lightning's class."""
    renamed = RENAMED.get(ours, {})
    derived = [name for kind, names in DERIVED.items() if issubclass(ours, kind) for name in names]
    get_own, set_own = ours.__getstate__, getattr(ours, "__setstate__", _update)

    def get_state(instance: Any) -> State:
        state = {name: copy.copy(_class_setting(type(instance), name, value)) for name, value in defaults.items()}
        return saving(state | {name: getattr(instance, name) for name in (*renamed, *derived)} | get_own(instance))

    def set_state(instance: Any, given: State) -> None:
        state = loading(given)
        for theirs in renamed.keys() & state.keys():
            value, name = state.pop(theirs), renamed[theirs]
            # A default on the instance would hide what a subclass sets on its class.
            is_default = theirs in defaults and (value is defaults[theirs] or value is getattr(ours, name))
            if name in state or not is_default:
                state[name] = value
        set_own(instance, state)

    ours.__getstate__, ours.__setstate__ = get_state, set_state


def _update(instance: Any, state: State) -> None:
    vars(instance).update(state)


def _class_setting(kind: type, name: str, default: Any) -> Any:
    """Such as `prepare_data_per_node = False`."""
    value = getattr(kind, name, default)
    return default if hasattr(value, "__get__") else value


def _with_placement(state: State) -> State:
    """`_device` and `_dtype` are derived from it, unless a subclass keeps something else under those names."""
    device, dtype = state.get("_placement") or (state["_device"], state["_dtype"])
    derived = {"_device": device, "_dtype": dtype}
    kept = {name: value for name, value in state.items() if name not in derived or value != derived[name]}
    return {"_toggled": [], "_placement": (device, dtype)} | kept


def _without_mirror(state: State) -> State:
    """A logger makes another when it needs one."""
    return {name: value for name, value in state.items() if name != "_mirror"}


def _with_csv_writer(lightnings_writer: type, state: State) -> State:
    """Without one, Lightning's logger would make a new one, which begins by deleting `metrics.csv`."""
    folder = os.path.join(state["_root_dir"], state["_name"], version_folder(state["_version"]))
    system, path = file_system(file := os.path.join(folder, "metrics.csv"))
    if state["_version"] is not None and system.isfile(path):
        with system.open(path, "r", encoding="utf-8", errors="replace", newline="") as rows:
            columns = next(csv.reader(rows), [])
        writer: Any = object.__new__(lightnings_writer)
        vars(writer).update(log_dir=folder, metrics_file_path=file, metrics=[], metrics_keys=columns)
        vars(writer).update(hparams=dict(state["hparams"]), _fs=system)
        return _without_mirror(state) | {"_experiment": writer}
    return _without_mirror(state) | {"_experiment": None}

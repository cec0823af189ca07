"""Calls `torch.load` so that files open that another Python, NumPy, operating system or device wrote."""

import argparse
import datetime
import decimal
import os
import pathlib
import pickle
import sys
import types
from contextlib import nullcontext
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer.hyperparameters import AttributeDict

_FORCE_SAFE, _FORCE_TRUST = "TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"

# Ordinary hyperparameters that torch's `weights_only` does not know. Building one runs no code of the file's choosing.
_HARMLESS: tuple[Any, ...] = (
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
    *(argparse.Namespace, types.SimpleNamespace, decimal.Decimal, frozenset, range, slice),
    *(np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDUS"}),
)
# Another system's concrete path cannot be built here, but its pure one can.
_PATHS = {
    "PosixPath": pathlib.PurePosixPath if os.name == "nt" else pathlib.PosixPath,
    "WindowsPath": pathlib.WindowsPath if os.name == "nt" else pathlib.PureWindowsPath,
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}
# Harmless too, under each name that a file may have for them.
_BY_PICKLED_NAME: dict[str, Any] = {
    **{f"{module}.{name}": kind for module in ("pathlib", "pathlib._local") for name, kind in _PATHS.items()},
    **{f"numpy.{core}.multiarray.scalar": np.float64(0).__reduce__()[0] for core in ("core", "_core")},
    "reference_trainer.hyperparameters.AttributeDict": AttributeDict,  # Release 0.1.0 pickled it.
}


class PresentDevices(dict[Any, Any]):
    """A `map_location` that leaves each tensor on its device if this machine has it, and else puts it on the CPU.

    It is a dict because torch refuses a function for tensor subclasses and for devices without storage, such as XLA.
    """

    def get(self, device: Any, default: Any = None) -> Any:
        if device not in self:
            try:
                torch.empty(1, device=device)
                self[device] = device
            except Exception:  # Each back end has an error of its own for this.
                self[device] = "cpu"
        return self[device]


def is_trusted(weights_only: bool | None) -> bool:
    """Whether a file may run code. torch's two variables have the say that they have in `torch.load`."""
    force_safe, force_trust = (
        os.environ.get(name, "").lower() in ("1", "y", "yes", "true") for name in (_FORCE_SAFE, _FORCE_TRUST)
    )
    if force_safe and force_trust:
        raise MisconfigurationException(f"Both {_FORCE_SAFE} and {_FORCE_TRUST} are set. Unset one.")
    return not force_safe and (force_trust if weights_only is None else not weights_only)


def how_to_trust() -> str:
    return "pass `weights_only=False`" if is_trusted(False) else f"unset {_FORCE_SAFE} and pass `weights_only=False`"


def unpickle(path: Path, map_location: Any, *, trusted: bool, mapped: bool = False) -> Any:
    """With `mapped`, tensors stay in the file until they are read. torch maps only a file that it opens itself."""
    with nullcontext(path) if mapped else path.open("rb") as file:
        if trusted:
            return torch.load(file, map_location, _PICKLE_MODULE, weights_only=False, mmap=mapped or None)
        wanted = (*_HARMLESS, *((each, name) for name, each in _BY_PICKLED_NAME.items()), *_enums_in(path))
        # On leaving, torch forgets whatever it was given here, so leave out what the user has allowed for good.
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([each for each in wanted if each not in allowed]):
            return torch.load(file, map_location, weights_only=True, mmap=mapped or None)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _BY_PICKLED_NAME.get(f"{module}.{name}") or super().find_class(module, name)


_PICKLE_MODULE = types.SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=pickle.load)


def _enums_in(path: Path) -> list[type[Enum]]:
    """The file's enum classes that the program has imported already. Loading one only looks a member up."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except Exception:  # Loading the file will say what is wrong with it.
        return []
    places = (name.rpartition(".") for name in names)
    found = (vars(sys.modules[module]).get(name) for module, _, name in places if module in sys.modules)
    return [each for each in found if isinstance(each, type) and issubclass(each, Enum)]

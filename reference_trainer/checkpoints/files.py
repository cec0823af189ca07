"""Reads and writes checkpoint files."""

import argparse
import datetime
import decimal
import os
import pathlib
import pickle
import re
import sys
import types
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reference_trainer.errors import MisconfigurationException
from reference_trainer.hyperparameters import AttributeDict
from reference_trainer.paths import replacing

FORMAT_KEY = "hookspec_format"
FORMAT = 1

# Ordinary hyperparameters that torch's `weights_only` does not know. Building one runs no code of the file's choosing.
_HARMLESS: tuple[Any, ...] = (
    *(pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
    *(argparse.Namespace, types.SimpleNamespace, AttributeDict, decimal.Decimal, frozenset, range, slice),
    *(np.float64(0).__reduce__()[0], np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}),
)


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())


def read_checkpoint(path: Path, *, weights_only: bool, map_location: Any = "cpu") -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    try:
        checkpoint = _load(path, weights_only, map_location)
    except PermissionError:
        raise
    except Exception as error:  # What torch raises depends on where in the file the damage is.
        if not (weights_only and isinstance(error, pickle.UnpicklingError)):
            raise MisconfigurationException(f"{path} is damaged or is not a checkpoint: {error!r:.200}") from error
        refused = re.search(r"GLOBAL (\S+)", str(error))
        problem = f"holds a `{refused[1]}`, which" if refused else "is not a checkpoint, or holds objects that"
        raise MisconfigurationException(
            f"{path} {problem} could run code while loading. If you trust the file, pass `weights_only=False`."
        ) from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise MisconfigurationException(
            f"{path} is not a trainer's checkpoint: it has no `state_dict`. Load bare weights with `load_state_dict`."
        )
    if checkpoint.get(FORMAT_KEY, FORMAT) > FORMAT:
        raise MisconfigurationException(
            f"{path} has checkpoint format {checkpoint[FORMAT_KEY]}, and this release reads up to {FORMAT}. "
            "Upgrade trainer-hookspec."
        )
    return checkpoint


def _load(path: Path, weights_only: bool, map_location: Any) -> Any:
    # On leaving, torch forgets whatever it was given here, so leave out what the user has allowed for good.
    allowed = torch.serialization.get_safe_globals()
    extra = [each for each in (*_HARMLESS, *_enums_in(path)) if each not in allowed] if weights_only else []
    with path.open("rb") as file, torch.serialization.safe_globals(extra):
        return torch.load(file, map_location=map_location, weights_only=weights_only)


def _enums_in(path: Path) -> list[type[Enum]]:
    """The file's enum classes that the program has imported already. Loading one only looks a member up."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except Exception:  # Loading the file will say what is wrong with it.
        return []
    places = (name.rpartition(".") for name in names)
    found = (vars(sys.modules[module]).get(name) for module, _, name in places if module in sys.modules)
    return [each for each in found if isinstance(each, type) and issubclass(each, Enum)]

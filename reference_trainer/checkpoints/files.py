"""Reads a checkpoint file, unless it is damaged or could run code."""

import argparse
import datetime
import decimal
import pathlib
import pickle
import re
import sys
import types
import zipfile
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reference_trainer.checkpoints.writing import write_checkpoint
from reference_trainer.errors import CheckpointError
from reference_trainer.hyperparameters import AttributeDict

__all__ = ["FORMAT", "FORMAT_KEY", "read_checkpoint", "write_checkpoint"]

FORMAT_KEY = "hookspec_format"
FORMAT = 1
_FOLDER_FLAG = 0x10

# Ordinary hyperparameters that torch's `weights_only` does not know. Building one runs no code of the file's choosing.
_HARMLESS: tuple[Any, ...] = (
    *(pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
    *(argparse.Namespace, types.SimpleNamespace, AttributeDict, decimal.Decimal, frozenset, range, slice),
    *(np.float64(0).__reduce__()[0], np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}),
)


def read_checkpoint(path: Path, *, weights_only: bool, map_location: Any = "cpu") -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    if not path.stat().st_size:
        raise CheckpointError(f"{path} is damaged: it is empty.")
    try:
        _verify(path)
        checkpoint = _load(path, weights_only, map_location)
    except PermissionError:
        raise
    except Exception as error:  # What torch raises depends on where in the file the damage is.
        if not (weights_only and isinstance(error, pickle.UnpicklingError)):
            raise CheckpointError(f"{path} is damaged or is not a checkpoint: {error!r:.200}") from error
        refused = re.search(r"GLOBAL (\S+)", str(error))
        problem = f"holds a `{refused[1]}`, which" if refused else "is not a checkpoint, or holds objects that"
        raise CheckpointError(
            f"{path} {problem} could run code while loading. If you trust the file, pass `weights_only=False`."
        ) from error
    found = checkpoint.get(FORMAT_KEY, FORMAT) if isinstance(checkpoint, dict) else FORMAT
    if not isinstance(found, int) or found > FORMAT:
        raise CheckpointError(
            f"{path} has checkpoint format {found!r}, and this release reads up to {FORMAT}. Upgrade trainer-hookspec."
        )
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("state_dict"), dict):
        raise CheckpointError(
            f"{path} is not a trainer's checkpoint: it has no `state_dict`. Load bare weights with `load_state_dict`."
        )
    return checkpoint


def _verify(path: Path) -> None:
    """torch writes a checksum for each record, and never looks at it."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":  # torch's older format has none.
            return
        if not zipfile.is_zipfile(file):
            raise zipfile.BadZipFile("its end is missing")
        with zipfile.ZipFile(file) as archive:
            records = archive.infolist()
            if any(record.external_attr & _FOLDER_FLAG and record.file_size for record in records):
                raise zipfile.BadZipFile("a record is marked as a folder")  # torch would give uninitialised memory.
            if not any(record.CRC for record in records):  # Saved after `set_crc32_options(False)`.
                return
            if (damaged := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")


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

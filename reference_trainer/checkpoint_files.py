"""Reads and writes checkpoint files."""

import os
import pickle
import uuid
from pathlib import Path
from typing import Any

import torch

from reference_trainer.errors import MisconfigurationException

FORMAT_KEY = "hookspec_format"
FORMAT = 1


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Replace `path` in one step, so that a failed save leaves the earlier file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_checkpoint(path: Path, *, weights_only: bool) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint file at {path}. Give `ckpt_path` the path of one.")
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=weights_only)
        except Exception as error:  # What torch raises depends on where in the file the damage is.
            may_hold_objects = weights_only and isinstance(error, pickle.UnpicklingError)
            raise MisconfigurationException(
                f"{path} is not a checkpoint, or holds objects that could run code as they load. "
                "If you trust the file, pass `weights_only=False`."
                if may_hold_objects
                else f"{path} is damaged or is not a checkpoint: {error!r:.200}"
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

"""Reads and writes the files that users name on the command line."""

import os
from pathlib import Path

from spec import files


class UsageError(Exception):
    """The command cannot do what it was asked. The message says why, and what to do."""


def read_text(path: Path) -> str:
    try:
        return files.read_text(path)
    except files.FileError as error:
        raise UsageError(str(error)) from None


def check_writable(path: Path) -> None:
    """Refuse now what could not be written once the run is over."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    if path.is_dir():
        raise UsageError(f"Cannot write {path}: it is a folder. Name a file.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}: permission denied.")


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None

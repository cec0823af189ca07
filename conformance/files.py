"""Reads and writes the files that users name on the command line."""

import codecs
import os
from pathlib import Path

SIZE_LIMIT = 20 * 2**20


class UsageError(Exception):
    """The command cannot do what it was asked. The message says why, and what to do."""


def read_text(path: Path) -> str:
    """The text of a file as editors and shells save it: UTF-8, UTF-16 with a BOM, or Windows-1252."""
    try:
        with path.open("rb") as file:
            raw = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > SIZE_LIMIT:
        raise UsageError(f"{path} is over the limit of {SIZE_LIMIT // 2**20} MiB.")
    is_utf_16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if is_utf_16 else ("utf-8-sig", "cp1252"):
        try:
            return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError:
            continue
    raise UsageError(f"{path} is not text. Save it as UTF-8.")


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

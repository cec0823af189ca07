"""Reads text files as people save them."""

import codecs
from pathlib import Path

SIZE_LIMIT = 20 * 2**20


class FileError(ValueError):
    """A file cannot be used. The message names it, and says why."""


def read_text(path: Path) -> str:
    """The text of a file as editors and shells save it: UTF-8, UTF-16 with a BOM, or Windows-1252."""
    try:
        with path.open("rb") as file:
            raw = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > SIZE_LIMIT:
        raise FileError(f"{path} is over the limit of {SIZE_LIMIT // 2**20} MiB.")
    is_utf_16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if is_utf_16 else ("utf-8-sig", "cp1252"):
        try:
            return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError:
            continue
    raise FileError(f"{path} is not text. Save it as UTF-8.")

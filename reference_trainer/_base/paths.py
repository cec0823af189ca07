"""Paths that users give, and writing a file in one step."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reference_trainer._base.errors import MisconfigurationException

PathLike = str | os.PathLike[str]


def local_path(given: PathLike, argument: str) -> str:
    """`given` with `~` expanded. A URL is refused, or it would silently become a local folder named `s3:`."""
    if not isinstance(given, str | os.PathLike) or re.match(r"\w\w+://", os.fspath(given)):
        raise MisconfigurationException(f"`{argument}` is {given!r:.100}. Use a path on a mounted file system.")
    return os.path.expanduser(given)


def as_file_name(text: str) -> str:
    return re.sub(r"[/\\\0]", "_", text)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that becomes `path` if the block succeeds, so that a failure leaves the earlier file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

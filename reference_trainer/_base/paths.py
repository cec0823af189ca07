"""Locations that users give, each a local path or an fsspec URL."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from reference_trainer._base import urls
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.urls import is_url

PathLike = str | os.PathLike[str]
Location = Path | str
"""A local file as a `Path`, or a URL as text: `Path` would drop one of its slashes."""
Source = Location | IO[bytes]


def path_or_url(given: PathLike, argument: str) -> str:
    """A path with `~` expanded, or a URL that can be served. No URL silently becomes a local folder named `s3:`."""
    if not isinstance(given, str | os.PathLike):
        raise MisconfigurationException(f"`{argument}` is {given!r:.100}. Use a path or a URL.")
    if not is_url(text := os.fspath(given)):
        if re.match(r"(s3|gs|gcs|az|abfs|memory|https?):/", text):
            raise MisconfigurationException(f"`{argument}` is {text!r}. Pass a URL as a `str`, with both its slashes.")
        return os.path.expanduser(text)
    try:
        system, path = urls.file_system(text)
    except (ImportError, ValueError) as error:
        raise MisconfigurationException(f"`{argument}` is {text!r}, which fsspec cannot open: {error}") from error
    return path if getattr(system, "local_file", False) and "::" not in text else text.removesuffix("/")


def location(given: PathLike, argument: str) -> Location:
    """Return a user's argument as a `Path`, or as the text of a URL."""
    text = path_or_url(given, argument)
    return text if is_url(text) else Path(text)


def source(given: PathLike | IO[bytes], argument: str) -> Source:
    """Like `location`, but an open file passes as it is."""
    is_file_object = not isinstance(given, str | os.PathLike) and hasattr(given, "read")
    return given if is_file_object else location(given, argument)  # type: ignore[arg-type, return-value]


def name_of(given: Source) -> str:
    """Return what a message calls the source."""
    return str(given if isinstance(given, str | Path) else getattr(given, "name", f"the {type(given).__name__}"))


def as_file_name(text: str) -> str:
    """Return the text without the characters that would make a path of it."""
    return re.sub(r"[/\\\0]", "_", text)


def exists(place: Location) -> bool:
    if not is_url(place):
        return os.path.exists(place)
    system, path = urls.file_system(str(place))
    return bool(system.exists(path))


def is_file(place: Location) -> bool:
    if not is_url(place):
        return os.path.isfile(place)
    system, path = urls.file_system(str(place))
    return bool(system.isfile(path))


def modified(place: Location) -> float:
    """Return when the file was last written, or 0 if its file system does not say."""
    if not is_url(place):
        return os.path.getmtime(place)
    system, path = urls.file_system(str(place))
    try:
        return float(system.modified(path).timestamp())
    except NotImplementedError:
        return 0.0


def names_in(folder: Location) -> list[str]:
    """Return the names of the folder's entries, and nothing for a folder that is missing."""
    if is_url(folder):
        return urls.names_in(str(folder))
    return [entry.name for entry in Path(folder).glob("*")]


def sizes_in(folder: Location) -> dict[str, int]:
    """Return the size of each file in the folder by its name, and nothing for a folder that is missing."""
    if not is_url(folder):
        return {entry.name: entry.stat().st_size for entry in Path(folder).glob("*") if entry.is_file()}
    system, path = urls.file_system(str(folder))
    return {name.rpartition("/")[2]: entry["size"] for name, entry in system.find(path, detail=True).items()}


def remove(place: Location) -> None:
    if not is_url(place):
        Path(place).unlink(missing_ok=True)
    elif exists(place):
        system, path = urls.file_system(str(place))
        system.rm_file(path)


def resolved(place: Location) -> str:
    """A spelling by which two locations can be compared."""
    if not is_url(place):
        return os.path.realpath(place)
    scheme, _, rest = str(place).partition("://")
    return f"{scheme}://{os.path.normpath(rest).replace(os.sep, '/').lstrip('/')}"


def is_inside(place: Location, folder: Location) -> bool:
    """Whether the entry is in that folder or below it, wherever it may link to."""
    return Path(resolved(os.path.dirname(place))).is_relative_to(resolved(folder))


@contextmanager
def as_local_file(given: Source) -> Iterator[Path]:
    """The path itself, or a temporary copy of what is at a URL or is left to read in a file object."""
    if isinstance(given, str | Path) and not is_url(given):
        yield Path(given)
        return
    with tempfile.TemporaryDirectory() as folder:
        name = given.rpartition("/")[2].partition("?")[0] if isinstance(given, str) else ""
        with (copy := Path(folder, name.strip(".") or "copy")).open("wb") as file:
            if isinstance(given, str | Path):
                urls.download(str(given), file)
            else:
                shutil.copyfileobj(given, file)
        yield copy

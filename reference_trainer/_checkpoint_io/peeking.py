"""Reads the plain values of a checkpoint, without its tensors and without running anything that it names."""

import pickle
import zipfile
from typing import IO, Any

from reference_trainer._base.paths import Location
from reference_trainer._base.urls import file_system, is_url
from reference_trainer._checkpoint_io.folders import main_file


class _Inert:
    """Stands in for every class and function that the file names."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _ignore(self, *args: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert

    def persistent_load(self, pid: Any) -> None:
        return None


def peek(path: Location) -> dict[str, Any] | None:
    """Return the checkpoint with only its dicts, lists, numbers and text, or `None` if it cannot be read so."""
    try:
        with _open(main_file(path)) as file, zipfile.ZipFile(file) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as record:
                found = _Unpickler(record).load()
    except Exception:  # It may be damaged in any way, or in the format of a `CheckpointIO`. Loading it will tell.
        return None
    return found if isinstance(found, dict) else None


def _open(path: Location) -> IO[bytes]:
    if not is_url(path):
        return open(path, "rb")
    system, inner = file_system(str(path))
    file: IO[bytes] = system.open(inner, "rb")
    return file

"""Reads a checkpoint, a single file or a sharded one, unless it is damaged or could run code."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

from reference_trainer._base.errors import CheckpointError
from reference_trainer._base.paths import Location, Source, as_local_file, is_file, name_of, names_in
from reference_trainer._checkpoint_io.folders import HEAD, SHARDS_NAME, inside, is_sharded_checkpoint
from reference_trainer._checkpoint_io.plain_types import Place, converted, with_attribute_dicts
from reference_trainer._checkpoint_io.sharded import INDEX_KEY, StoredOfEachRank, StoredTensor, with_stored_parts
from reference_trainer._checkpoint_io.unpickling import PresentDevices, how_to_trust, is_trusted, unpickle
from reference_trainer._checkpoint_io.writing import write_checkpoint

__all__ = ["FORMAT", "FORMAT_KEY", "as_checkpoint", "open_file", "read_checkpoint", "read_file", "write_checkpoint"]

FORMAT_KEY = "hookspec_format"
FORMAT = 1
_FOLDER_FLAG = 0x10


def read_checkpoint(source: Source, *, weights_only: bool | None, map_location: Any = "cpu") -> dict[str, Any]:
    """With `map_location=None`, tensors go to the devices that they were saved from, as far as those are present."""
    return as_checkpoint(read_file(source, weights_only=weights_only, map_location=map_location), source)


def read_file(source: Source, *, weights_only: bool | None, map_location: Any) -> Any:
    """Return what was saved. Of a sharded checkpoint, that is whole tensors on the CPU."""
    if not (isinstance(source, str | Path) and is_sharded_checkpoint(source)):
        return _read_single(source, weights_only, map_location)

    def loaded(value: Any, place: Place) -> Any:
        if isinstance(value, StoredOfEachRank):
            return [_read_single(file, weights_only, "cpu")[value.key] for file in value.files]
        return value.whole() if isinstance(value, StoredTensor) else value

    return converted(_open_sharded(source, weights_only), loaded)


def open_file(source: Source, *, weights_only: bool | None) -> Any:
    """`read_file`, with the large tensors left in their files: mapped into memory, or as `StoredTensor`s."""
    if isinstance(source, str | Path) and is_sharded_checkpoint(source):
        return _open_sharded(source, weights_only)
    return _read_single(source, weights_only, "cpu", mapped=True)


def _open_sharded(folder: Location, weights_only: bool | None) -> dict[str, Any]:
    head = _read_single(inside(folder, HEAD), weights_only, "cpu")
    if not (isinstance(head, dict) and isinstance(head.get(INDEX_KEY), dict)):
        raise CheckpointError(f"{folder} is a folder, but not a sharded checkpoint. Name a file in it.")
    return with_stored_parts(head, folder)


def _absence(place: Location) -> Exception:
    names = names_in(place)
    if any(map(SHARDS_NAME.fullmatch, names)):
        return CheckpointError(f"{place} is incomplete: {inside(place, HEAD)} is missing.")
    if "meta.pt" in names:
        return CheckpointError(
            f"{place} is one of Lightning's sharded checkpoints. Make a single file of it with "
            "`python -m lightning.pytorch.utilities.consolidate_checkpoint`, and pass that."
        )
    return FileNotFoundError(f"There is no checkpoint file at {place}.")


def _read_single(source: Source, weights_only: bool | None, map_location: Any, *, mapped: bool = False) -> Any:
    trusted, name = is_trusted(weights_only), name_of(source)
    if isinstance(source, str | Path) and not is_file(source):
        raise _absence(source)
    with as_local_file(source) as path:
        if not path.stat().st_size:
            cause = "is damaged: it is empty" if isinstance(source, str | Path) else "is at its end. Call `seek(0)`"
            raise CheckpointError(f"{name} {cause}.")
        try:
            _verify(path)
            devices = PresentDevices() if map_location is None else map_location
            loaded = unpickle(path, devices, trusted=trusted, mapped=mapped and zipfile.is_zipfile(path))
        except PermissionError:
            raise
        except Exception as error:  # What torch raises depends on where in the file the damage is.
            raise CheckpointError(f"{name} {_problem(error, trusted, map_location)}") from error
    return loaded


def as_checkpoint(loaded: Any, source: Source) -> dict[str, Any]:
    """Refuse what no trainer of this release can use, whichever `CheckpointIO` has read it."""
    name = name_of(source)
    found = loaded.get(FORMAT_KEY, FORMAT) if isinstance(loaded, dict) else FORMAT
    if not isinstance(found, int) or found > FORMAT:
        raise CheckpointError(
            f"{name} has checkpoint format {found!r}, and this release reads up to {FORMAT}. Upgrade trainer-hookspec."
        )
    if isinstance(loaded, dict) and INDEX_KEY in loaded:
        raise CheckpointError(f"{name} is only the head of a sharded checkpoint. Pass the folder that it belongs in.")
    if not isinstance(loaded, dict) or not isinstance(loaded.get("state_dict"), dict):
        raise CheckpointError(
            f"{name} is not a trainer's checkpoint: it has no `state_dict`. Load bare weights with `load_state_dict`."
        )
    return with_attribute_dicts(dict(loaded))


def _problem(error: Exception, trusted: bool, map_location: Any) -> str:
    if not trusted and isinstance(error, pickle.UnpicklingError):
        refused = re.search(r"GLOBAL (\S+)", str(error))
        holds = f"holds a `{refused[1]}`, which" if refused else "is not a checkpoint, or holds objects that"
        return f"{holds} could run code while loading. If you trust the file, {how_to_trust()}."
    if isinstance(error, ImportError):
        return f"holds an object of a package that cannot be imported: {error}"
    if map_location != "cpu" and re.search(r"\bdevice\b|restore data location", str(error)):
        return f'cannot be put where `map_location={map_location!r}` says. Try `"cpu"`. {error!r:.200}'
    return f"is damaged or is not a checkpoint: {error!r:.200}"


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

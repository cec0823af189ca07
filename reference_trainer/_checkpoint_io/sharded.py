"""The format of a sharded checkpoint, and reading any part of its tensors. No process group is needed."""

import io
import zlib
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from reference_trainer._base import paths, urls
from reference_trainer._base.errors import CheckpointError
from reference_trainer._base.paths import Location
from reference_trainer._base.shards import Box, whole_box
from reference_trainer._base.urls import is_url
from reference_trainer._checkpoint_io.folders import SHARDS_NAME, inside
from reference_trainer._checkpoint_io.plain_types import Place, converted

INDEX_KEY = "hookspec_shards"
SHARDED_FORMAT = 1
TENSOR_KEY = "hookspec_tensor"
"""In the head, a dict with only this key stands for a sharded tensor, and gives its name in the index."""
OWN_KEY = "hookspec_of_each_rank"
"""Likewise for a value that each rank has in a file of its own."""
TORCHS_INDEX = ".metadata"
"""It is there for torch's own tools. It is a pickle that could run code, so nothing here loads it."""


class Extent(NamedTuple):
    """Some bytes of one file."""

    file: str
    start: int
    length: int
    checksum: int


class Chunk(NamedTuple):
    """One rank's part of a tensor."""

    offsets: list[int]
    sizes: list[int]
    extent: Extent


def own_file(rank: int) -> str:
    return f"rank-{rank}.pt"


class Shards:
    """The folder of shards that a head names. Making this object checks that every file is there, at its full size."""

    def __init__(self, checkpoint: Location, index: dict[str, Any]) -> None:
        self._name = str(checkpoint)
        version = index.get("format")
        if not isinstance(version, int) or version > SHARDED_FORMAT:
            raise CheckpointError(
                f"{checkpoint} has sharded format {version!r}, and this release reads up to {SHARDED_FORMAT}. "
                "Upgrade trainer-hookspec."
            )
        if not SHARDS_NAME.fullmatch(index["folder"]):
            raise CheckpointError(f"{checkpoint} is damaged: its head names the folder {index['folder']!r}.")
        self._folder = inside(checkpoint, index["folder"])
        self._sizes: dict[str, int] = index["files"]
        self.ranks: int = index["ranks"]
        self._check_files()
        self.read(Extent(*index["torchs_index"]))

    def path_of(self, file: str) -> Location:
        if file not in self._sizes:
            raise CheckpointError(f"{self._name} is damaged: its head names the file {file!r}, which it does not list.")
        return inside(self._folder, file)

    def read(self, extent: Extent) -> bytes:
        with _open(self.path_of(extent.file)) as file:
            file.seek(extent.start)
            content = file.read(extent.length)
        if zlib.crc32(content) != extent.checksum:
            raise CheckpointError(f"{self._name} is damaged: a checksum in {self.path_of(extent.file)} is wrong.")
        return content

    def _check_files(self) -> None:
        found = paths.sizes_in(self._folder)
        for file, size in self._sizes.items():
            if file not in found:
                raise CheckpointError(f"{self._name} is incomplete: {self.path_of(file)} is missing.")
            if found[file] != size:
                raise CheckpointError(
                    f"{self._name} is damaged: {self.path_of(file)} has {found[file]:,} bytes, and not {size:,}."
                )


class StoredTensor:
    """A tensor that is still in its files. Indexing it with a `Box` reads the chunks which that part lies in."""

    def __init__(self, shards: Shards, entry: dict[str, Any]) -> None:
        self.shape = torch.Size(entry["shape"])
        self.dtype: torch.dtype = entry["dtype"]
        self._shards = shards
        self._chunks = [Chunk(offsets, sizes, Extent(*extent)) for offsets, sizes, extent in entry["chunks"]]

    def __getitem__(self, box: Box) -> Tensor:
        result = torch.empty([side.stop - side.start for side in box], dtype=self.dtype, device="cpu")
        for chunk in self._chunks:
            starts = [max(side.start, offset) for side, offset in zip(box, chunk.offsets, strict=True)]
            ends = [offset + size for offset, size in zip(chunk.offsets, chunk.sizes, strict=True)]
            stops = [min(side.stop, end) for side, end in zip(box, ends, strict=True)]
            if all(start < stop for start, stop in zip(starts, stops, strict=True)):
                values = torch.load(io.BytesIO(self._shards.read(chunk.extent)), "cpu", weights_only=True)
                in_result = _relative(starts, stops, [side.start for side in box])
                result[in_result] = values[_relative(starts, stops, chunk.offsets)]
        return result

    def whole(self) -> Tensor:
        return self[whole_box(self.shape)]


@dataclass(slots=True)
class StoredOfEachRank:
    """A value that each rank has in a file of its own, where it is found under `key`."""

    key: str
    files: list[Location]


def with_stored_parts(head: dict[str, Any], checkpoint: Location) -> dict[str, Any]:
    """Return the checkpoint, with a `StoredTensor` or a `StoredOfEachRank` for whatever is not in its head."""
    index = head.pop(INDEX_KEY)
    shards = Shards(checkpoint, index)

    def stored(value: Any, place: Place) -> Any:
        if type(value) is dict and value.keys() == {TENSOR_KEY}:
            return StoredTensor(shards, index["tensors"][value[TENSOR_KEY]])
        if type(value) is dict and value.keys() == {OWN_KEY}:
            return StoredOfEachRank(value[OWN_KEY], [shards.path_of(own_file(rank)) for rank in range(shards.ranks)])
        return value

    found: dict[str, Any] = converted(head, stored)
    return found


def _relative(starts: list[int], stops: list[int], origin: list[int]) -> Box:
    return tuple(slice(start - zero, stop - zero) for start, stop, zero in zip(starts, stops, origin, strict=True))


def _open(path: Location) -> IO[bytes]:
    if not is_url(path):
        return open(path, "rb")
    system, inner = urls.file_system(str(path))
    file: IO[bytes] = system.open(inner, "rb", cache_type="none")  # Reading ahead would fetch other ranks' chunks.
    return file

"""Saves a checkpoint that holds sharded tensors: each rank its own part, or all of it as one ordinary file."""

import tempfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, Metadata, SavePlan, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from reference_trainer._base.errors import CheckpointError, MisconfigurationException
from reference_trainer._base.paths import Location
from reference_trainer._base.shards import OfEachRank, is_sharded, local_part, whole, without_partial_sums
from reference_trainer._base.urls import upload
from reference_trainer._checkpoint_io.background import copy_to_host
from reference_trainer._checkpoint_io.drafts import Draft
from reference_trainer._checkpoint_io.folders import inside
from reference_trainer._checkpoint_io.plain_types import Place, converted
from reference_trainer._checkpoint_io.sharded import (
    INDEX_KEY,
    OWN_KEY,
    SHARDED_FORMAT,
    TENSOR_KEY,
    TORCHS_INDEX,
    Extent,
    own_file,
)
from reference_trainer._checkpoint_io.writing import write_checkpoint
from reference_trainer._distributed.host_group import HostGroup

WERE_SHARDED_KEY = "hookspec_were_sharded"
"""In a single file: the places of the tensors that hooks had put there sharded, and will want back so."""
_OCCASION = "`save_checkpoint`"


def whole_on_first(state: dict[str, Any], group: HostGroup) -> dict[str, Any]:
    """Return the state with whole tensors, gathered one at a time. Ranks after the first get them without values."""

    def gathered(value: Any, place: Place) -> Any:
        return whole(value.detach()).to("meta" if group.rank else "cpu") if is_sharded(value) else value

    _require_same_places(state, group)
    result: dict[str, Any] = converted(state, gathered)
    return result


def as_single_file(checkpoint: dict[str, Any], group: HostGroup) -> dict[str, Any]:
    """Return, on the first rank, a checkpoint that needs no process group to be read."""

    def gathered(value: Any, place: Place) -> Any:
        if isinstance(value, OfEachRank):
            return group.gather_on_first(_OCCASION, copy_to_host({"value": value.value})["value"])
        return value

    places = list(_found_in(checkpoint, is_sharded))
    result: dict[str, Any] = converted(whole_on_first(checkpoint, group), gathered)
    return {**result, WERE_SHARDED_KEY: places} if places else result


class _Receipt(NamedTuple):
    """What one rank has written."""

    results: list[WriteResult]
    extents: list[Extent]
    """One for each result."""
    sizes: dict[str, int]


class _Orders(NamedTuple):
    """What the first rank tells the others."""

    folder: Location
    subject: str
    plans: list[SavePlan]


class _Planner(DefaultSavePlanner):
    """Takes a chunk's values from this rank's plain parts, which may be copies."""

    def __init__(self, parts: dict[str, Tensor]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._parts = parts

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._parts[write_item.index.fqn]


class _IndexWriter(FileSystemWriter):
    def storage_meta(self) -> None:
        """torch would note the folder's path, which is a temporary one."""


class ShardedSave:
    """One save of a checkpoint as a folder of shards.

    All ranks make one together. `write` then needs no collective, so it can run on another thread.

    With `copies`, it keeps nothing that training goes on to change.
    """

    _draft: Draft
    _metadata: Metadata

    def __init__(self, checkpoint: dict[str, Any], path: Location, group: HostGroup, *, copies: bool) -> None:
        self._path = path
        self._group = group
        _require_same_places(checkpoint, group)
        head, tensors, own = _take_apart(checkpoint)
        self._forms = {name: {"shape": list(tensor.shape), "dtype": tensor.dtype} for name, tensor in tensors.items()}
        parts = {name: local_part(tensor) for name, tensor in tensors.items()}
        contents = {"head": {} if group.rank else head, "parts": parts, "own": own}
        self._contents = copy_to_host(contents) if copies else contents
        self._orders = self._plan(tensors)

    def write(self) -> None:
        """Write this rank's files. The first rank then waits for the others', and makes them the checkpoint."""
        group = self._group
        subject = self._orders.subject
        if group.rank:
            try:
                with group.mail.working(group.rank):
                    group.mail.post(subject, group.rank, self._write_own_files())
            except Exception as error:
                group.mail.post(subject, group.rank, repr(error))
                raise
            return
        try:
            self._commit([self._write_own_files(), *map(self._receipt_of, range(1, group.size))])
        finally:
            self._draft.discard()

    def _plan(self, tensors: dict[str, Tensor]) -> _Orders:
        """Have torch decide which rank writes a part that several hold."""
        planner = _Planner({})
        planner.set_up_planner({name: tensor for name, tensor in tensors.items() if local_part(tensor).numel()})
        plans = self._group.gather_on_first(_OCCASION, planner.create_local_plan())
        orders = None
        if not self._group.rank:
            plans, self._metadata = planner.create_global_plan(plans)
            self._draft = Draft(self._path)
            plans = FileSystemWriter(".").prepare_global_plan([replace(plan, planner_data=None) for plan in plans])
            orders = _Orders(self._draft.folder, self._draft.name, plans)
        agreed = self._group.broadcast(_OCCASION, orders)
        assert agreed is not None
        return agreed

    def _write_own_files(self) -> _Receipt:
        def fill(folder: Path) -> _Receipt:
            writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
            plan = self._orders.plans[self._group.rank]
            results = writer.write_data(plan, _Planner(self._contents["parts"])).wait()
            places = [result.storage_data for result in results]
            extents = [_extent(folder / place.relative_path, place.offset, place.length) for place in places]
            files = {extent.file for extent in extents}
            if self._contents["own"]:
                files.add(own_file(self._group.rank))
                write_checkpoint(self._contents["own"], folder / own_file(self._group.rank))
            return _Receipt(results, extents, {file: (folder / file).stat().st_size for file in files})

        return self._in_folder(fill)

    def _in_folder(self, fill: Callable[[Path], _Receipt]) -> _Receipt:
        """Have files written into the folder of shards: for a URL, by way of a temporary one."""
        folder = self._orders.folder
        try:
            if isinstance(folder, Path):
                return fill(folder)
            with tempfile.TemporaryDirectory() as staged:
                receipt = fill(Path(staged))
                for file in receipt.sizes:
                    upload(Path(staged, file), str(inside(folder, file)))
            return receipt
        except Exception as error:  # torch and each store's client have errors of their own.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(f"Could not save rank {self._group.rank}'s part of {self._path} ({cause})") from error

    def _receipt_of(self, rank: int) -> _Receipt:
        """Wait for word that the rank has written its files."""
        try:
            answer = self._group.mail.collect(self._orders.subject, rank)
        except (TimeoutError, RuntimeError) as error:
            answer = str(error)
        if not isinstance(answer, _Receipt):
            raise CheckpointError(f"{self._path} was not saved, for lack of rank {rank}'s part: {answer}")
        return answer

    def _commit(self, receipts: list[_Receipt]) -> None:
        """Write the indexes of what all ranks have written, and put the checkpoint in its place."""

        def write_torchs_index(folder: Path) -> _Receipt:
            _IndexWriter(folder).finish(self._metadata, [receipt.results for receipt in receipts])
            size = (folder / TORCHS_INDEX).stat().st_size
            return _Receipt([], [_extent(folder / TORCHS_INDEX, 0, size)], {TORCHS_INDEX: size})

        of_index = self._in_folder(write_torchs_index)
        sizes = {file: size for receipt in (*receipts, of_index) for file, size in receipt.sizes.items()}
        tensors: dict[str, dict[str, Any]] = {name: {**form, "chunks": []} for name, form in self._forms.items()}
        for receipt, plan in zip(receipts, self._orders.plans, strict=True):
            boxes = {item.index: item.tensor_data.chunk for item in plan.items if item.tensor_data}
            for result, extent in zip(receipt.results, receipt.extents, strict=True):
                box = boxes[result.index]
                tensors[result.index.fqn]["chunks"].append((list(box.offsets), list(box.sizes), tuple(extent)))
        index = {
            "format": SHARDED_FORMAT,
            "folder": self._draft.name,
            "ranks": self._group.size,
            "files": sizes,
            "torchs_index": tuple(of_index.extents[0]),
            "tensors": tensors,
        }
        self._draft.commit({**self._contents["head"], INDEX_KEY: index}, sizes)


def _take_apart(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Any]]:
    """Return the head, and by their names in it the sharded tensors and this rank's own values."""
    tensors: dict[str, Tensor] = {}
    own: dict[str, Any] = {}

    def taken_out(value: Any, place: Place) -> Any:
        if not (is_sharded(value) or isinstance(value, OfEachRank)):
            return value
        name = ".".join(map(str, place))
        while name in tensors or name in own:  # A key with a dot in it can spell another place.
            name += "_"
        if is_sharded(value):
            tensors[name] = without_partial_sums(value.detach())
            return {TENSOR_KEY: name}
        own[name] = value.value
        return {OWN_KEY: name}

    return converted(checkpoint, taken_out), tensors, own


def _found_in(state: dict[str, Any], is_wanted: Callable[[Any], bool]) -> dict[Place, Any]:
    """Return the wanted values anywhere in the state, by their places."""
    found = {}

    def note(value: Any, place: Place) -> Any:
        if is_wanted(value):
            found[place] = value
        return value

    converted(state, note)
    return found


def _require_same_places(state: dict[str, Any], group: HostGroup) -> None:
    forms = [(place, value.shape) for place, value in _found_in(state, is_sharded).items()]
    if len(set(group.meet(_OCCASION, zlib.crc32(ascii(forms).encode())))) > 1:
        raise MisconfigurationException(
            "The ranks' checkpoints hold different sharded tensors. A hook that adds or removes one has to do so on "
            "every rank."
        )


def _extent(path: Path, start: int, length: int) -> Extent:
    """Describe a stretch of a file, with its checksum."""
    with path.open("rb") as file:
        file.seek(start)
        return Extent(path.name, start, length, zlib.crc32(file.read(length)))

"""Describes a pass over a loader from the loader's settings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch.utils import data

from conformance.watching.events import Pass
from conformance.watching.runtime.reading import length_of, peek
from conformance.watching.runtime.static import attributes_of, class_name, defining_class, is_a, is_one_of, module_of
from conformance.watching.sensors.engines import Engine

_SOUND_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, data.BatchSampler)


def dataset_of(loader: Any) -> Any:
    """Return what a loader reads. Anything else that can be iterated stands for itself."""
    return peek(loader, "dataset", loader)


def describe(loader: Any, blank: Pass, stated_length: int | None, engines: Sequence[Engine]) -> Pass:
    """Fill in `blank`. `stated_length` is what `len(loader)` has just told the program, if it asked."""
    if not is_a(loader, data.DataLoader):
        length = length_of(loader) if stated_length is None else stated_length
        return replace(blank, name=class_name(loader), length=length)
    dataset = dataset_of(loader)
    described = replace(
        blank,
        name=f"the loader of {class_name(dataset)}",
        length=stated_length,
        size=length_of(dataset),
        batch_size=_batch_size_of(loader),
        workers=peek(loader, "num_workers", 0),
        drops_last=peek(loader, "drop_last") is True,
        is_stream=is_a(dataset, data.IterableDataset),
    )
    if described.is_stream:
        return _of_stream(loader, dataset, described)
    return _of_sampler(loader, dataset, described, engines)


def _batch_size_of(loader: Any) -> int | None:
    size = peek(loader, "batch_size")
    if type(size) is not int:
        size = peek(peek(loader, "batch_sampler"), "batch_size")
    return size if type(size) is int else None


def _of_stream(loader: Any, stream: Any, described: Pass) -> Pass:
    size = described.size
    if size is None and described.length is not None:
        size = peek(loader, "_IterableDataset_len_called")  # Where `len(loader)` has left the stream's answer.
    length = None
    if size is not None:
        length, rest = divmod(size, peek(loader, "batch_size") or 1)
        length += rest > 0 and not described.drops_last
    shuffles = _has_method(stream, "set_epoch") and peek(stream, "shuffle") is True
    return replace(described, size=size, length=length, shuffler=class_name(stream) if shuffles else "")


def _of_sampler(loader: Any, dataset: Any, described: Pass, engines: Sequence[Engine]) -> Pass:
    outermost = peek(loader, "batch_sampler")
    if outermost is None:
        outermost = peek(loader, "sampler")
    length = length_of(outermost)
    replaces = False
    unsound = ""
    lists_indices = False
    epoch_told = None
    shuffler = ""
    says_it_shuffles = False
    shared_by = 1
    for sampler in _samplers(outermost, dataset):
        kind = type(sampler)
        settings = attributes_of(sampler)
        draws_more = kind is data.RandomSampler and (length_of(sampler) or 0) > (described.size or 0)
        replaces |= draws_more or settings.get("replacement") is True or "weights" in settings
        if not is_one_of(kind, *_SOUND_SAMPLERS) and not any(engine.is_sound_sampler(kind) for engine in engines):
            unsound = "the sampler" if module_of(kind) == "builtins" else class_name(sampler)
            lists_indices = module_of(kind) in ("builtins", "numpy", "torch")
        shuffle = settings.get("shuffle", True)
        keeps_order = shuffle is None or (is_one_of(type(shuffle), bool, int) and not shuffle)
        if _has_method(sampler, "set_epoch") and keeps_order:
            shuffler = shuffler if says_it_shuffles else ""  # A wrapper only hands the epoch on.
        elif _has_method(sampler, "set_epoch"):
            says_it_shuffles = "shuffle" in settings
            shuffler = class_name(sampler)
            epoch_told = settings.get("epoch", settings.get("_epoch"))
        if is_a(sampler, data.DistributedSampler):
            shared_by = settings.get("num_replicas", 1)
    order = type(peek(outermost, "sampler", outermost))
    return replace(
        described,
        length=described.length if length is None else length,
        is_in_order=order is data.SequentialSampler,
        is_shuffled=order is data.RandomSampler,
        replaces=replaces,
        sampler=unsound,
        lists_indices=lists_indices,
        shuffler=shuffler,
        epoch_told=epoch_told if type(epoch_told) is int else None,
        shared_by=shared_by,
    )


def _samplers(sampler: Any, dataset: Any, depth: int = 4) -> Iterator[Any]:
    """Yield a sampler and those inside it."""
    yield sampler
    if not depth:
        return
    for name, held in list(attributes_of(sampler).items()):
        if "sampler" in name and _has_method(held, "__iter__"):
            yield from _samplers(held, dataset, depth - 1)
        elif name == "dataset" and held is not dataset:  # Lightning keeps the user's in a stand-in for the dataset.
            for inner in list(attributes_of(held).values()):
                if is_a(inner, data.Sampler):
                    yield from _samplers(inner, dataset, depth - 1)


def _has_method(value: object, name: str) -> bool:
    return defining_class(type(value), name) is not None

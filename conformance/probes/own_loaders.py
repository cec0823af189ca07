"""Loader and sampler classes as users write them. A trainer that builds one again has to keep what it was given."""

from collections.abc import Iterator, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, Sampler

LABEL = "given"
"""The value of each class's own argument."""


class DescendingSampler(Sampler[int]):
    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        return reversed(range(len(self)))


class BatchSamplerWithArguments(BatchSampler):
    """Its order shows whether `descending` was kept."""

    def __init__(self, sampler: Any, size: int, descending: bool = False) -> None:
        super().__init__(sampler, size, drop_last=False)
        self.size = size
        self.descending = descending

    def __iter__(self) -> Iterator[list[int]]:
        return iter(list(super().__iter__())[:: -1 if self.descending else 1])


class WatchedLoader(DataLoader[Any]):
    """Notes each `iter()`, with the value that the loader's own argument has then."""

    dataset: Any
    label: Any = None
    # Lightning 1.7.0 patches constructors in the order of a set, and fails by chance on a chain of inherited ones.
    if not TYPE_CHECKING:
        __init__ = DataLoader.__init__

    def __iter__(self) -> Any:
        self.dataset.note_start(None if self.label is None else "".join(self.label))
        return super().__iter__()


class _OwnNames(WatchedLoader):
    """Its first argument is its own, and it has another name for the dataset."""

    def __init__(self, label: str, samples: Any, **options: Any) -> None:
        super().__init__(options.pop("dataset", samples), **options)
        self.label = label
        self.samples = samples


class _Labelled:
    def __init__(self, *args: Any, label: str = "default", **options: Any) -> None:
        super().__init__(*args, **options)
        self.label = label


class _WithMixin(_Labelled, WatchedLoader):
    """Its constructor is that of a class which is no loader."""


class _WithArray(WatchedLoader):
    """Its argument has a default, and cannot be compared with `==` as a number can."""

    def __init__(self, dataset: Any, label: Any = None, **options: Any) -> None:
        super().__init__(dataset, **options)
        self.label = label


class _WithOwnDefault(WatchedLoader):
    """It changes one of `DataLoader`'s own defaults, and passes the rest on by position."""

    def __init__(self, *args: Any, label: str = "default", drop_last: bool = True, **options: Any) -> None:
        options["drop_last"] = drop_last and "batch_sampler" not in options
        super().__init__(*args, **options)
        self.label = label


class _Nested(_WithArray):
    """A subclass of a subclass, which passes on what it does not know."""

    def __init__(self, dataset: Any, note: str = "", **options: Any) -> None:
        super().__init__(dataset, **options)
        self.note = note


class _Forgetful(WatchedLoader):
    """It keeps an argument under another name, and takes no others, so it cannot be built again from what it holds."""

    def __init__(self, dataset: Any, text: str) -> None:
        super().__init__(dataset)
        self.label = text


class _Closed(WatchedLoader):
    """It takes none of `DataLoader`'s options, so it cannot be built again with another sampler."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)


def build_subclass(kind: bool | str, dataset: Any, options: dict[str, Any]) -> Any:
    """Return a loader of the kind that `Loader.subclass` names."""
    match kind:
        case "mixin":
            return _WithMixin(dataset, label=LABEL, **options)
        case "array":
            return _WithArray(dataset, np.array(list(LABEL)), **options)
        case "fixed":
            return _WithOwnDefault(dataset, label=LABEL, **options)
        case "attribute":
            loader = WatchedLoader(dataset, **options)
            loader.label = LABEL
            return loader
        case "forgetful":
            return _Forgetful(dataset, LABEL)
        case "closed":
            return _Closed(dataset)
        case "no loader":
            return object()
        case "nested":
            return _Nested(dataset, "note", label=LABEL, **options)
    return _OwnNames(LABEL, dataset, **options)

"""The public face of a pass over a loader."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._data.combined import END, CombinedLoader, CombinedPass
from reference_trainer._data.loader_pass import LoaderPass


class DataFetcher:
    """Iterates a loader's batches, pulling `prefetch_batches` ahead so that it can tell which is the last."""

    def __init__(self, prefetch_batches: int = 0) -> None:
        if not isinstance(prefetch_batches, int) or prefetch_batches < 0:
            raise MisconfigurationException(
                f"`prefetch_batches` must be a whole number from 0 up, not {prefetch_batches!r}."
            )
        self.prefetch_batches = prefetch_batches
        self._loader: Any = None
        self._batches: LoaderPass | None = None

    def setup(self, loader: Any) -> None:
        """Choose the loader: any iterable, or a `CombinedLoader`."""
        self._loader = loader
        self._close()

    @property
    def fetched(self) -> int:
        """How many batches have been pulled from the loader in this pass."""
        return 0 if self._batches is None else self._batches.fetched

    @property
    def done(self) -> bool:
        """Whether the pass is known to have no more batches."""
        return self._batches is not None and self._batches.done

    @property
    def loaders(self) -> Any:
        """The loader, or the collection inside a `CombinedLoader`."""
        if self._loader is None:
            raise MisconfigurationException("This `DataFetcher` has no loader. Call `setup(loader)` first.")
        return self._loader.iterables if isinstance(self._loader, CombinedLoader) else self._loader

    @property
    def loader_iters(self) -> list[Iterator[Any]]:
        """The live iterator of each loader."""
        if self._batches is None or (iterator := self._batches.iterator) is None:
            raise MisconfigurationException("`loader_iters` exists only once iteration has started. Call `iter` first.")
        return iterator.iterators if isinstance(iterator, CombinedPass) else [iterator]

    def __iter__(self) -> DataFetcher:
        self.loaders  # noqa: B018 (raises without a loader)
        self._close()
        self._batches = LoaderPass(self._loader, self.prefetch_batches)
        return self

    def __next__(self) -> Any:
        if self._batches is None or self._batches.iterator is None:
            raise MisconfigurationException("This `DataFetcher` has not been started. Call `iter` on it first.")
        if (batch := self._batches.next_or_end()) is END:
            raise StopIteration
        return batch

    def _close(self) -> None:
        if self._batches is not None:
            self._batches.close()


class TrainersFetcher(DataFetcher):
    """What `trainer.data_fetcher` is: a view of a pass that a loop has started."""

    def __init__(self, batches: LoaderPass) -> None:
        self.prefetch_batches = batches.lookahead
        self._loader = batches.loader
        self._batches = batches

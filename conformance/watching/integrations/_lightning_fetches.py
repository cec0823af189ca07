"""Finds Lightning's own fetches, which cover any kind of loader. Releases make them in different places."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from conformance.watching.integrations._hooks import HookedCall
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.reading import peek
from conformance.watching.runtime.spans import Fetching
from conformance.watching.runtime.static import is_a, parts_of
from conformance.watching.sensors.loaders import OpenPass, fetch_row
from conformance.watching.sensors.passes import dataset_of

_TRAINING_ROWS = {ending: f"{fetch_row('train')}_{ending}" for ending in ("iter", "next")}


_Fetched = tuple[Any, int | None] | None
"""A batch with its loader's index, if the trainer says that. `None` at the end of the data."""


class FetchingCall(HookedCall):
    """A call that is told of its trainer's fetches."""

    fetches: "Fetches"

    def note_training_pass(self) -> None:
        """Take note that a pass over the training data begins."""

    def fetch_row(self, loader: Any) -> str:
        return self.fetches.row(loader)


class Fetches:
    """Where one call's fetches stand."""

    def __init__(self, call: FetchingCall, trainer: Any) -> None:
        self.has_run_dry = False
        """Whether the training loader has ended before its length in this pass."""
        self.batches = 0
        self._call = call
        self._trainer = trainer
        self._loader_index = 0
        self._from_this_loader = 0
        self._own_pass: OpenPass | None = None
        """One over a training loader that is no `DataLoader`, so that the sensor cannot see it."""
        self._batches_before_pass: int | None = None

    def row(self, loader: Any) -> str:
        stage = self._call.stage or "train"
        if stage == "train":
            return fetch_row(stage)
        if loader is not None:
            given = getattr(self._trainer, f"{'val' if stage == 'sanity' else stage}_dataloaders", None)
            datasets = map(dataset_of, parts_of(given) or [given])
            own = dataset_of(loader)
            return fetch_row(stage, next((index for index, dataset in enumerate(datasets) if dataset is own), 0))
        lengths = getattr(self._trainer, f"num_{'sanity_val' if stage == 'sanity' else stage}_batches", None) or []
        while self._loader_index < len(lengths) - 1 and self._from_this_loader >= lengths[self._loader_index]:
            self._loader_index += 1
            self._from_this_loader = 0
        return fetch_row(stage, self._loader_index)

    def begin_pass(self) -> None:
        if self._call.stage == "train":
            self.has_run_dry = False
            self._own_pass = None
            self._batches_before_pass = self._call.context.position.batches
            self._call.note_training_pass()
        else:
            self._loader_index = 0
            self._from_this_loader = 0

    def note(self, fetched: _Fetched, stage: str | None) -> None:
        batch, loader_index = fetched or (None, None)
        if fetched is not None:
            self.batches += 1
            if batch is None:
                self._call.cut_short()  # Lightning skips such a batch.
        if stage == "train":
            if fetched is None or self._own_pass is not None or self._batches_before_pass is not None:
                self._note_training_fetch(batch, is_end=fetched is None)
        elif loader_index is None or loader_index == self._loader_index:
            self._from_this_loader += 1
        else:
            self._loader_index = loader_index
            self._from_this_loader = 1

    def _note_training_fetch(self, batch: Any, *, is_end: bool) -> None:
        loaders = self._call.sensors.loaders
        if self._batches_before_pass == self._call.context.position.batches:
            loader = self._trainer.train_dataloader
            loader = peek(loader, "loaders", loader)
            if parts_of(loader) is None and not is_a(loader, DataLoader):
                self._own_pass = loaders.begin(loader, id(self), "train")
        self._batches_before_pass = None
        if is_end and self._trainer.num_training_batches != float("inf"):
            self.has_run_dry = True
        if self._own_pass is None or self._own_pass.is_over:
            return
        if is_end:
            loaders.end(self._own_pass, is_exhausted=True)
        else:
            loaders.pulled(self._own_pass, batch)


_Token = tuple[FetchingCall, str | None, Arguments, Fetching]


@dataclass
class _FetchObserver:
    """Observes one of the trainer's functions that start a pass or fetch a batch."""

    context: Context
    ending: str
    """"iter" or "next"."""
    unpack: Callable[[Any, Arguments], _Fetched] | None = None
    loader_of: Callable[[Any], Any] | None = None
    row: str = ""

    def enter(self, args: Arguments, _: object) -> _Token | None:
        call = self.context.position.call
        if not isinstance(call, FetchingCall) or (call.in_hook and not call.step_stage):
            return None
        if self.ending == "iter":
            call.fetches.begin_pass()
        stage = call.stage
        if self.row:
            row = self.row
        elif stage == "train":
            row = _TRAINING_ROWS[self.ending]
        else:
            row = f"{call.fetches.row(None if self.loader_of is None else self.loader_of(args[0]))}_{self.ending}"
        # A fetch ahead is made inside `iter`, and gets its own row there.
        return call, stage, args, self.context.spans.start_fetch(row)

    def leave(self, token: _Token, result: Any, error: BaseException | None) -> None:
        call, stage, args, fetching = token
        self.context.spans.stop_fetch(fetching)
        if self.unpack is None:
            return
        if error is None:
            call.fetches.note(self.unpack(result, args), stage)
        elif type(error) is StopIteration:
            call.fetches.note(None, stage)


def attach(context: Context, library: ModuleType) -> None:
    def wrap(owner: type, name: str, observer: _FetchObserver) -> None:
        context.patcher.wrap(owner, name, observer.enter, observer.leave)

    combined = getattr(sys.modules.get(f"{library.__name__}.utilities.combined_loader"), "CombinedLoader", None)
    if combined is not None:
        wrap(combined, "__iter__", _FetchObserver(context, "iter"))
        wrap(combined, "__next__", _FetchObserver(context, "next", _without_indices))
        return
    fetching = sys.modules[f"{library.__name__}.utilities.fetching"]
    wrap(fetching.AbstractDataFetcher, "__iter__", _FetchObserver(context, "iter", None, _fetchers_loader))
    wrap(fetching.DataFetcher, "_fetch_next_batch", _FetchObserver(context, "next", _fetchers_batch, _fetchers_loader))


def observed_fetch(context: Context, function: Callable[..., Any], row: str) -> Callable[..., Any]:
    """Return one of the reference trainer's fetches, observed. Its row ends in `_iter` or `_next`."""
    ending = row.rpartition("_")[2]
    observer = _FetchObserver(context, ending, _unless_default if ending == "next" else None, row=row)
    return context.patcher.observed(function, observer.enter, observer.leave)


def _fetchers_loader(fetcher: Any) -> Any:
    return fetcher.dataloader


def _fetchers_batch(_: object, args: Arguments) -> _Fetched:
    return args[0].batches[-1], None


def _without_indices(result: Any, _: object) -> _Fetched:
    if type(result) is tuple and len(result) == 3:
        batch, batch_index, loader_index = result
        if type(batch_index) is type(loader_index) is int:
            return batch, loader_index
    return result, None


def _unless_default(result: Any, args: Arguments) -> _Fetched:
    """Unpack the result of `next(iterator, default)`."""
    return None if len(args) > 1 and result is args[1] else (result, None)

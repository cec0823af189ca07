"""Measures a `DataLoader`'s work where it is done: in a worker, or in the process itself.

Torch offers no hook for this, so each iterator's private copy of `collate_fn` is replaced. The user's loader and
dataset are never touched. A worker's figures travel with its batch, and leave it as it is unpickled.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import count
from operator import attrgetter
from threading import get_ident
from time import perf_counter, sleep
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, ref

from spec.profiling.patches import Patches, SharedPatch, hidden_from_warnings, looking_like
from spec.profiling.places import frame_of, stack_of
from spec.profiling.record import Stall
from spec.profiling.sampler import NOTED_SECONDS, STALL_SECONDS, announce
from spec.profiling.threads import HiddenThread

_COLLATE = "_collate_fn"
_SETTINGS = attrgetter("_dataset", "_num_workers")
"""An iterator's copies of its loader's. The loader's own may be properties of the user's."""
_name_of = vars(type)["__name__"].__get__
"""Returns a class's name, without asking its metaclass."""


class Fetch(NamedTuple):
    """The making of one batch."""

    worker: int | None
    nth_pass: int
    """Counts from 1, and rises only where workers persist."""
    indices: Any
    dataset_seconds: float
    collate_seconds: float
    samples: Any
    """What the meter's `describe` made of them."""
    knows_worker: bool
    """Whether anything in the worker has asked which of the workers it is."""
    stack: tuple[str, ...]
    """Where the worker stood, if the fetch was long."""
    first_fetch: Any = None
    """For a pass's first batch in a worker, what the meter's `before_first_fetch` found."""


class Meter:
    """Stands in for the `collate_fn` of one iterator."""

    def __init__(self, iterator: Any, collate: Callable[[Any], Any]) -> None:
        dataset, workers = _SETTINGS(iterator)
        self.listeners: list[Callable[[Fetch], None]] = []
        self.timers: list[Callable[[float, float, tuple[str, ...]], None]] = []
        """They get only a `Fetch`'s two times and its stack, which takes less of a step's time."""
        self.describe: Callable[[Any, Any], Any] | None = None
        """Is given each batch's indices and samples, where they are made. It has to be picklable."""
        self.before_first_fetch: Callable[[Any], Callable[[], Any]] | None = None
        """Gets the dataset and `collate_fn` in each worker, and returns what to call once the first batch is made."""
        self._after_first_fetch: Callable[[], Any] | None = None
        self.stall_seconds = STALL_SECONDS
        self.in_workers = workers > 0
        owner = f"[{'Workers' if self.in_workers else 'Dataset'}]{_name_of(type(dataset))}"
        is_stream = type.__subclasscheck__(_torch_data().IterableDataset, type(dataset))
        self.rows = (f"{owner}.{'__iter__' if is_stream else '__getitem__'}", f"{owner}.collate")
        self._collate = collate
        self._number = next(_numbers)
        self._fetcher: Callable[[], Any] = type(None)
        self._nth_pass = 0
        self._began = 0.0
        self._indices = None
        self._stack: tuple[str, ...] = ()
        _meters[self._number] = self

    def begin(self, fetcher: Any, indices: Any) -> None:
        if self._fetcher() is not fetcher:
            self._begin_pass(fetcher)
        self._indices = indices
        self._stack = ()
        self._began = perf_counter()

    def _begin_pass(self, fetcher: Any) -> None:
        if self.in_workers and not self._nth_pass:
            HiddenThread(partial(self._look_for_stalls, get_ident()))
        self._fetcher = ref(fetcher)
        self._nth_pass += 1
        if self.before_first_fetch is not None:
            with suppress(Exception):  # A dataset can hold anything.
                self._after_first_fetch = self.before_first_fetch((fetcher.dataset, self._collate))

    def end(self) -> None:
        self._began = 0.0
        self._indices = None  # A dataset's keys can be any objects.

    def __call__(self, samples: Any) -> Any:
        if not self._began:
            return self._collate(samples)
        started = perf_counter()
        in_dataset = started - self._began
        described = None
        if self.describe is not None:
            with suppress(Exception):  # Samples can be anything. One that cannot be described is not compared.
                described = self.describe(self._indices, samples)
            started = perf_counter()
        batch = self._collate(samples)
        in_collate = perf_counter() - started
        worker = _torch_data().get_worker_info() if self.in_workers else None
        if worker is None and not self.listeners:
            for timer in self.timers:
                timer(in_dataset, in_collate, self._stack)
            return batch
        number = worker and object.__getattribute__(worker, "id")
        fetch = Fetch(
            number, self._nth_pass, self._indices, in_dataset, in_collate, described, bool(_asked), self._stack
        )
        if (look := self._after_first_fetch) is not None:
            self._after_first_fetch = None
            with suppress(Exception):
                fetch = fetch._replace(first_fetch=look())
        return _deliver(self._number, fetch, batch) if worker is None else _Parcel(self._number, fetch, batch)

    def _look_for_stalls(self, thread: int) -> None:
        """Keep the stack of a worker's long fetch. The main process's would show only that it waits."""
        announced = False
        while True:
            sleep(NOTED_SECONDS / 4)
            seconds = perf_counter() - (self._began or float("inf"))
            if seconds >= min(NOTED_SECONDS, self.stall_seconds):
                self._stack = stack_of(frame_of(thread))
                if seconds >= self.stall_seconds and not announced:
                    announced = True
                    announce(Stall(self.rows[0], seconds, self._stack))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "listeners": [], "timers": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _PATCH.acquire(None)  # A spawned worker starts from a fresh torch.


class _Parcel:
    def __init__(self, *contents: Any) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._contents


def _deliver(number: int, fetch: Fetch, batch: Any) -> Any:
    if meter := _meters.get(number):
        for timer in meter.timers:
            timer(fetch.dataset_seconds, fetch.collate_seconds, fetch.stack)
        for listener in meter.listeners:
            listener(fetch)
    return batch


Subscriber = Callable[[Any, Any, Callable[[], Meter]], None]
"""Is told of each new iterator, with its loader and a function that gives it a meter."""
_subscribers: list[Subscriber] = []
_meters: WeakValueDictionary[int, Meter] = WeakValueDictionary()
_numbers = count()
_asked: set[str] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_asked.clear)


def subscribe(subscriber: Subscriber) -> None:
    _PATCH.acquire(None)
    _subscribers.append(subscriber)


def unsubscribe(subscriber: Subscriber) -> None:
    _subscribers.remove(subscriber)
    _PATCH.release()


def _leave_out_own_frames(error: BaseException) -> None:
    """Take this module's frames out of the traceback of the exception being handled, which the program may print."""
    own = entry = sys.exc_info()[2]
    while entry is not None and (inner := entry.tb_next) is not None:
        if inner.tb_frame.f_globals is globals():
            entry.tb_next = inner.tb_next
        else:
            entry = inner
    BaseException.with_traceback(error, own and own.tb_next)


def _torch_data() -> Any:
    return sys.modules["torch.utils.data"]


def iterator_class(name: str = "_BaseDataLoaderIter") -> Any:
    return getattr(import_module("torch.utils.data.dataloader"), name)


def _patch_torch(patches: Patches, _: Any) -> None:
    initialize = iterator_class().__init__

    def __init__(iterator: Any, loader: Any) -> None:
        def meter() -> Meter:
            own: Meter = getattr(iterator, _COLLATE)
            own = own if type(own) is Meter else Meter(iterator, own)
            # A parcel is unpickled by this module's name, which a module of the user's may have taken.
            if not own.in_workers or __name__ in sys.modules:
                setattr(iterator, _COLLATE, own)
            return own

        initialize(iterator, loader)
        for subscriber in _subscribers:
            subscriber(iterator, loader, meter)

    def measuring(original: Any) -> Any:
        def fetch(fetcher: Any, possibly_batched_index: Any) -> Any:
            if type(meter := fetcher.collate_fn) is not Meter:
                return original(fetcher, possibly_batched_index)
            meter.begin(fetcher, possibly_batched_index)
            try:
                return original(fetcher, possibly_batched_index)
            except BaseException as error:
                _leave_out_own_frames(error)
                raise
            finally:
                meter.end()

        return looking_like(original, hidden_from_warnings(fetch))

    def __getattribute__(info: Any, name: str) -> Any:
        _asked.update({name} & {"id", "dataset"})
        return object.__getattribute__(info, name)

    patches.set(iterator_class(), "__init__", looking_like(initialize, hidden_from_warnings(__init__)))
    for name in ("_MapDatasetFetcher", "_IterableDatasetFetcher"):
        fetcher = getattr(import_module("torch.utils.data._utils.fetch"), name)
        patches.set(fetcher, "fetch", measuring(fetcher.fetch))
    patches.set(import_module("torch.utils.data._utils.worker").WorkerInfo, "__getattribute__", __getattribute__)


_PATCH = SharedPatch(_patch_torch)

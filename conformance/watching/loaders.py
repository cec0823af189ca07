"""Follows each pass over a loader, and gives its fetches their rows."""

import inspect
from collections import deque
from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from operator import index as as_index
from typing import Any
from weakref import ref

import torch
from torch.utils import data

from conformance.rules import bounded
from conformance.rules.fetching import Pass
from conformance.trace import Kind
from conformance.watching.fingerprints import Describer, first_tensor
from conformance.watching.session import Session, on_any_thread
from conformance.watching.torch_private import RESTART
from spec.profiling import loaders

_SOUND_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, data.BatchSampler)
_MOST_ROWS = 32
_FOLLOWED = "followed_by_watch"


def fetch_row(stage: str, index: int = 0) -> str:
    """The reference trainer's name for a loader's rows, without `_iter` or `_next`."""
    if stage == "train":
        return "[TrainingEpochLoop].train_dataloader"
    return f"[{'Prediction' if stage == 'predict' else 'Evaluation'}EpochLoop].{stage}_dataloader_idx_{index}"


@dataclass
class _Source:
    number: int
    dataset: Callable[[], Any]
    made_at: str = ""
    passes: int = 0
    is_trained: bool = False
    is_evaluated: bool = False


@dataclass(eq=False)
class Followed:
    """A pass, with what the watcher alone needs of it."""

    loader: Pass
    source: _Source
    iterator: Callable[[], Any] = lambda: True
    nth_pass: int = 1
    made: deque[loaders.Fetch] = field(default_factory=lambda: deque(maxlen=4096))
    """Filled by whichever thread receives a worker's batch."""
    is_batched: bool = True
    has_started: bool = False
    rows: int = 0
    """Of its first batch."""
    pulled_at: int = 0


class Loaders:
    def __init__(self, session: Session) -> None:
        self.shape: torch.Size | None = None
        """Of the latest batch's first tensor, until a forward pass has been compared with it."""
        self.is_fetching = False
        self.has_own_pass = False
        """Whether the user's own code, and not a trainer's, has iterated over a loader that may still hold batches."""
        self._session = session
        self._sources: dict[int, _Source] = {}
        self._numbers = count()
        self._named: dict[int, _Source] = {}
        self._open: dict[int, Followed] = {}
        """By the iterator's id."""
        self._latest: Followed | None = None
        self._epochs: dict[object, int] = {}
        """For each optimizer of a plain loop."""
        self._is_undecided = False
        """Whether a backward pass would tell something new about a pass."""
        self._trained_by = 0

    def attach(self) -> None:
        session = self._session
        session.patch(data.DataLoader, "__init__", lambda args, _: args, self._loader_made)
        session.patch(data.DataLoader, "__iter__", self._before_iter, self._after_iter)
        session.patch(loaders.iterator_class(), "__next__", self._before_next, self._after_next)
        session.patch(loaders.iterator_class(), RESTART, lambda args, _: args, self._restarted)
        self._iterator_made = session.ask(on_any_thread(lambda args, _: self._follow(*args)))
        loaders.subscribe(self._iterator_made)

    def detach(self) -> None:
        loaders.unsubscribe(self._iterator_made)

    def begin(self, loader: Any, key: int) -> Followed:
        """A pass over anything that can be iterated. `key` is the id of an object that lasts as long."""
        session = self._session
        self.end_abandoned()
        if key in self._open:
            self.end(self._open[key])
        session.note_ranks()
        session.catch_up()
        source = self._source(getattr(loader, "dataset", loader))
        entry = session.entry
        stage = entry.stage if entry and (self.is_fetching or not entry.in_hook) else None
        when = session.when(source.made_at or session.here())
        described = _describe(loader, Pass(source.number, "", when, stage, is_trained=stage == "train"))
        described.is_dispatched = session.world_size > 1 and _is_in_dispatcher()
        followed = self._open[key] = Followed(described, source)
        self.has_own_pass |= stage is None
        self._is_undecided = True
        if len(self._open) > 64:
            self.end(next(iter(self._open.values())))
        session.emit(Kind.ITER, loader=described)
        return followed

    def pulled(self, followed: Followed, batch: Any) -> None:
        session, loader = self._session, followed.loader
        is_short = False
        if loader.stage is None:
            tensor = first_tensor(batch)
            self.shape = shape = tensor.shape if tensor is not None and not tensor.is_nested else None
            rows = shape[0] if shape else 0
            followed.rows = followed.rows or rows
            is_short, self._is_undecided = rows < followed.rows, self._is_undecided or not loader.is_trained
        loader.pulled += 1
        session.batches += 1
        if loader.pulled == 1:  # The iterator that this one replaces has been let go by now.
            self.end_abandoned()
            if followed.source.is_trained or loader.is_trained:
                session.on_new_pass()
        session.loader, self._latest, followed.pulled_at = loader, followed, session.batches
        if followed.made:
            self._pass_on_samples(followed)
        session.emit(
            Kind.PULL,
            loader=loader,
            when=session.when(),
            is_short=is_short,
            is_empty=batch is None,
            in_step=bool(session.entry and session.entry.in_step),
        )

    def end(self, followed: Followed, *, is_exhausted: bool = False) -> None:
        session, loader = self._session, followed.loader
        if not loader.is_over:
            self._pass_on_samples(followed)
            loader.is_over, loader.is_exhausted = True, is_exhausted
            self._open = {key: each for key, each in self._open.items() if each is not followed}
            session.loader = None if session.loader is loader else session.loader
            session.emit(Kind.PASS_END, loader=loader, when=session.when())

    def end_abandoned(self) -> None:
        for followed in [each for each in self._open.values() if each.iterator() is None]:
            self.end(followed)

    def end_all(self, *, only_trainers: bool = False) -> None:
        for followed in [each for each in self._open.values() if each.loader.stage or not only_trainers]:
            self.end(followed)

    def begin_entry_point(self) -> None:
        self.end_abandoned()
        self.has_own_pass = any(each.loader.stage is None for each in self._open.values())

    def note_training(self, optimizer: int | None = None) -> None:
        """A backward pass has run: the latest batch was for training, and so were those fetched along with it."""
        if not self._is_undecided:
            return
        optimizer = self._trained_by = self._trained_by if optimizer is None else optimizer
        self._is_undecided = False
        session, passes = self._session, [each.loader for each in self._open.values()]
        for followed in self._open.values():
            loader = followed.loader
            is_along = session.batches - followed.pulled_at < 4 and not loader.is_complete and loader.pulled
            if loader.stage is None and not loader.is_trained and (followed is self._latest or is_along):
                if session.entry is None:
                    if not any(each.is_trained and not each.is_complete for each in passes):
                        session.epoch = self._epochs[optimizer] = self._epochs.get(optimizer, -1) + 1
                        bounded(self._epochs)
                    loader.when = session.when(loader.when.place)
                loader.is_trained = followed.source.is_trained = True
                loader.is_dropped_at_once = loader.pulled == 1 and followed.iterator() is None
                followed.source.passes += 1
            if loader.is_trained and loader.trained_by is None:
                loader.trained_by = optimizer

    def _source(self, dataset: Any) -> _Source:
        source = self._sources.get(id(dataset))
        if source is None or (source.dataset() is not dataset and source.dataset() is not True):
            try:
                handle: Callable[[], Any] = ref(dataset)
            except TypeError:  # A list, for one. Keeping it alive could keep a whole data set in memory.
                handle = True.__bool__
            source = self._sources[id(dataset)] = _Source(next(self._numbers), handle)
            bounded(self._sources, 256)
        return source

    def _loader_made(self, args: Any, _: Any, error: BaseException | None) -> None:
        if error is None:
            source = self._source(args[0].dataset)
            source.made_at = source.made_at or self._session.here()

    def _follow(self, iterator: Any, loader: Any, make_meter: Callable[[], loaders.Meter]) -> None:
        session = self._session
        if data.get_worker_info() is not None:
            return
        meter = make_meter()
        session.recorder.listen_to(meter)
        if not session.is_watched_thread():
            return
        followed = self.begin(loader, id(iterator))
        followed.iterator, followed.is_batched = ref(iterator), loader.batch_sampler is not None
        facts, is_early = followed.loader, followed.source.passes < 2
        compares = session.world_size > 1 or (facts.is_stream and (facts.workers > 1 or bool(facts.shuffler)))
        is_wanted = compares and (is_early or facts.is_stream)
        meter.describe = Describer(is_stream=facts.is_stream, is_batched=followed.is_batched, is_wanted=is_wanted)
        if is_wanted or facts.sampler or facts.shuffler:
            meter.listeners.append(followed.made.append)
        else:
            meter.describe = None
        if loader.persistent_workers:
            vars(iterator)[_FOLLOWED] = followed

    def _restarted(self, args: Any, *_: object) -> None:
        iterator, loader = args[:2]
        earlier = vars(iterator).get(_FOLLOWED)
        if earlier is not None and not earlier.has_started:
            earlier.has_started = True  # A new iterator starts its first pass in the same way.
        elif earlier is not None:
            followed = vars(iterator)[_FOLLOWED] = self.begin(loader, id(iterator))
            followed.iterator, followed.is_batched = earlier.iterator, earlier.is_batched
            followed.made, followed.nth_pass = earlier.made, earlier.nth_pass + 1
            followed.has_started = True

    def _pass_on_samples(self, followed: Followed) -> None:
        while followed.made:
            fetch = followed.made.popleft()
            if fetch.nth_pass == followed.nth_pass and fetch.samples is not None:
                indices: list[int] = []
                if not followed.loader.is_stream:
                    with suppress(TypeError):  # A dataset's keys can be anything.
                        indices = list(map(as_index, fetch.indices if followed.is_batched else [fetch.indices]))
                self._session.emit(
                    Kind.BATCH_MADE,
                    loader=followed.loader,
                    worker=fetch.worker if followed.loader.is_stream else None,
                    indices=indices,
                    samples=fetch.samples[0] if followed.loader.is_stream else len(indices),
                    fingerprints=fetch.samples[1],
                    labels=fetch.samples[2],
                    knows_worker=fetch.knows_worker,
                )

    def start_fetch(self, row: str) -> tuple[str, bool]:
        session = self._session
        token = session.start(row), session.is_busy
        self.is_fetching = session.is_busy = True
        return token

    def stop_fetch(self, token: tuple[str, bool]) -> None:
        self.is_fetching, self._session.is_busy = False, token[1]
        self._session.stop(token[0])

    def _start_own_fetch(self, loader: Any, source: _Source, followed: Followed | None, ending: str) -> Any:
        """A fetch that no trainer has put in a span."""
        session, entry = self._session, self._session.entry
        if self.is_fetching or session.is_busy or (entry and entry.in_hook) or data.get_worker_info() is not None:
            return ()
        row = entry and entry.fetch_row(loader)
        if row is None:
            is_trained = followed is not None and followed.loader.is_trained
            # A pass with many batches and no backward pass is evaluation, with or without `no_grad`.
            evaluates = not is_trained and (
                not torch.is_grad_enabled() or bool(followed and followed.loader.pulled > 8)
            )
            session.set_evaluating(evaluates)
            row = fetch_row("train") if is_trained else self._undecided_row(source, ending, evaluates)
        return self.start_fetch(f"{row}_{ending}")

    def _undecided_row(self, source: _Source, ending: str, evaluates: bool) -> str:
        """A first fetch comes before anything shows what its batch is for, so the row gets its name later."""
        if len(self._named) < _MOST_ROWS:
            self._named.setdefault(source.number, source)
        source.is_evaluated |= evaluates
        named = self._named.get(source.number) or self._named[max(self._named)]

        def final_name() -> str:
            earlier = [each for each in list(self._named.values()) if each.number < named.number]
            index = sum(each.is_evaluated or not each.is_trained for each in earlier)
            return f"{fetch_row('train' if named.is_trained and not evaluates else 'val', index)}_{ending}"

        row = f"[Loop].{'evaluation' if evaluates else 'undecided'}_{named.number}"
        self._session.names.setdefault(f"{row}_{ending}", final_name)
        return row

    def _before_iter(self, args: Any, _: Any) -> Any:
        return self._start_own_fetch(args[0], self._source(args[0].dataset), None, "iter") or None

    def _after_iter(self, token: Any, *_: object) -> None:
        self.stop_fetch(token)

    def _before_next(self, args: Any, _: Any) -> Any:
        followed = self._open.get(id(args[0]))
        if followed is None or followed.iterator() is not args[0]:
            return None
        if self.is_fetching:
            return followed, ()
        return followed, self._start_own_fetch(followed.source.dataset(), followed.source, followed, "next")

    def _after_next(self, token: Any, batch: Any, error: BaseException | None) -> None:
        followed, span = token
        if span:
            self.stop_fetch(span)
        if error is None:
            self.pulled(followed, batch)
        elif isinstance(error, StopIteration):
            self.end(followed, is_exhausted=True)
            self._session.set_evaluating(False)


def _is_in_dispatcher() -> bool:
    """Accelerate's, on the first rank."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_qualname != "DataLoaderDispatcher.__iter__":
        frame = frame.f_back
    return frame is not None


def _length(value: Any) -> int | None:
    with suppress(TypeError, NotImplementedError, ValueError):
        return len(value) if isinstance(value, Sized) else None
    return None


def _describe(loader: Any, blank: Pass) -> Pass:
    if not isinstance(loader, data.DataLoader):
        return replace(blank, name=type(loader).__name__, length=_length(loader))
    dataset: Any = loader.dataset
    size, batch = _length(dataset), loader.batch_size or 1
    facts = replace(blank, name=f"the loader of {type(dataset).__name__}", size=size, workers=loader.num_workers)
    facts.drops_last, facts.is_stream = loader.drop_last, isinstance(dataset, data.IterableDataset)
    if facts.is_stream:  # `len(loader)` would turn on a warning of torch's.
        facts.length = None if size is None else size // batch if loader.drop_last else -(-size // batch)
        shuffles = hasattr(dataset, "set_epoch") and getattr(dataset, "shuffle", None) is True
        return replace(facts, shuffler=type(dataset).__name__ * shuffles)
    outermost = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    facts.length = _length(outermost)
    facts.is_in_order = type(getattr(outermost, "sampler", outermost)) is data.SequentialSampler
    for sampler in _samplers(outermost, dataset):
        name, settings = type(sampler).__name__, getattr(sampler, "__dict__", {})
        draws_more = type(sampler) is data.RandomSampler and len(sampler) > (size or 0)
        facts.replaces |= draws_more or settings.get("replacement") is True or "weights" in settings
        if type(sampler) not in _SOUND_SAMPLERS and not type(sampler).__module__.startswith("accelerate"):
            facts.sampler = name if hasattr(sampler, "__dict__") else "the sampler"
        if hasattr(sampler, "set_epoch") and settings.get("shuffle", True):
            facts.shuffler = name
        if isinstance(sampler, data.DistributedSampler):
            facts.shared_by = sampler.num_replicas
    return facts


def _samplers(sampler: Any, dataset: Any, depth: int = 4) -> list[Any]:
    """A sampler and those inside it. Lightning keeps the user's in a stand-in for the dataset."""
    held = list(getattr(sampler, "__dict__", {}).items()) if depth else []
    inner = [each for name, each in held if "sampler" in name and hasattr(each, "__iter__")]
    for name, each in held:
        if name == "dataset" and each is not dataset:
            inner += [one for one in getattr(each, "__dict__", {}).values() if isinstance(one, data.Sampler)]
    return [sampler, *(found for each in inner for found in _samplers(each, dataset, depth - 1))]

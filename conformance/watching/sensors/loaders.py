"""Follows each pass over a loader, and gives its fetches their rows."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Any
from weakref import ref

import torch
from torch.utils import data

from conformance.watching.bounds import forget_oldest
from conformance.watching.events import BatchMade, BatchSplit, BatchUse, Draw, Pass, PassEnd, PassStart, Pull, When
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.places import here
from conformance.watching.runtime.reading import peek
from conformance.watching.runtime.spans import Fetching
from conformance.watching.runtime.tensors import first_tensor, shape_of
from conformance.watching.runtime.torch_private import DRAW, RESTART
from conformance.watching.sensors.engines import Engine
from conformance.watching.sensors.fingerprints import Describer, Description, indices_of
from conformance.watching.sensors.listener import Listener
from conformance.watching.sensors.passes import dataset_of, describe
from spec.profiling import loaders as metering

_MOST_ROWS = 32
_MOST_OPEN = 64
_MOST_SOURCES = 256
_ALONG = 4
"""A batch that was pulled fewer than so many batches ago is trained on together with the latest."""
_EVALUATES_AFTER = 8
"""A pass with more batches than this and no backward pass is evaluation, with or without `no_grad`."""

batch_use = lru_cache(maxsize=256)(BatchUse)
"""Makes that event. A run repeats a few of them at every step."""


def fetch_row(stage: str, index: int = 0) -> str:
    """Return the reference trainer's name for a loader's rows, without `_iter` or `_next`."""
    if stage == "train":
        return "[TrainingEpochLoop].train_dataloader"
    loop = "PredictionEpochLoop" if stage == "predict" else "EvaluationEpochLoop"
    return f"[{loop}].{stage}_dataloader_idx_{index}"


_TRAINING_FETCH = f"{fetch_row('train')}_next"


@dataclass
class _Source:
    """A dataset, across passes."""

    number: int
    dataset: Callable[[], Any] | None
    """`None` for one that takes no weak reference, such as a list."""
    made_at: str = ""
    passes: int = 0
    trained_passes: int = 0
    is_evaluated: bool = False
    stated_length: tuple[int, int] | None = None
    """A loader's id and its length, if the program has asked for that since the last pass began."""


@dataclass(eq=False, slots=True)
class OpenPass:
    """A pass, as far as it has come."""

    loader: Pass
    source: _Source
    key: int
    began: When
    is_trained: bool
    iterator: Callable[[], Any] | None = None
    is_batched: bool = True
    made: deque[metering.Fetch] = field(default_factory=lambda: deque(maxlen=4096))
    """Filled by whichever thread receives a worker's batch."""
    nth_pass: int = 1
    """It rises only where workers persist."""
    pulled: int = 0
    pulled_at: int = 0
    first_rows: int = 0
    trained_by: int | None = None
    has_led_training: bool = False
    """Whether a batch of its own was the latest at some training, and not only fetched along with another's."""
    is_dropped_at_once: bool = False
    is_over: bool = False
    is_listened_to: bool = True
    usual_pull: Pull = field(init=False)

    def __post_init__(self) -> None:
        self.usual_pull = Pull(self.loader)

    @property
    def is_abandoned(self) -> bool:
        return self.iterator is not None and self.iterator() is None

    @property
    def has_more(self) -> bool:
        return self.pulled != self.loader.length


class LoaderSensor:
    def __init__(self, context: Context, engines: Sequence[Engine]) -> None:
        self.listener = Listener()
        self.current: OpenPass | None = None
        """The pass that gave the latest batch, while it lasts."""
        self.has_own_pass = False
        """Whether the user's own code, and not a trainer's, has iterated over a loader that may still hold batches."""
        self._context = context
        self._spans = context.spans
        self._engines = engines
        self._numbers = count()
        self._sources: dict[int, _Source] = {}
        self._named: dict[int, _Source] = {}
        self._open: dict[int, OpenPass] = {}
        """By the iterator's id, like the next."""
        self._persistent: dict[int, OpenPass] = {}
        self._latest: OpenPass | None = None
        self._outer: list[OpenPass | None] = []
        self._shape: torch.Size | None = None
        """Of the latest batch's first tensor, until a forward pass has been compared with it."""
        self._epochs: dict[int, int] = {}
        """For each updater of a plain loop."""
        self.is_undecided = False
        """Whether a backward pass would tell something new about a pass."""
        self._trained_by = 0
        self._sees_draws = False
        self._on_new_epoch: list[Callable[[], None]] = []

    @property
    def current_pass(self) -> Pass | None:
        return self.current.loader if self.current else None

    def attach(self) -> None:
        patcher = self._context.patcher
        iterator = metering.iterator_class()
        patcher.wrap(data.DataLoader, "__init__", lambda args, _: args, self._loader_made)
        patcher.wrap(data.DataLoader, "__len__", lambda args, _: args, self._length_stated)
        patcher.wrap(data.DataLoader, "__iter__", self._before_iter, self._spans.stop_fetch)
        patcher.wrap(iterator, "__next__", self._before_next, self._after_next)
        patcher.wrap(iterator, RESTART, self._restart)
        subscriber = patcher.callback(lambda args, _: self._follow(*args), on_any_thread=True)
        metering.subscribe(subscriber)
        patcher.on_undo(lambda: metering.unsubscribe(subscriber))

    def on_new_epoch(self, act: Callable[[], None]) -> None:
        """Have `act` called at the first batch of each pass that is known to train."""
        self._on_new_epoch.append(act)

    # A pass's life. An integration calls these for loaders that are no `DataLoader`.

    def begin(self, loader: Any, key: int, stage: str | None = None) -> OpenPass:
        """Begin a pass over anything that can be iterated. `key` is the id of an object that lasts as long."""
        position = self._context.position
        self.end_abandoned()
        if key in self._open:
            self.end(self._open[key])
        position.ask_process_group()
        position.ask_trainer()
        source = self._source(dataset_of(loader))
        call = position.call
        if stage is None and call is not None and (self._spans.is_fetching or not call.in_hook):
            stage = call.stage
        is_dispatched = position.world_size > 1 and any(engine.is_fetching_for_all_ranks() for engine in self._engines)
        blank = Pass(source.number, "", position.when(source.made_at or here()), stage, is_dispatched=is_dispatched)
        asked_of, length = source.stated_length or (0, None)
        source.stated_length = None  # The dataset may have another length by the next pass.
        described = describe(loader, blank, length if asked_of == id(loader) else None, self._engines)
        opened = self._open[key] = OpenPass(described, source, key, blank.when, is_trained=stage == "train")
        self.has_own_pass |= stage is None
        self.is_undecided = True
        if len(self._open) > _MOST_OPEN:
            self.end(next(iter(self._open.values())))
        source.passes += 1
        self._context.emit(PassStart(described))
        self.listener.pass_begun(opened, loader)
        return opened

    def pulled(self, opened: OpenPass, batch: Any) -> None:
        position = self._context.position
        is_short = False
        if opened.loader.stage is None:
            tensor = first_tensor(batch)
            self._shape = None if tensor is None else shape_of(tensor)
            rows = self._shape[0] if self._shape else 0
            opened.first_rows = opened.first_rows or rows
            is_short = rows < opened.first_rows
            self.is_undecided |= not opened.is_trained
        position.count_batch()
        opened.pulled += 1
        opened.pulled_at = position.batches
        if opened.pulled == 1:
            self.end_abandoned()  # The iterator that this one replaces has been let go by now.
            if opened.is_trained or opened.source.trained_passes:
                for act in self._on_new_epoch:
                    act()
        self.current = self._latest = opened
        if opened.is_listened_to:
            opened.is_listened_to = self.listener.batch_pulled(opened, batch)
        if opened.made:
            self._pass_on_samples(opened)
        in_step = position.call is not None and position.call.step_stage is not None
        if is_short or batch is None or in_step:
            self._context.emit(Pull(opened.loader, is_short, batch is None, in_step))
        else:
            self._context.emit(opened.usual_pull)

    def end(self, opened: OpenPass, *, is_exhausted: bool = False) -> None:
        if opened.is_over:
            return
        self._pass_on_samples(opened)
        opened.is_over = True
        del self._open[opened.key]
        if self.current is opened:
            self.current = None
        self.listener.pass_ended(opened)
        event = PassEnd(
            opened.loader,
            pulled=opened.pulled,
            is_exhausted=is_exhausted,
            is_trained=opened.is_trained,
            trained_by=opened.trained_by,
            is_dropped_at_once=opened.is_dropped_at_once,
            began=opened.began,
            when=self._context.position.when(),
        )
        self._context.emit(event)

    def end_abandoned(self) -> None:
        for opened in [opened for opened in self._open.values() if opened.is_abandoned]:
            self.end(opened)

    def finish(self) -> None:
        for opened in list(self._open.values()):
            self.end(opened)

    def enter_call(self) -> None:
        """Set the current pass aside for the length of a trainer's call."""
        self.end_abandoned()
        self.has_own_pass = any(opened.loader.stage is None for opened in self._open.values())
        self._outer.append(self.current)
        self.current = None

    def leave_call(self) -> None:
        outer = self._outer.pop()
        self.current = None if outer is None or outer.is_over else outer
        if not self._outer:
            for opened in [opened for opened in self._open.values() if opened.loader.stage]:
                self.end(opened)

    # What is done with the batches.

    def note_use(self, user: str, *, trains: bool = True, inputs: Any = None) -> None:
        """Say that a plain loop has done something with a batch. `inputs` are those of a forward pass."""
        is_one_batch = True
        if inputs is not None and self._shape is not None:
            tensor = first_tensor(inputs)
            shape = self._shape if tensor is None else shape_of(tensor)
            is_one_batch = shape == self._shape or _is_one_batch(shape, self._shape)
            ranks = self._context.position.world_size
            if ranks > 1 and shape != self._shape and _is_a_share(shape, self._shape, ranks):
                self._context.emit(BatchSplit())
            self._shape = None
        self._context.emit(batch_use(user, None, trains, is_one_batch))

    def note_training(self, updater: int | None = None) -> None:
        """Say that the latest batch was for training. So were those that were fetched along with it."""
        if not self.is_undecided:
            return
        self.is_undecided = False
        if updater is not None:
            self._trained_by = updater
        batches = self._context.position.batches
        for opened in self._open.values():
            opened.has_led_training |= opened is self._latest
            is_along = opened.pulled and opened.has_more and batches - opened.pulled_at < _ALONG
            if opened.loader.stage is None and not opened.is_trained and (opened is self._latest or is_along):
                self._mark_as_trained(opened)
            if opened.is_trained and opened.trained_by is None:
                opened.trained_by = self._trained_by

    def _mark_as_trained(self, opened: OpenPass) -> None:
        position = self._context.position
        if position.call is None:
            if not any(other.is_trained and other.has_more for other in self._open.values()):
                epoch = self._epochs[self._trained_by] = self._epochs.get(self._trained_by, -1) + 1
                forget_oldest(self._epochs)
                position.begin_epoch(epoch)
            opened.began = position.when(opened.began.place)
        opened.is_trained = True
        opened.is_dropped_at_once = opened.pulled == 1 and opened.is_abandoned
        opened.source.trained_passes += 1

    # Torch's loaders.

    def _source(self, dataset: Any) -> _Source:
        source = self._sources.get(id(dataset))
        if source is None or (source.dataset is not None and source.dataset() is not dataset):
            try:
                handle = ref(dataset)
            except TypeError:
                handle = None
            if first_tensor(dataset, depth=0) is not None:  # Torch cannot swap a tensor that has a weak reference.
                handle = None
            source = self._sources[id(dataset)] = _Source(next(self._numbers), handle)
            forget_oldest(self._sources, _MOST_SOURCES)
        return source

    def _loader_made(self, args: Arguments, _: object, error: BaseException | None) -> None:
        if error is None:
            source = self._source(dataset_of(args[0]))
            source.made_at = source.made_at or here()

    def _length_stated(self, args: Arguments, length: Any, error: BaseException | None) -> None:
        if error is None and type(length) is int:
            self._source(dataset_of(args[0])).stated_length = id(args[0]), length

    def _follow(self, iterator: Any, loader: Any, make_meter: Callable[[], metering.Meter]) -> None:
        context = self._context
        if data.get_worker_info() is not None:
            return
        meter = make_meter()
        context.spans.recorder.listen_to(meter)
        if not context.guard.is_watched_thread():
            return
        opened = self.begin(loader, id(iterator))
        opened.iterator = ref(iterator)
        opened.is_batched = peek(loader, "batch_sampler") is not None
        facts = opened.loader
        has_ranks = context.position.world_size > 1
        if facts.is_stream:
            is_compared = has_ranks or facts.workers > 1 or bool(facts.shuffler)
        else:
            is_compared = has_ranks and opened.source.trained_passes < 2
        if is_compared:
            meter.describe = Describer(is_stream=facts.is_stream, is_batched=opened.is_batched)
            meter.listeners.append(opened.made.append)
        self.listener.pass_metered(opened, meter)
        if (facts.sampler or facts.shuffler) and not self._sees_draws:  # Most programs need not pay for this.
            self._sees_draws = True
            context.patcher.wrap(metering.iterator_class(), DRAW, self._before_draw, self._after_draw)
        if peek(loader, "persistent_workers"):
            self._persistent[id(iterator)] = opened
            forget_oldest(self._persistent, _MOST_OPEN)

    def _restart(self, args: Arguments, kwargs: dict[str, Any]) -> None:
        iterator, loader, *rest = args
        earlier = self._persistent.get(id(iterator))
        is_first_pass = rest[0] if rest else kwargs.get("first_iter")
        if earlier is None or earlier.is_abandoned or is_first_pass:
            return
        opened = self._persistent[id(iterator)] = self.begin(loader, id(iterator))
        opened.iterator = earlier.iterator
        opened.is_batched = earlier.is_batched
        opened.made = earlier.made
        opened.nth_pass = earlier.nth_pass + 1

    def _before_draw(self, args: Arguments, _: object) -> OpenPass | None:
        opened = self._open.get(id(args[0]))
        if opened is None or opened.loader.is_stream or not (opened.loader.sampler or opened.loader.shuffler):
            return None
        return None if opened.is_abandoned else opened

    def _after_draw(self, opened: OpenPass, drawn: Any, error: BaseException | None) -> None:
        if error is None and (indices := indices_of(drawn, is_batched=opened.is_batched)):
            self._context.emit(Draw(opened.loader, indices))

    def _pass_on_samples(self, opened: OpenPass) -> None:
        while opened.made:
            fetch = opened.made.popleft()
            if fetch.nth_pass == opened.nth_pass and fetch.samples is not None:
                made = Description(*fetch.samples)
                self._context.emit(BatchMade(opened.loader, fetch.worker or 0, *made, fetch.knows_worker))

    def _before_iter(self, args: Arguments, _: object) -> Fetching | None:
        if data.get_worker_info() is not None:
            return None
        return self._start_own_fetch(args[0], self._source(dataset_of(args[0])), None, "iter")

    def _before_next(self, args: Arguments, _: object) -> tuple[OpenPass, Fetching | None] | None:
        opened = self._open.get(id(args[0]))
        if opened is None or opened.iterator is None or opened.iterator() is not args[0]:
            return None
        if self._spans.is_fetching:
            return opened, None
        dataset = opened.source.dataset() if opened.source.dataset else opened.source
        return opened, self._start_own_fetch(dataset, opened.source, opened, "next")

    def _after_next(self, token: tuple[OpenPass, Fetching | None], batch: Any, error: BaseException | None) -> None:
        opened, fetching = token
        if fetching is not None:
            self._spans.stop_fetch(fetching)
        if error is None:
            self.pulled(opened, batch)
        elif type(error) is StopIteration:
            self.end(opened, is_exhausted=True)
            self._spans.set_evaluating(False)

    # The fetches' spans.

    def _start_own_fetch(self, loader: Any, source: _Source, opened: OpenPass | None, ending: str) -> Fetching | None:
        """Begin a fetch that no trainer has put in a span."""
        spans = self._spans
        call = self._context.position.call
        if spans.is_fetching or spans.is_busy or (call and call.in_hook):
            return None
        row = call.fetch_row(loader) if call else None
        if row is None and opened is not None and opened.is_trained:
            spans.set_evaluating(False)
            return spans.start_fetch(_TRAINING_FETCH)
        if row is None:
            evaluates = not torch.is_grad_enabled() or (opened is not None and opened.pulled > _EVALUATES_AFTER)
            spans.set_evaluating(evaluates)
            row = self._undecided_row(source, ending, evaluates=evaluates)
        return spans.start_fetch(f"{row}_{ending}")

    def _undecided_row(self, source: _Source, ending: str, *, evaluates: bool) -> str:
        """Return a row that gets its name later, since a fetch comes before anything shows what its batch is for."""
        if len(self._named) < _MOST_ROWS:
            self._named.setdefault(source.number, source)
        source.is_evaluated |= evaluates
        named = self._named.get(source.number) or self._named[max(self._named)]

        def final_name() -> str:
            if named.trained_passes and not evaluates:
                return f"{fetch_row('train')}_{ending}"
            earlier = [other for other in list(self._named.values()) if other.number < named.number]
            index = sum(other.is_evaluated or not other.trained_passes for other in earlier)
            return f"{fetch_row('val', index)}_{ending}"

        row = f"[Loop].{'evaluation' if evaluates else 'undecided'}_{named.number}"
        self._spans.name_later(f"{row}_{ending}", final_name)
        return row


def _is_one_batch(given: torch.Size | None, batch: torch.Size) -> bool:
    """Return False if batches have been joined or cut up, which makes their number no guide."""
    if given is None or given[:1] != batch[:1]:
        return False
    return batch[:1] != (1,) or given.numel() <= batch.numel()


def _is_a_share(given: torch.Size | None, batch: torch.Size, ranks: int) -> bool:
    """Return whether one axis is divided by the number of ranks. A language model's is first shortened by one."""
    if given is None or len(given) != len(batch):
        return False
    cut = [(part, whole) for part, whole in zip(given, batch, strict=True) if part != whole]
    return len(cut) == 1 and cut[0][1] - cut[0][0] * ranks in (0, 1)

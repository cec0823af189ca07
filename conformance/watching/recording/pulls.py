"""Follows the batches that loaders give, until a forward pass shows which of them it trains on."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils import data

from conformance.watching.bounds import forget_oldest
from conformance.watching.recording.digests import Contents, contents_of
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.patching import Patcher
from conformance.watching.runtime.static import attributes_of, class_name, is_a
from conformance.watching.runtime.torch_private import DRAW, RESTART
from conformance.watching.sensors.fingerprints import indices_of
from spec.profiling.loaders import iterator_class

_MOST_WAITING = 256
"""A trainer may fetch a whole accumulation window ahead."""


@dataclass(eq=False)
class RecordedPass:
    """One pass over a loader."""

    number: int
    loader: str
    """It is the same in another run of the program."""
    samples: int | None
    """How many the dataset has, behind any `Subset`."""
    batch_size: int | None
    has_workers: bool
    has_lasting_workers: bool
    is_batched: bool
    subsets: list[Any]
    """The indices of each `Subset`, from the outermost inwards."""
    drawn: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """By the number under which the iterator waits for the batch."""
    has_drawn: bool = False
    is_exhausted: bool = False


@dataclass(eq=False)
class Pulled:
    """A batch, as it left a loader."""

    number: int
    """How many came before it, from any loader."""
    source: RecordedPass
    indices: tuple[int, ...]
    contents: Contents
    given: Contents
    """What the program got. It is `contents`, unless a rehearsal has put another batch in its place."""
    had_grad: bool
    has_met_no_grad: bool = False
    """Whether a model was called without gradients while it was the latest."""

    @property
    def was_for_evaluation(self) -> bool:
        return not self.had_grad or (self.has_met_no_grad and self.source.is_exhausted)


class Pulls:
    """Follows the batches that loaders give.

    `before_drawing` is told a name for each moment at which a loader may draw its order or its workers' seeds.
    """

    def __init__(self, before_drawing: Callable[[str], None], count_samples: Callable[[Any], int | None]) -> None:
        self.latest: Pulled | None = None
        self._before_drawing = before_drawing
        self._count_samples = count_samples
        self._passes: WeakKeyDictionary[Any, RecordedPass] = WeakKeyDictionary()
        self._numbers = count()
        self._waiting: deque[Pulled] = deque(maxlen=_MOST_WAITING)
        self._fresh: dict[str, Pulled] = {}
        """For each loader, its latest batch since the last `take`."""

    def attach(self, patcher: Patcher) -> None:
        iterator = iterator_class()
        patcher.wrap(iterator, "__init__", self._begin_pass, on_any_thread=True)
        patcher.wrap(iterator, RESTART, self._restart, on_any_thread=True)
        patcher.wrap(iterator, DRAW, self._before_draw, self._after_draw, on_any_thread=True)
        patcher.wrap(iterator, "__next__", lambda args, _: args, self._after_next)

    def find(self, inputs: Contents) -> list[Pulled]:
        """Return the batches behind a model's inputs, the one that it was given first.

        That is the one with the same tensors. If the program has changed them on the way, it is the latest.
        """
        fresh = [pulled for pulled in self._fresh.values() if pulled.had_grad and not pulled.source.is_exhausted]
        unused = [pulled for pulled in reversed(self._waiting) if not pulled.was_for_evaluation]
        shared = {pulled: len(pulled.given.parts & inputs.parts) for pulled in unused}
        best = max(shared, key=shared.__getitem__, default=None)
        if best is None or not shared[best]:
            return fresh[::-1]
        return [best, *(pulled for pulled in fresh if pulled.source.loader != best.source.loader)]

    def take(self, used: list[Pulled]) -> None:
        """Note that these batches have been trained on."""
        for pulled in used:
            if pulled in self._waiting:
                self._waiting.remove(pulled)
            if self._fresh.get(pulled.source.loader) is pulled:
                del self._fresh[pulled.source.loader]

    def _begin_pass(self, args: Arguments, _: object) -> None:
        if data.get_worker_info() is not None:
            return
        iterator, loader = args[:2]
        settings = attributes_of(loader)
        dataset = settings.get("dataset")
        subsets = []
        while is_a(dataset, data.Subset):
            subsets.append(attributes_of(dataset).get("indices"))
            dataset = attributes_of(dataset).get("dataset")
        batch_size = settings.get("batch_size")
        has_workers = settings.get("num_workers", 0) != 0
        begun = self._passes[iterator] = RecordedPass(
            number=next(self._numbers),
            loader=class_name(dataset),
            samples=self._count_samples(dataset),
            batch_size=batch_size if type(batch_size) is int else None,
            has_workers=has_workers,
            has_lasting_workers=has_workers and settings.get("persistent_workers") is True,
            is_batched=settings.get("batch_sampler") is not None,
            subsets=subsets,
        )
        if begun.samples is not None:
            begun.loader += f" of {begun.samples}"
        self._before_drawing(f"{begun.loader} begins")

    def _restart(self, args: Arguments, kwargs: dict[str, Any]) -> None:
        """Begin another pass on an iterator whose workers persist."""
        earlier = self._passes.get(args[0])
        if earlier is not None and earlier.has_drawn:
            self._begin_pass(args, kwargs)

    def _before_draw(self, args: Arguments, _: object) -> tuple[RecordedPass, int] | None:
        current = self._passes.get(args[0])
        if current is None:
            return None
        if not current.has_drawn:
            current.has_drawn = True
            self._before_drawing(f"{current.loader} draws")
        return current, attributes_of(args[0]).get("_send_idx", 0)

    def _after_draw(self, token: tuple[RecordedPass, int], drawn: Any, error: BaseException | None) -> None:
        current, number = token
        if error is None:
            current.drawn[number] = _behind_subsets(indices_of(drawn, is_batched=current.is_batched), current.subsets)
            forget_oldest(current.drawn, 4 * _MOST_WAITING)

    def _after_next(self, args: Arguments, batch: Any, error: BaseException | None) -> None:
        current = self._passes.get(args[0])
        if current is None or data.get_worker_info() is not None:
            return
        if error is not None:
            current.is_exhausted = True
            return
        settings = attributes_of(args[0])
        indices = current.drawn.pop(settings.get("_rcvd_idx", 1) - 1, ())
        if settings.get("_in_order") is False:
            indices = ()
        contents = contents_of(batch)
        number = 0 if self.latest is None else self.latest.number + 1
        pulled = Pulled(number, current, indices, contents, contents, torch.is_grad_enabled())
        self.latest = pulled
        self._waiting.append(pulled)
        self._fresh.pop(current.loader, None)
        self._fresh[current.loader] = pulled


def _behind_subsets(indices: tuple[int, ...], subsets: list[Any]) -> tuple[int, ...]:
    for subset in subsets:
        if not any(type(subset) is kind for kind in (list, tuple, range, torch.Tensor)):
            subset = indices_of(subset, is_batched=True)
        try:
            indices = indices_of([subset[index] for index in indices], is_batched=True)
        except IndexError:
            return ()
    return indices

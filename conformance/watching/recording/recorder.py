"""Takes down each update of one process, for `watch --record`."""

import os
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from itertools import pairwise
from pathlib import Path
from time import monotonic

import torch

from conformance.watching.recording.digests import combine, summarize
from conformance.watching.recording.follower import Follower, OpenFeed, Stepped
from conformance.watching.recording.format import (
    FIRST_UPDATES,
    MOST_PARTS,
    SUFFIX,
    Optimizer,
    Rank,
    RecordedUpdate,
    Tensors,
)
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.tensors import gradient_of
from conformance.watching.sensors.bundle import Sensors

_BETWEEN_SAVES = 30.0
_MOST_OPTIMIZERS = 64
_MOST_RATES = 8
_LONGEST_NAME = 200


@dataclass
class _Window:
    """The sums over the feeds since the latest update."""

    batch: int = 0
    indices: int = 0
    inputs: int = 0
    loss: float = 0.0


class RecordWriter(Follower):
    def __init__(self, context: Context, sensors: Sensors, folder: Path) -> None:
        super().__init__(context, sensors, folder)
        self._window = _Window()
        self._optimizers: list[Optimizer] = []
        self._indices: dict[tuple[int, int], int] = {}
        """By an optimizer's id and the number of its parameters, its place in that list."""
        self._kept: list[RecordedUpdate] = []
        self._latest: RecordedUpdate | None = None
        self._stride = 1
        self._first_weights: Tensors | None = None
        self._next_save = 0.0

    def on_fed(self, feed: OpenFeed, loss: float, roots: list[torch.Tensor]) -> None:
        window = self._window
        window.loss += loss
        window.inputs += feed.inputs.digest
        for pulled in feed.batches:
            window.batch += pulled.contents.digest
            window.indices += sum(hash((index,)) for index in pulled.indices)

    def on_step(self, stepped: Stepped) -> None:
        if _key(stepped) not in self._indices:
            self._first_weights = _measure(list(stepped.parameters))

    def on_update(self, stepped: Stepped) -> None:
        window = self._window
        self._window = _Window()
        earlier = self._latest
        rates = [group["lr"] for group in stepped.settings() if "lr" in group]
        gradients = _measure([gradient_of(parameter) for parameter in stepped.parameters])
        weights = _measure(list(stepped.parameters))
        facts = [earlier and earlier.history, window.loss, rates, gradients.digests, weights.digests]
        self._latest = RecordedUpdate(
            number=0 if earlier is None else earlier.number + 1,
            optimizer=self._index_of(stepped),
            batch=_hexadecimal(window.batch),
            indices=_hexadecimal(window.indices),
            inputs=_hexadecimal(window.inputs),
            loss=window.loss,
            rates=list(dict.fromkeys(rates))[:_MOST_RATES] if len(rates) > _MOST_RATES else rates,
            gradients=gradients,
            weights=weights,
            history=blake2b(repr(facts).encode(), digest_size=6).hexdigest(),
        )
        self._keep(self._latest)
        if monotonic() >= self._next_save:
            self.finish()

    def finish(self) -> None:
        if self._latest is None:
            return
        self._next_save = monotonic() + _BETWEEN_SAVES
        updates = self._kept if self._kept[-1] is self._latest else [*self._kept, self._latest]
        rank = Rank(rank=self.context.position.rank, optimizers=self._optimizers, updates=updates)
        with suppress(OSError):  # The folder goes when the command ends, and a daemon may outlive that.
            partial = self.folder / f"{os.getpid()}.unfinished"
            partial.write_text(rank.model_dump_json(), encoding="utf-8")
            partial.replace(partial.with_suffix(SUFFIX))

    def _keep(self, update: RecordedUpdate) -> None:
        if update.number % self._stride:
            return
        self._kept.append(update)
        if len(self._kept) > 2 * FIRST_UPDATES:
            self._stride *= 2
            self._kept[FIRST_UPDATES:] = [kept for kept in self._kept[FIRST_UPDATES:] if not kept.number % self._stride]

    def _index_of(self, stepped: Stepped) -> int:
        key = _key(stepped)
        if key not in self._indices and len(self._optimizers) < _MOST_OPTIMIZERS:
            known = self.sensors.models.by_id()
            names = [
                known[id(parameter)].name[-_LONGEST_NAME:] if id(parameter) in known else f"parameter {index}"
                for index, parameter in enumerate(stepped.parameters)
            ]
            parts = [
                " to ".join(dict.fromkeys([names[start], names[end - 1]])) for start, end in _stretches(len(names))
            ]
            assert self._first_weights is not None
            self._indices[key] = len(self._optimizers)
            self._optimizers.append(Optimizer(name=stepped.name, parts=parts, first_weights=self._first_weights))
        return self._indices.get(key, _MOST_OPTIMIZERS - 1)


def _key(stepped: Stepped) -> tuple[int, int]:
    """Return what tells optimizers apart. An id may be used again, so a model's parameter stands for it."""
    first = id(stepped.parameters[0]) if stepped.parameters else 0
    return first, len(stepped.parameters)


def _hexadecimal(digest: int) -> str:
    return f"{digest % 2**64:x}" if digest else ""


def _stretches(length: int) -> list[tuple[int, int]]:
    return list(pairwise(sorted({length * part // MOST_PARTS for part in range(MOST_PARTS + 1)})))


def _measure(tensors: list[torch.Tensor | None]) -> Tensors:
    parts = [combine(map(summarize, tensors[start:end])) for start, end in _stretches(len(tensors))]
    return Tensors(
        digests=[f"{part.digest:x}" for part in parts],
        norms=[float(f"{part.norm:.12g}") for part in parts],
        projections=[float(f"{part.projection:.12g}") for part in parts],
    )

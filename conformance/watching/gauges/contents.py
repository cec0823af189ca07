"""Looks into the batches of each loader's first pass, as long as they are in the host's memory."""

import linecache
import re
from dataclasses import dataclass, field
from itertools import compress, count
from math import sqrt
from typing import Any
from weakref import ref

import torch
from torch import nn
from torch.utils.data import DataLoader

from conformance.watching.bounds import forget_oldest
from conformance.watching.events import Pass
from conformance.watching.gauges.batches import (
    MOST_ROWS,
    BatchParts,
    are_long,
    row_checksums,
    some_columns,
    taken_apart,
)
from conformance.watching.gauges.draws import OwnDrawGauge
from conformance.watching.gauges.graph_batches import graphs_apart
from conformance.watching.gauges.lineage import Lineages
from conformance.watching.gauges.splits import Splits
from conformance.watching.gauges.tables import rows_beyond
from conformance.watching.measures.samples import FirstBatch, SamplesGiven, ShortLength, Split, UnusedLoader
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.places import here, programs_frames
from conformance.watching.runtime.static import class_name, is_a
from conformance.watching.runtime.values import numbers_on_host, unseen
from conformance.watching.sensors.loaders import OpenPass
from conformance.watching.sensors.models import is_training
from conformance.watching.sensors.passes import dataset_of
from spec.profiling.places import is_users, place

_MOST_READINGS = 32
_MOST_LABELS = 32_768
_MOST_BATCHES = 256
_BATCHES_FOR_SCALE = 8
_MOST_DIRECT_LOOKS = 64
_FEWEST_DIRECT_ROWS = 32
_OPENINGS = 4
_COARSE = 32
_OPENING_BATCHES = 2
_LIKE_SPREAD = 1.5
_LIKE_MEAN = 0.5
"""In standard deviations."""
_HELD_OUT = re.compile(
    r"""^\s*(?![^=:]*train)[\w.\["']*?(?<![a-z])"""
    r"""(val|valid|validation|test)(?=loader|data|dl|[^a-z])[\w.\]"']*\s*[=:][^=]""",
    re.IGNORECASE,
)
"""A line that gives its value a name such as `val_loader`, or a key such as `"test"`."""
_OF_HELD_OUT = re.compile(
    r"""DataLoader\(\s*(dataset\s*=\s*)?(?![^,)]*train)[\w.\["']*?(?<![a-z])(val|valid|validation|test)"""
    r"""(?=set|data|ds|[^a-z])[\w.\]"']*\s*[,)]"""
)
"""A line that makes a loader of such as `val_set`."""


@dataclass
class _Reading:
    """What has been read of one pass."""

    is_named_held_out: bool
    updates_before: int
    split: Split | None
    is_coarse: bool = True
    weights: int | None = None
    is_taken_in_eval_mode: bool = False
    batches: int = 0
    rows: list[int] = field(default_factory=list)
    long_rows: set[int] = field(default_factory=set)
    labels: list[int] = field(default_factory=list)
    batch_size: int = 0
    moments: list[tuple[float, float]] = field(default_factory=list)
    """The mean and the mean square of some batches."""
    axes: int = 0
    told_at: int = 0
    """How many batches had been read when it was last emitted."""


@dataclass
class _Loader:
    loader: "ref[Any]"
    held_out_at: str = ""
    """The line that made it, if that has named it as one that validates or tests."""
    passes: int = 0


class ContentsGauge:
    def __init__(self, context: Context, lineages: Lineages) -> None:
        self.trained_samples = 0
        self._context = context
        self._lineages = lineages
        self._loaders: dict[int, _Loader] = {}
        self._readings: dict[OpenPass, _Reading] = {}
        self._first_rows: dict[OpenPass, int] = {}
        self._openings: dict[int, int] = {}
        """By source: how many passes have had their first batch read."""
        self._numbers = count(1)
        self._splits = Splits()
        self._draws = OwnDrawGauge(context)
        self._has_trained_rows = False
        self._direct_looks_left = _MOST_DIRECT_LOOKS

    def attach(self) -> None:
        self._context.patcher.wrap(DataLoader, "__init__", lambda args, _: args, self._loader_made)

    def _loader_made(self, args: Arguments, _: object, error: BaseException | None) -> None:
        frame = next((frame for frame in programs_frames() if is_users(frame.f_code.co_filename)), None)
        made = self._loaders[id(args[0])] = _Loader(ref(args[0]))
        if frame is not None and _names_held_out(linecache.getline(frame.f_code.co_filename, frame.f_lineno)):
            made.held_out_at = place(frame.f_code.co_filename, frame.f_lineno)
        forget_oldest(self._loaders)

    def note_begin(self, opened: OpenPass, loader: Any) -> None:
        if not is_a(loader, DataLoader):
            return
        known = self._loaders.get(id(loader))
        if known is None or known.loader() is not loader:
            known = self._loaders[id(loader)] = _Loader(ref(loader))
            forget_oldest(self._loaders)
        # A look at the data, or a sanity check, may come before the first whole pass.
        known.passes += 1
        if known.passes <= 2 and next(self._numbers) <= _MOST_READINGS:
            size = opened.loader.size
            self._readings[opened] = _Reading(
                bool(known.held_out_at) or _has_held_out_name(loader),
                self._context.position.updates,
                self._splits.split_of(loader, size),
            )
            if size and (found := rows_beyond(dataset_of(loader), size)) is not None:
                self._context.emit(ShortLength(opened.loader, found[0], opened.began.at(found[1])))

    def note_model(self, opened: OpenPass, model: nn.Module) -> None:
        """Say that a model with parameters is about to take the pass's latest batch."""
        reading = self._readings.get(opened)
        if reading is not None and reading.weights is None:
            may_train = opened.is_trained or (opened.loader.stage is None and torch.is_grad_enabled())
            reading.weights = self._lineages.number_of(model, may_start_afresh=may_train)
            reading.is_taken_in_eval_mode = not is_training(model)

    def note_evaluation_without_loader(self, model: nn.Module, inputs: Any) -> None:
        """Say that a model is about to run without gradients, on tensors that no pass has just given."""
        if not self._has_trained_rows or self._direct_looks_left <= 0:
            return
        with unseen():
            parts = taken_apart(inputs, None)
            if parts is None or len(parts.inputs) < _FEWEST_DIRECT_ROWS:
                return
            self._direct_looks_left -= 1
            rows = tuple(row_checksums(parts))
        self._emit_open_training()
        when = self._context.position.when(here())
        direct = Pass(source=-1, name=f"the tensor that {class_name(model)} was given", when=when)
        weights = self._lineages.number_of(model, may_start_afresh=False)
        self._context.emit(SamplesGiven(direct, weights, is_trained=False, rows=rows, when=when))

    def note_batch(self, opened: OpenPass, batch: Any) -> bool:
        """Return whether the pass's next batch is wanted too."""
        is_wanted = self._draws.note_batch(opened)
        return self._read_batch(opened, batch) or is_wanted

    def _read_batch(self, opened: OpenPass, batch: Any) -> bool:
        reading = self._readings.get(opened)
        facts = opened.loader
        is_opening = opened.pulled == 1 and facts.is_shuffled and self._openings.get(facts.source, 0) < _OPENINGS
        if reading is None and not is_opening and (opened.pulled > 1 or facts.batch_size):
            return False
        with unseen():
            parts = graphs_apart(batch) or taken_apart(batch, facts.batch_size)
            if parts is None:
                return False
            self._first_rows.setdefault(opened, len(parts.inputs))
            if is_opening:
                self._openings[facts.source] = self._openings.get(facts.source, 0) + 1
                forget_oldest(self._openings)
                self._context.emit(FirstBatch(facts, tuple(row_checksums(parts))))
            if reading is not None:
                _read(reading, parts, is_shuffled=facts.is_shuffled)
        return reading is not None and reading.batches < _MOST_BATCHES

    def note_end(self, opened: OpenPass) -> None:
        facts = opened.loader
        first_rows = self._first_rows.pop(opened, 0)
        if opened.is_trained:
            samples = opened.pulled * (facts.batch_size or first_rows)
            is_whole = facts.size is not None and not facts.is_stream and not facts.sampler and not facts.replaces
            self.trained_samples += min(samples, -(-(facts.size or 0) // facts.shared_by)) if is_whole else samples
            self._lineages.note_training_so_far()
        if opened not in self._readings:
            return
        self._emit_open_training()
        self._emit(opened)
        del self._readings[opened]

    def _emit_open_training(self) -> None:
        for opened in self._readings:
            if opened.is_trained:
                self._emit(opened)

    def finish(self) -> None:
        for known in self._loaders.values():
            if known.held_out_at and not known.passes:
                self._context.emit(UnusedLoader(self._context.position.when(known.held_out_at)))

    def _emit(self, opened: OpenPass) -> None:
        reading = self._readings[opened]
        if reading.weights is None or reading.told_at == reading.batches:
            return
        if opened.is_trained and reading.is_taken_in_eval_mode and not (opened.loader.stage or opened.has_led_training):
            return  # It was left open beside the training. That may be an evaluation, or a teacher's input.
        reading.told_at = reading.batches
        self._has_trained_rows |= opened.is_trained
        mean = spread = None
        if reading.moments:
            mean, spread = _scale_of(reading.moments)
        event = SamplesGiven(
            opened.loader,
            reading.weights,
            opened.is_trained and self._context.position.updates > reading.updates_before,
            rows=tuple(reading.rows),
            labels=tuple(reading.labels),
            batch_size=reading.batch_size,
            mean=mean,
            spread=spread,
            axes=reading.axes,
            is_named_held_out=reading.is_named_held_out,
            when=opened.began,
            split=reading.split,
            is_coarse=reading.is_coarse,
            opens_typically=_opens_typically(reading.moments),
            long_rows=frozenset(reading.long_rows),
        )
        self._context.emit(event)


def _names_held_out(line: str) -> bool:
    is_for_training = "train" in line.partition("DataLoader")[0].lower()
    return bool(_HELD_OUT.match(line) or (_OF_HELD_OUT.search(line) and not is_for_training))


def _has_held_out_name(loader: Any) -> bool:
    """Look among the user's global variables. A look at a function's own would keep their values alive."""
    tables = {id(frame.f_globals): frame.f_globals for frame in programs_frames() if is_users(frame.f_code.co_filename)}
    names = [name for table in tables.values() for name, value in list(table.items()) if value is loader]
    return any(_HELD_OUT.match(f"{name} = loader") for name in names)


def _scale_of(moments: list[tuple[float, float]]) -> tuple[float, float]:
    """Return the mean and the standard deviation of some batches together."""
    mean, mean_square = (sum(column) / len(column) for column in zip(*moments, strict=True))
    return mean, sqrt(max(0.0, mean_square - mean * mean))


def _opens_typically(moments: list[tuple[float, float]]) -> bool:
    if not moments:
        return True
    mean, spread = _scale_of(moments)
    first_mean, first_spread = _scale_of(moments[:_OPENING_BATCHES])
    narrow, wide = sorted((spread, first_spread))
    return wide <= _LIKE_SPREAD * narrow and abs(first_mean - mean) <= _LIKE_MEAN * spread


def _read(reading: _Reading, batch: BatchParts, *, is_shuffled: bool) -> None:
    reading.batches += 1
    reading.batch_size = max(reading.batch_size, len(batch.inputs))
    reading.axes = batch.inputs.dim()
    if len(reading.rows) < MOST_ROWS:
        rows = row_checksums(batch)
        reading.rows += rows
        reading.long_rows.update(compress(rows, are_long(batch)))
        # Only after a shuffle do the first batches stand for the others.
        wanted = _BATCHES_FOR_SCALE * max(1, 32 // len(batch.inputs)) if is_shuffled else _MOST_BATCHES
        if batch.inputs.is_floating_point() and len(reading.moments) < wanted:
            values = some_columns(batch.inputs[:MOST_ROWS]).double()
            rest = (values - values.round().clamp(-_COARSE, _COARSE)).abs().max()
            mean, mean_square, off = numbers_on_host(torch.stack([values.mean(), values.square().mean(), rest]))
            reading.is_coarse &= off == 0
            reading.moments.append((mean, mean_square))
    if batch.labels is not None and len(reading.labels) < _MOST_LABELS:
        reading.labels += map(hash, numbers_on_host(batch.labels.detach().flatten()))

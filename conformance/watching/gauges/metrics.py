"""Keeps an account of which passes have fed each torchmetrics object, and of lists that collect a step's results.

No update is observed. A metric counts its own, and that count is read where a pass begins or ends, and at a `compute`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import ref

import torch
from torch import nn

from conformance.watching.bounds import forget_oldest
from conformance.watching.gauges.syntax import takes_slice_of
from conformance.watching.measures.scores import ListKept, MetricByBatch, MetricComputed, MetricEmptied, MetricFeed
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.places import defined_at, here
from conformance.watching.runtime.static import (
    attribute,
    attributes_of,
    bases_of,
    body_of,
    class_name,
    code_of,
    is_a,
    module_of,
)
from conformance.watching.runtime.tensors import readable
from conformance.watching.runtime.values import unseen
from conformance.watching.sensors.loaders import OpenPass

_COUNT = "_update_count"
_BATCH_VALUE = "_forward_cache"
_MOST_LOOKS = 256
_MOST_FEEDS = 8
_MOST_PARTS = 8
_RANKING = ("AUROC", "AveragePrecision", "ROC", "PrecisionRecallCurve")


@dataclass
class _Feed:
    opened: OpenPass
    facts: MetricFeed
    """Its `is_trained` is worked out when the metric is computed."""
    has_seen_updates: bool = False
    """Whether an optimizer has stepped while this pass fed the metric."""


@dataclass
class _Metric:
    metric: Callable[[], Any]
    made_at: str
    count: int = 0
    feeds: list[_Feed] = field(default_factory=list)
    per_batch: float = 1
    """How many updates a batch has brought, when the metric was last filled from empty."""
    per_pass: int = 0
    """Likewise, for updates that come after a pass."""
    computed_in: OpenPass | None = None
    """The latest pass in the middle of which it was computed."""
    has_whole_value: bool = False
    full_at: int = -1
    """How many batches the run had pulled when the metric was last computed on an evaluation."""
    by_batch: MetricByBatch | None = None


class MetricGauge:
    def __init__(self, context: Context, courier: Courier) -> None:
        self._context = context
        self._courier = courier
        self._metrics: dict[int, _Metric] = {}
        self._pulled: dict[OpenPass, int] = {}
        """For each open pass, at the latest look."""
        self._latest: OpenPass | None = None
        """The pass that has moved last."""
        self._updates = 0
        """How many the run had made at the latest look."""
        self._optimizers = 0
        self._looks_left = _MOST_LOOKS
        self._lists: dict[tuple[int, str], list[int]] = {}
        """By a source and an attribute of the trainer's model: its lengths at the start of the first passes."""

    def note_made(self, metric: object) -> _Metric:
        known = self._metrics[id(metric)] = _Metric(ref(metric), here())
        forget_oldest(self._metrics)
        return known

    def note_optimizer(self) -> None:
        """Say that an optimizer is about to take its first step."""
        self._optimizers += 1

    def note_begin(self, opened: OpenPass) -> None:
        self._look()
        self._pulled[opened] = 0
        call = self._context.position.call
        if call is not None and call.model is not None and opened.loader.stage and self._looks_left:
            self._measure_lists(call.model, opened)

    def note_end(self, opened: OpenPass) -> None:
        self._look(ending=opened)
        self._pulled.pop(opened, None)

    def finish(self) -> None:
        for known in self._metrics.values():
            if known.by_batch is not None and not known.has_whole_value and self._looks_left:
                self._context.emit(known.by_batch)

    def _look(self, ending: OpenPass | None = None) -> None:
        if not self._looks_left:
            return
        self._looks_left -= 1
        now = {opened: opened.pulled for opened in self._pulled}
        # A pass that was left is seen to end at the next one's first batch, which is yet to be used.
        if ending is not None:
            now |= {opened: self._pulled[opened] for opened in now if opened is not ending and opened.pulled == 1}
        moved = [(opened, now[opened] - pulled) for opened, pulled in self._pulled.items() if now[opened] > pulled]
        self._pulled = now
        batches = sum(batches for _, batches in moved)
        has_updated = self._context.position.updates > self._updates
        self._updates = self._context.position.updates
        if moved:
            self._latest = moved[0][0] if len(moved) == 1 else None
        elif has_updated and self._latest is not None and not self._latest.is_trained:
            self._latest = None  # Steps that take their batches from no loader have come since.
        for known in self._metrics.values():
            count = attributes_of(known.metric()).get(_COUNT)
            if type(count) is int and count != known.count:
                self._enter(known, count, batches, has_updated=has_updated)

    def _enter(self, known: _Metric, count: int, batches: int, *, has_updated: bool) -> None:
        """Take earlier updates to be still there only if the count has risen by just what the new batches bring."""
        expected = round(known.per_batch * batches) if batches else known.per_pass
        if not known.count and batches:
            known.per_batch = count / batches
        elif not known.count:
            known.per_pass = count
        elif count != known.count + expected:
            known.feeds.clear()
        known.count = count
        opened = self._latest
        if not count or opened is None:
            known.feeds.clear()
            return
        if not known.feeds or known.feeds[-1].opened is not opened:
            is_counted = not batches or known.per_batch >= 1
            facts = MetricFeed(
                opened.loader,
                is_trained=False,
                updates=self._updates,
                is_by_batch=batches > 0,
                optimizers=self._optimizers,
                is_counted=is_counted,
            )
            known.feeds.append(_Feed(opened, facts))
            del known.feeds[1:-_MOST_FEEDS]
        known.feeds[-1].has_seen_updates |= has_updated
        metric = known.metric()
        if batches > 1 and not opened.is_trained and attributes_of(metric).get(_BATCH_VALUE) is not None:
            average = attribute(metric, "average")
            is_micro = type(average) is str and average == "micro"
            known.by_batch = MetricByBatch(class_name(metric), is_micro, opened.began.at(known.made_at))

    def before_compute(self, metric: object, current: OpenPass | None) -> None:
        """Say that the program asks for the value of all that a metric holds."""
        known = self._metrics.get(id(metric))
        if known is None or known.metric() is not metric:
            known = self.note_made(metric)
        known.has_whole_value = True
        if current is not None and current.has_more:
            if known.computed_in is current:  # A progress bar asks at every step.
                return
            known.computed_in = current
        self._look()
        position = self._context.position
        if attributes_of(metric).get(_COUNT) == 0 and known.full_at == position.batches:
            self._context.emit(MetricEmptied(class_name(metric), position.when(known.made_at)))
        elif known.feeds and not known.feeds[-1].opened.is_trained:
            known.full_at = position.batches
        # Until its first update, a pass that trains looks like an evaluation.
        is_clear = all(map(_is_decided, known.feeds))
        if known.feeds and is_clear and self._looks_left and self._context.sampling.may_copy():
            self._emit(known, metric)
        for feed in known.feeds:
            was_shown = feed.facts.was_shown or known.computed_in is feed.opened
            feed.facts = feed.facts._replace(was_computed=True, was_shown=was_shown)

    def _emit(self, known: _Metric, metric: object) -> None:
        feeds = tuple(feed.facts._replace(is_trained=_has_trained(feed)) for feed in known.feeds)
        name = class_name(metric)
        latest = known.feeds[-1].opened
        event = MetricComputed(
            name,
            module_of(type(metric)),
            feeds,
            is_after_pass=(latest.is_over or not latest.has_more) and known.computed_in is not latest,
            batches=latest.pulled,
            when=self._context.position.when(known.made_at or here()),
        )
        states = attributes_of(metric)
        with unseen():
            samples = _samples_in(states, name) if known.count == 1 else None
            soft = _soft_scores_in(states) if name.endswith(_RANKING) else None

        def deliver(values: list[list[float]]) -> None:
            self._context.emit(
                replace(
                    event,
                    samples=None if samples is None else round(values[0][0]),
                    has_only_decisions=soft is not None and not values[-1][0],
                )
            )

        self._courier.send([figure for figure in (samples, soft) if figure is not None], deliver)

    def _measure_lists(self, model: nn.Module, opened: OpenPass) -> None:
        for name, value in list(attributes_of(model).items()):
            if type(value) is not list:
                continue
            lengths = self._lists.setdefault((opened.loader.source, name), [])
            if len(lengths) < 3:
                lengths.append(len(value))
                grew_by = lengths[-1] - lengths[-2] if len(lengths) > 1 and lengths[-2] else 0
                if grew_by >= (opened.loader.length or grew_by + 1) > 1 and (reader := _read_at_an_end(model, name)):
                    title = f"{class_name(model)}.{name}"
                    self._context.emit(ListKept(title, self._context.position.when(reader)))
        forget_oldest(self._lists)


def _has_trained(feed: _Feed) -> bool:
    """Return whether the pass has trained. An evaluation under attack has backward passes too, and no update."""
    opened = feed.opened
    return opened.is_trained and (feed.has_seen_updates or not feed.facts.is_by_batch or opened.loader.stage == "train")


def _is_decided(feed: _Feed) -> bool:
    opened = feed.opened
    has_only_evaluated = opened.pulled > 1 and not opened.has_more and not opened.is_trained
    return _has_trained(feed) or has_only_evaluated or opened.is_over or opened.loader.stage is not None


def _values_of(state: Any) -> list[torch.Tensor]:
    parts = state[:_MOST_PARTS] if type(state) is list else [state]
    return [values for part in parts if is_a(part, torch.Tensor) and (values := readable(part)) is not None]


def _samples_in(states: dict[str, Any], name: str) -> torch.Tensor | None:
    """Return how many targets a metric has been given, if it keeps them or counts them."""
    if kept := _values_of(states.get("target")):
        return torch.tensor(sum(values.numel() for values in kept))
    for names in (("total",), ("confmat",), ("tp", "fp", "tn", "fn") if "Binary" in name else ("tp", "fn")):
        if counts := [values.sum() for key in names for values in _values_of(states.get(key))]:
            return torch.stack(counts).sum()
    return None


def _soft_scores_in(states: dict[str, Any]) -> torch.Tensor | None:
    """Return how many of the first scores are neither 0 nor 1, if there are enough to tell."""
    scores = _values_of(states.get("preds"))
    if sum(values.numel() for values in scores) < 4 * _MOST_PARTS:
        return None
    return torch.stack([((values != 0) & (values != 1)).sum().to(scores[0].device) for values in scores]).sum()


def _read_at_an_end(model: nn.Module, name: str) -> str:
    """Return the place of a hook of the user's that uses this attribute at the end of an epoch."""
    methods = [value for base in bases_of(type(model)) for key, value in body_of(base).items() if "epoch_end" in key]
    readers = [method for method in methods if (code := code_of(method)) is not None and name in code.co_names]
    codes = filter(None, map(code_of, readers))
    if any(takes_slice_of(code, name) for code in codes):  # It is a history, of which the hook takes the latest.
        return ""
    return next(filter(None, map(defined_at, readers)), "")

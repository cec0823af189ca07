"""Looks at all of an updater's parameters now and then: whether they have gradients, have moved, and are finite.

A look takes two norms of each parameter. One whose norm has never changed also gets an exact checksum.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from math import hypot, isfinite, isnan
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from conformance.watching.events import Aspect, When
from conformance.watching.gauges.ledger import ParameterLedger, size_of
from conformance.watching.gauges.rates import rate_of
from conformance.watching.measures.parameters import Account, Census
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import attributes_of, is_a, module_of
from conformance.watching.runtime.tensors import gradient_of, learns, readable
from conformance.watching.runtime.torch_private import BUFFERS
from conformance.watching.runtime.values import MEASURABLE, by_kind, checksums, norms, unseen
from conformance.watching.sensors.models import keeps_statistics
from conformance.watching.sensors.updaters import Tracked, groups_of, innermost

_LONGEST_GAP = 251
"""In updates. It is prime, so that looks fall on each kind of step in a cycle of them."""
_TENSORS_PER_UPDATE = 8
"""After the first looks, they cost an update as much as looking at so many tensors would."""
_OUT_OF_REACH = "An engine keeps the weights where their values cannot be read."


@dataclass(slots=True)
class _Trace:
    """A parameter's account, and the figures that show whether it has moved."""

    account: Account
    norm: float | None = None
    checksum: float | None = None


@dataclass
class _Book:
    traces: dict[int, _Trace] = field(default_factory=dict)
    """By the parameter's id."""
    statistics: dict[str, tuple[_Trace, Callable[[], Any]]] = field(default_factory=dict)
    """By the name of a normalization: the trace of its running variance, and the module."""
    looked_at: int = -1


class _Column(NamedTuple):
    """One figure, for the parameters that it is taken of."""

    traces: list[_Trace]
    tensors: list[torch.Tensor]

    def add(self, trace: _Trace, tensor: torch.Tensor) -> None:
        self.traces.append(trace)
        self.tensors.append(tensor)


_Enter = Callable[[_Trace, float], None]


class CensusGauge:
    def __init__(self, context: Context, courier: Courier, ledger: ParameterLedger) -> None:
        self.gradient_norm: float | None = None
        """Over all parameters, at the latest look."""
        self.after_look: Callable[[Census], None] = lambda _: None
        self._context = context
        self._courier = courier
        self._ledger = ledger
        self._books: WeakKeyDictionary[Tracked, _Book] = WeakKeyDictionary()

    @staticmethod
    def gap(tracked: Tracked) -> int:
        """Return after how many more updates the next look is due."""
        for_its_size = min(3 * tracked.updates, tracked.listed // _TENSORS_PER_UPDATE)
        return min(_LONGEST_GAP, max(1, tracked.updates // 8, for_its_size))

    def look(self, tracked: Tracked, *, after_update: bool) -> None:
        """Take a census. Gradients count only right after an update, when they are those that it has used."""
        holder = tracked.holder()
        book = self._books.setdefault(tracked, _Book())
        if holder is None or book.looked_at == tracked.updates or not self._context.sampling.may_copy():
            return
        book.looked_at = tracked.updates
        if tracked.is_engines:
            self._context.cannot_follow(_OUT_OF_REACH, Aspect.VALUES)
            return
        with unseen():
            weights, unmoved, gradients, moments = self._gather(tracked, book, with_gradients=after_update)
            variances = _variances_of(book)
            when = self._context.position.when(here())
            all_norms: list[float] = []
            parts = [
                *_measure(weights, norms, partial(_enter_norm, when)),
                *_measure(variances, norms, partial(_enter_norm, when)),
                *_measure(unmoved, checksums, _enter_checksum),
                *_measure(gradients, norms, partial(_enter_gradient, all_norms)),
                *_measure(moments, norms, _enter_moment),
            ]
        if not weights.traces:
            if book.traces and after_update and tracked.is_optimizer:
                self._context.cannot_follow(_OUT_OF_REACH, Aspect.VALUES)
            return
        accounts = tuple(trace.account for trace in weights.traces)
        statistics = tuple(trace.account for trace in variances.traces)
        is_torchs = module_of(type(holder)).startswith("torch.optim.")
        census = Census(tracked.updater, tracked.updates, accounts, when, is_torchs, statistics)
        entering = [(traces, enter) for traces, enter, _ in parts]
        of_weights = weights.traces
        is_by_hand = not tracked.is_optimizer

        def deliver(values: list[list[float]]) -> None:
            for (traces, enter), figures in zip(entering, values, strict=True):
                for trace, figure in zip(traces, figures, strict=True):
                    enter(trace, figure)
            # An update by hand shows only afterwards, when its gradients may have been cleared.
            if all_norms and (any(all_norms) or not is_by_hand):
                self.gradient_norm = hypot(*all_norms)
            self._context.emit(replace(census, norms=tuple(trace.norm for trace in of_weights)))
            self.after_look(census)

        self._courier.send([figures for _, _, figures in parts], deliver)

    def _gather(self, tracked: Tracked, book: _Book, *, with_gradients: bool) -> tuple[_Column, ...]:
        weights = _Column([], [])
        unmoved = _Column([], [])
        gradients = _Column([], [])
        moments = _Column([], [])
        earlier = book.traces
        book.traces = {}
        for tensor, has_rate in _parameters_of(tracked):
            if id(tensor) in book.traces or not learns(tensor):
                continue
            trace = book.traces[id(tensor)] = earlier.get(id(tensor)) or self._open(tensor, tracked, len(book.traces))
            values = readable(tensor)
            # A rank's part of a small sharded parameter can be empty, and then says nothing about it.
            if values is None or values.dtype not in MEASURABLE or not values.numel():
                continue
            account = trace.account
            account.is_meant_to_learn |= has_rate
            weights.add(trace, values)
            gradient = gradient_of(tensor) if with_gradients else None
            if not account.has_moved and (gradient is not None or trace.checksum is not None):
                account.dtype = str(values.dtype).removeprefix("torch.")
                unmoved.add(trace, values)
            if gradient is not None and (dense := readable(gradient)) is not None:
                gradients.add(trace, dense)
            elif gradient is not None:
                account.gradients += 1
            if account.zero_gradients and not account.gradients and (moment := _moment_of(tensor, tracked)) is not None:
                moments.add(trace, moment)
        return weights, unmoved, gradients, moments

    def _open(self, tensor: torch.Tensor, tracked: Tracked, position: int) -> _Trace:
        entry = self._ledger.entry_of(tensor)
        if entry is None:
            name = f"parameter {position} of {tracked.updater.name}"
            return _Trace(Account(name, size_of(tensor), is_in_a_model=False))
        self._ledger.note_trained(entry)
        entry.account.size = size_of(tensor)
        if keeps_statistics(entry.slot.holder()):
            variance = _Trace(Account(f"{entry.account.module}.running_var"))
            self._books[tracked].statistics.setdefault(entry.account.module, (variance, entry.slot.holder))
        return _Trace(entry.account)

    def name_anew(self, tracked: Tracked) -> None:
        """Move the first look's figures to the models' accounts. Under a trainer, it comes before any model has run."""
        book = self._books.get(tracked)
        holder = tracked.holder()
        if book is None or holder is None:
            return
        for tensor, _ in tracked.list_parameters(holder):
            trace = book.traces.get(id(tensor))
            entry = self._ledger.entry_of(tensor)
            if trace is not None and entry is not None and trace.account is not entry.account:
                entry.account.was_finite |= trace.account.was_finite
                trace.account = self._open(tensor, tracked, 0).account


def _parameters_of(tracked: Tracked) -> list[tuple[torch.Tensor, bool]]:
    """Return each parameter, and False for one whose group has a rate of 0 while another's has not."""
    holder = tracked.holder()
    groups = groups_of(holder) if tracked.is_optimizer else []
    if not groups:
        held = tracked.list_parameters(holder)
        return [(tensor, True) for tensor, _ in held if tracked.is_optimizer or id(tensor) in tracked.ids]
    have_rates = [rate_of(group) != 0 for group in groups]
    is_any_set = any(have_rates)
    pairs = zip(groups, have_rates, strict=True)
    return [(tensor, has_rate or not is_any_set) for group, has_rate in pairs for tensor in group.get("params", ())]


def _variances_of(book: _Book) -> _Column:
    column = _Column([], [])
    for trace, module in book.statistics.values():
        variance = attributes_of(module()).get(BUFFERS, {}).get("running_var")
        if variance is not None and (values := readable(variance)) is not None and values.dtype in MEASURABLE:
            column.add(trace, values)
    return column


def _moment_of(tensor: torch.Tensor, tracked: Tracked) -> torch.Tensor | None:
    """Return Adam's running mean of a parameter's squared gradients, which is 0 only if all of them were."""
    states: Any = attributes_of(innermost(tracked.holder())).get("state")
    if type(tensor) is not torch.nn.Parameter or not is_a(states, dict):
        return None
    state: Any = dict.get(states, tensor)
    moment: Any = dict.get(state, "exp_avg_sq") if is_a(state, dict) else None
    values = readable(moment) if is_a(moment, torch.Tensor) else None
    return values if values is not None and values.dtype in MEASURABLE else None


def _measure(
    column: _Column, figure: Callable[[list[torch.Tensor]], torch.Tensor], enter: _Enter
) -> list[tuple[list[_Trace], _Enter, torch.Tensor]]:
    parts = []
    for group in by_kind(column.tensors):
        traces = [column.traces[position] for position in group]
        parts.append((traces, enter, figure([column.tensors[position] for position in group])))
    return parts


def _enter_norm(when: When, trace: _Trace, norm: float) -> None:
    account = trace.account
    account.is_nan = isnan(norm)
    if isfinite(norm):
        account.was_finite = True
        account.broken_at = None
    elif account.broken_at is None:
        account.broken_at = when
    if trace.norm is not None and norm != trace.norm:
        account.has_moved = True
    trace.norm = norm


def _enter_checksum(trace: _Trace, checksum: float) -> None:
    if trace.checksum is not None and checksum != trace.checksum:
        trace.account.has_moved = True
    trace.checksum = checksum


def _enter_gradient(all_norms: list[float], trace: _Trace, norm: float) -> None:
    all_norms.append(norm)
    if norm == 0:
        trace.account.zero_gradients += 1
    else:
        trace.account.gradients += 1
        trace.account.had_only_zeros = False


def _enter_moment(trace: _Trace, norm: float) -> None:
    trace.account.had_only_zeros = norm == 0 and not trace.account.gradients

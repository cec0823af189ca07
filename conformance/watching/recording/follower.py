"""Cuts a run into feeds and updates, whatever its trainer.

A feed is the work from a first forward pass with gradients to the backward pass. An update is an optimizer's step.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any

import torch
from torch import nn

from conformance.watching.bounds import forget_oldest
from conformance.watching.companion import Companion
from conformance.watching.recording.digests import Contents, contents_of, summarize, tensors_in
from conformance.watching.recording.pulls import Pulled, Pulls
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.static import class_name, is_a
from conformance.watching.runtime.tensors import gradient_of, learns, leaves_of
from conformance.watching.runtime.torch_private import RUN_BACKWARD, is_autograd_thread, is_tracing, without_overrides
from conformance.watching.sensors.bundle import Sensors
from conformance.watching.sensors.models import is_training, modules_of, own_parameters
from conformance.watching.sensors.updaters import Tracked, groups_of

_next_node_number: Callable[[], int] = attrgetter("_C._autograd._get_sequence_nr")(torch)
_MOST_CALLS = 8
_NO_SETTINGS = ("params", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")
"""Keys of a parameter group that no step reads."""


@dataclass
class _FedCall:
    """A call with gradients that was given data."""

    inputs: Contents
    """The first tensor that it was given."""
    batches: list[Pulled]
    nodes: range = range(0)
    """The numbers of the nodes that it has added to autograd's graphs."""


@dataclass
class OpenFeed:
    model: int = 0
    """The id of the module whose call opened it."""
    is_in_eval_mode: bool = False
    latest_pull: Pulled | None = None
    calls: list[_FedCall] = field(default_factory=list)
    """At the backward pass, the first that has led to it is put first."""
    is_outdated: bool = False

    @property
    def inputs(self) -> Contents:
        return self.calls[0].inputs if self.calls else Contents()

    @property
    def batches(self) -> list[Pulled]:
        return self.calls[0].batches if self.calls else []


@dataclass(frozen=True)
class Stepped:
    """What has made an update."""

    name: str
    optimizer: Any
    """`None` for an update by hand."""
    parameters: list[torch.Tensor]

    def settings(self) -> list[dict[str, float]]:
        """Return the numbers of each parameter group, such as its learning rate."""
        if self.optimizer is None:
            return []
        return [_numbers_of(group) for group in groups_of(self.optimizer)]


class Follower(Companion):
    """A subclass overrides the `on_` methods."""

    def __init__(self, context: Context, sensors: Sensors, folder: Path) -> None:
        super().__init__(context, sensors, folder)
        self.pulls = Pulls(self.on_drawing, self.count_samples)
        self.feed: OpenFeed | None = None
        self.is_aside = False
        """Set it while the subclass itself calls torch."""
        self._is_in_call = False
        self._is_in_backward = False
        self._stepping: Tracked | None = None
        self._has_fed = False
        self._trains_in_eval_mode = False
        self._in_training_mode: dict[int, None] = {}
        """The ids of the models that have opened a feed in that mode."""
        self._has_passed_over_a_call = False

    def attach(self) -> None:
        patcher = self.context.patcher
        self.pulls.attach(patcher)
        patcher.wrap(nn.Module, "__call__", self._before_call, self._after_call)
        patcher.wrap(torch.autograd, RUN_BACKWARD, self._before_backward, self._after_backward)
        optimizers = self.sensors.optimizers
        patcher.set_own(optimizers, "begin_step", patcher.observed(optimizers.begin_step, self._before_step))
        patcher.set_own(optimizers, "end_step", patcher.observed(optimizers.end_step, self._after_step))

    def count_samples(self, dataset: Any) -> int | None:
        """Return a dataset's length, if the subclass may run the user's code."""
        return None

    def on_drawing(self, moment: str) -> None:
        """A loader is about to draw its order, or its workers' seeds."""

    def on_opening(self, model: nn.Module | None, *, is_again: bool) -> None:
        """A feed begins. It does so again if what had seemed its first call was an evaluation without `no_grad`."""

    def on_call(self, model: nn.Module, args: Arguments, kwargs: Keywords) -> None:
        """An outermost module with parameters is about to be called, in a feed or outside one."""

    def on_fed(self, feed: OpenFeed, loss: float, roots: list[torch.Tensor]) -> None:
        """A backward pass is about to begin."""

    def on_step(self, stepped: Stepped) -> None:
        """An update is about to be made. Under a closure, its feeds are yet to come."""

    def on_update(self, stepped: Stepped) -> None:
        """An update has been made."""

    def _before_call(self, args: Arguments, kwargs: Keywords) -> _FedCall | None:
        if self._is_in_call or self._is_in_backward or self.is_aside or is_tracing():
            return None
        if torch.utils.data.get_worker_info() is not None:
            return None
        model = self.sensors.models.unwrap(args[0])
        call = self.context.position.call
        if call is not None and model is call.model and not call.step_stage:
            return None  # Lightning reaches a step through the wrapper's call.
        if not any(own_parameters(module) for _, module in modules_of(model)):
            return None
        if torch.is_grad_enabled() and (self.feed is None or self._was_no_feed(self.feed, model)):
            self._has_passed_over_a_call = self.feed is None and self._is_evaluated(model)
            if not self._has_passed_over_a_call:
                self._open(model)
        noted = _FedCall(Contents(), [])
        if torch.is_grad_enabled() and self.feed is not None:
            noted = self._note_call(self.feed, tensors_in([args[1:], kwargs]))
        elif self.pulls.latest is not None:
            self.pulls.latest.has_met_no_grad = True
        self.on_call(model, args[1:], kwargs)
        noted.nodes = range(_next_node_number(), 0)
        self._is_in_call = True
        return noted

    def _is_evaluated(self, model: nn.Module) -> bool:
        """Return whether a call with gradients is an evaluation that lacks `no_grad`, by the loop's habit so far."""
        return id(model) in self._in_training_mode and not is_training(model) and not self._trains_in_eval_mode

    def _after_call(self, noted: _FedCall, *_: object) -> None:
        noted.nodes = range(noted.nodes.start, _next_node_number())
        self._is_in_call = False

    def _note_call(self, feed: OpenFeed, given: list[torch.Tensor]) -> _FedCall:
        with without_overrides():
            data = [tensor for tensor in given if tensor.grad_fn is None]
        if feed.calls and not data:
            return _FedCall(Contents(), [])
        inputs = contents_of(data[:1])
        noted = _FedCall(inputs, self.pulls.find(contents_of(data) if data[1:] else inputs))
        feed.calls = [*feed.calls[:1], *feed.calls[1:][-_MOST_CALLS:], noted]
        return noted

    def _was_no_feed(self, feed: OpenFeed, model: nn.Module) -> bool:
        """Return whether the calls so far were a trial or an evaluation, of which no backward pass will come."""
        latest = self.pulls.latest
        has_pulled = latest is not feed.latest_pull
        is_same_model = id(model) == feed.model
        if feed.is_outdated or (feed.is_in_eval_mode and (has_pulled or (is_same_model and is_training(model)))):
            return True
        if not (is_same_model and has_pulled and latest is not None):
            return False
        return feed.latest_pull is None or feed.latest_pull.source.is_exhausted

    def _open(self, model: nn.Module | None) -> OpenFeed:
        is_again = self.feed is not None
        if self.feed is not None and self.feed.is_in_eval_mode:
            self.pulls.take(self.feed.batches)
        feed = OpenFeed(id(model), model is not None and not is_training(model), self.pulls.latest)
        if model is not None and not feed.is_in_eval_mode:
            self._in_training_mode[id(model)] = None
            forget_oldest(self._in_training_mode)
        self.on_opening(model, is_again=is_again)
        self.feed = feed
        return feed

    def _before_backward(self, args: Arguments, kwargs: Keywords) -> list[torch.Tensor] | None:
        """Return the parameters that the program will update by hand, which are none if it has an optimizer."""
        if self._is_in_backward or self.is_aside or is_autograd_thread() or not kwargs.get("accumulate_grad", True):
            return None
        roots = [root for root in args[0] if is_a(root, torch.Tensor)]
        self._close(roots)
        by_hand = []
        if not self.sensors.updaters.has_had_optimizer:
            by_hand = [leaf for leaf in reversed(leaves_of(roots)) if learns(leaf)]
        self._is_in_backward = True
        return by_hand

    def _close(self, roots: list[torch.Tensor]) -> None:
        self._trains_in_eval_mode |= self.feed is None and self._has_passed_over_a_call
        self._has_fed = True
        feed = self.feed or self._open(None)
        self.feed = None
        if not feed.calls:
            self._note_call(feed, [])
        elif feed.calls[1:]:
            numbers = _node_numbers(roots)
            feed.calls.sort(key=lambda call: numbers.isdisjoint(call.nodes))
        self.pulls.take(feed.batches)
        self.on_fed(feed, sum(_total(root) for root in roots), roots)

    def _after_backward(self, by_hand: list[torch.Tensor], _: object, error: BaseException | None) -> None:
        self._is_in_backward = False
        if by_hand and error is None:
            stepped = Stepped("by hand", None, by_hand)
            self.on_step(stepped)
            self.on_update(stepped)

    def _before_step(self, args: Arguments, _: object) -> None:
        self._stepping = args[0]
        if not self.is_aside:
            self.on_step(_stepped(args[0]))

    def _after_step(self, *_: object) -> None:
        if self._stepping is None or self.is_aside:
            return
        stepped = _stepped(self._stepping)
        if not self._has_fed and not any(summarize(gradient_of(tensor)).norm for tensor in stepped.parameters):
            return  # It only makes the optimizer's state, for a distributed checkpoint to be loaded into.
        if self.feed is not None and not self.context.position.backward_passes:
            self._close([])  # The gradients come from `autograd.grad`.
        self.on_update(stepped)


def _node_numbers(roots: list[torch.Tensor]) -> set[int]:
    with without_overrides():
        waiting = [root.grad_fn for root in roots]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [inner for inner, _ in node.next_functions]
    return set(map(methodcaller("_sequence_nr"), seen))


def _stepped(tracked: Tracked) -> Stepped:
    optimizer = tracked.holder()
    return Stepped(class_name(optimizer), optimizer, [held.tensor for held in tracked.list_parameters(optimizer)])


def _total(root: torch.Tensor) -> float:
    if not summarize(root).digest:
        return 0.0
    with without_overrides():
        return float(torch.Tensor.detach(root).sum().real)


def _numbers_of(group: dict[str, Any]) -> dict[str, float]:
    numbers = {}
    for key, value in group.items():
        if key in _NO_SETTINGS or type(value) is bool:
            continue
        items = {str(key): value}
        if type(value) is tuple or type(value) is list:
            items = {f"{key}[{index}]": item for index, item in enumerate(value[:4])}
        for name, item in items.items():
            if is_a(item, torch.Tensor):
                numbers[name] = _total(item)
            elif issubclass(type(item), Real):
                numbers[name] = float(item)
    return numbers

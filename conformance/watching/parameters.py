"""Looks at all of a model's parameters, now and then: for those in no optimizer, and to compare ranks."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakSet, ref

import torch

from conformance.rules import KEPT, bounded
from conformance.rules.gradients import Stray
from conformance.rules.replicas import Replica, Weights
from conformance.trace import When
from conformance.watching.session import Session
from conformance.watching.torch_private import version_of

_VALUES = 32
_FIRST_PASSES, _LATER_PASSES = 16, 3
"""How many backward passes in a row are searched at the start of a run, and each time after that."""
_LONGEST_GAP = 509
"""It is prime, so that the searches fall on each kind of pass in a cycle of them."""


def some_values(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of a few values, on the tensor's device. A tensor that is sharded or not dense gives none."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided or tensor.is_meta:
        return torch.zeros(0)
    flat = tensor.detach().reshape(-1)
    flat = flat.abs() if flat.is_complex() else flat
    return flat[:: len(flat) // _VALUES | 1][:_VALUES].to(torch.float32, copy=True)


@dataclass
class _Seen:
    tensor: Callable[[], Any]
    key: int
    stray: Stray
    version: int
    values: torch.Tensor
    looks: int = 0
    is_changed: bool = False


class Strays:
    def __init__(self) -> None:
        self.models: WeakSet[torch.nn.Module] = WeakSet()
        """The outermost modules that have run, which give parameters their names."""
        self._seen: dict[int, _Seen] = {}
        self.next_search = 1
        """The number of the next backward pass that is to be searched."""
        self._keys = count()
        self._searches_left = _FIRST_PASSES
        self._learning: dict[int, int] = {}
        """By a model's id: a hash of which of its parameters take gradients."""

    def have_models_changed(self, passes: int) -> bool:
        """Whether other parameters take gradients than when this was last asked. If so, a search is due."""
        before, self._learning = self._learning, {id(each): _hash_of_learning(each) for each in list(self.models)}
        if all(before.get(key, now) == now for key, now in self._learning.items()):
            return False
        self.next_search, self._searches_left = passes + 1, _FIRST_PASSES
        return True

    def add_model(self, model: torch.nn.Module) -> None:
        if model not in self.models:
            self.models.add(model)
            self._learning[id(model)] = _hash_of_learning(model)
            bounded(self._learning, KEPT)

    def find(
        self, number: int, args: Any, optimizers: Iterable[Any]
    ) -> tuple[dict[int, Stray] | None, list[int], bool]:
        """For the `number`th backward pass: its strays, those that are strays no more, and whether it fed an input."""
        if not args or number < self.next_search:
            return None, [], False
        self._searches_left -= 1
        if not self._searches_left:
            self.next_search, self._searches_left = number + min(3 * number, _LONGEST_GAP), _LATER_PASSES
        owned = frozenset[int]().union(*(each.ids for each in optimizers))
        leaves = [each for each in _leaves(args[0]) if id(each) not in owned and each.grad is not None]
        parameters = [each for each in leaves if isinstance(each, torch.nn.Parameter)]
        self._seen = {key: each for key, each in self._seen.items() if each.tensor() is not None}
        if new := [each for each in parameters if id(each) not in self._seen][:KEPT]:
            described = self._described()
            for each in new:
                stray = described.get(id(each), Stray(f"a parameter of shape {tuple(each.shape)}", False))
                self._seen[id(each)] = _Seen(ref(each), next(self._keys), stray, version_of(each), some_values(each))
        for key, seen in self._seen.items():
            seen.looks += 1
            seen.is_changed = seen.is_changed or key in owned or self._has_changed(seen)
        current = filter(None, (self._seen.get(id(each)) for each in parameters))
        strays = {each.key: each.stray for each in current if not each.is_changed}
        return strays, [each.key for each in self._seen.values() if each.is_changed], len(leaves) > len(parameters)

    @staticmethod
    def _has_changed(seen: _Seen) -> bool:
        tensor = seen.tensor()
        if tensor is None or version_of(tensor) != seen.version:
            return True
        return seen.looks in (2, _FIRST_PASSES) and not torch.equal(some_values(tensor).cpu(), seen.values.cpu())

    def name_of(self, tensors: list[torch.Tensor]) -> list[str]:
        described = self._described()
        return [
            described[id(each)].name if id(each) in described else f"parameter {at}" for at, each in enumerate(tensors)
        ]

    def _described(self) -> dict[int, Stray]:
        models = sorted(self.models, key=lambda model: sum(1 for _ in model.modules()))  # The outermost name wins.
        return {
            id(tensor): Stray(".".join(filter(None, (type(model).__name__, path, name))), not module.training)
            for model in models
            for path, module in model.named_modules()
            for name, tensor in module.named_parameters(recurse=False)
        }


def _hash_of_learning(model: torch.nn.Module) -> int:
    return hash(tuple(id(each) for each in model.parameters() if each.requires_grad))


def _leaves(roots: Any) -> list[torch.Tensor]:
    waiting = [getattr(each, "grad_fn", None) for each in (roots if isinstance(roots, list | tuple) else [roots])]
    seen, leaves = {None}, []
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            assert node is not None
            waiting += [inner for inner, _ in node.next_functions]
            leaves += [node.variable] if hasattr(node, "variable") else []
    return leaves


_Sample = tuple[int, When, list[torch.Tensor]]


@dataclass
class _History:
    names: list[str]
    parameters: list[torch.Tensor]
    early: list[_Sample] = field(default_factory=list)
    late: deque[_Sample] = field(default_factory=lambda: deque(maxlen=3))
    as_updated: tuple[torch.Tensor, torch.Tensor] | None = None
    """A small parameter that learns, and some of its values after the latest update."""
    ends_as_trained: bool = False


class Replicas:
    """Copies stay on the device until the run is over. Ranks are compared then, so none waits for another."""

    def __init__(self, session: Session) -> None:
        self.is_wrapped = False
        self._session = session
        self._histories: dict[int, _History] = {}

    def before_update(self, optimizer: int, updates: int, parameters: list[torch.Tensor], name_of: Any) -> None:
        if not updates:
            self._histories[optimizer] = _History(name_of(parameters), parameters)
            bounded(self._histories, 4)
        if (history := self._histories.get(optimizer)) and (
            updates <= 2 or updates.bit_count() == 1 or updates % 50 == 0
        ):
            sample = updates, self._session.when(self._session.here()), list(map(some_values, history.parameters))
            (history.early if updates <= 2 else history.late).append(sample)

    def after_update(self, optimizer: int) -> None:
        if (history := self._histories.get(optimizer)) and history.parameters:
            if history.as_updated is not None:
                parameter = history.as_updated[0]
            else:
                parameter = min(history.parameters, key=lambda each: (each.grad is None, each.numel()))
            history.as_updated = parameter, some_values(parameter)

    def close(self, optimizer: int) -> None:
        if (history := self._histories.get(optimizer)) and history.parameters:
            if history.as_updated is not None:
                (parameter, values), history.as_updated = history.as_updated, None
                history.ends_as_trained = torch.equal(some_values(parameter), values)
            history.late = deque(
                [*history.late, (-1, self._session.when(), list(map(some_values, history.parameters)))]
            )
            history.parameters = []

    def read(self) -> list[Replica]:
        replicas = []
        for optimizer, history in list(self._histories.items()):
            self.close(optimizer)
            samples = [*history.early, *history.late]
            weights = [Weights(updates, when, [each.tolist() for each in values]) for updates, when, values in samples]
            replicas.append(Replica(history.names, weights, self.is_wrapped, history.ends_as_trained))
        return replicas

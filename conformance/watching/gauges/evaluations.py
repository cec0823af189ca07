"""Looks at the weights that an evaluation uses, beside those that training began with and those that it has left."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple
from weakref import ref

import torch
from torch import nn

from conformance.watching.events import When
from conformance.watching.gauges.ledger import size_of
from conformance.watching.gauges.loads import LoadGauge
from conformance.watching.measures.state import Evaluated, WeightsSwapped
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import attributes_of, class_name
from conformance.watching.runtime.tensors import copy_some_values, learns, shape_of
from conformance.watching.runtime.torch_private import BUFFERS, without_overrides
from conformance.watching.sensors.loaders import OpenPass
from conformance.watching.sensors.models import is_training, keeps_statistics, modules_of, own_parameters
from conformance.watching.sensors.updaters import Updaters

_MOST_MODELS = 4
_MOST_LOOKS = 16
_FEWEST_UPDATES = 8
_NEARLY_ALL = 0.9


@dataclass
class _Probe:
    """One matrix of a model that is trained."""

    model: Callable[[], nn.Module | None]
    position: int
    """Among the model's matrices. A copy of the model has it there too."""
    first: torch.Tensor
    as_trained: torch.Tensor | None = None
    trained_at: tuple[int, int, int] = (0, 0, 0)
    """The number of updates, of loads and of optimizers, when `as_trained` was taken."""


class _Swap(NamedTuple):
    probe: _Probe
    as_evaluated: torch.Tensor
    when: When


class EvaluationGauge:
    def __init__(self, context: Context, courier: Courier, loads: LoadGauge, updaters: Updaters) -> None:
        self.swap: _Swap | None = None
        """An evaluation since the last backward pass, which may have had other weights."""
        self._context = context
        self._courier = courier
        self._loads = loads
        self._updaters = updaters
        self._probes: dict[int, _Probe] = {}
        self._looks_left = _MOST_LOOKS
        self._latest: tuple[int, OpenPass] | None = None

    def note_model(self, model: nn.Module, opened: OpenPass | None) -> None:
        """Say that an outermost module is about to run, on a batch of this pass."""
        self._loads.files.note_model(model)
        updates = self._context.position.updates
        if not self._looks_left or not self._context.sampling.may_copy():
            return
        if not updates and torch.is_grad_enabled():
            self._add_probe(model)
        if opened is None or opened.is_trained or updates < _FEWEST_UPDATES or self._latest == (id(model), opened):
            return
        # With gradients, it takes a batch without a backward pass to show an evaluation.
        if not torch.is_grad_enabled() or (opened.pulled > 1 and not is_training(model)):
            self._latest = id(model), opened
            self._look(model, opened)

    def _add_probe(self, model: nn.Module) -> None:
        if id(model) in self._probes or len(self._probes) >= _MOST_MODELS:
            return
        for position, tensor in enumerate(_matrices_of(model)):
            if learns(tensor) and (values := _some_values(tensor)) is not None:
                self._probes[id(model)] = _Probe(ref(model), position, values)
                return

    def note_training_so_far(self) -> None:
        """Say that a pass that trains has ended."""
        if not self._looks_left or not self._context.sampling.may_copy():
            return
        for probe in self._probes.values():
            if (model := probe.model()) is not None:
                probe.as_trained = _values_at(model, probe.position)
                probe.trained_at = self._counts()

    def _counts(self) -> tuple[int, int, int]:
        return self._context.position.updates, self._loads.loads, self._updaters.count_optimizers()

    def _look(self, model: nn.Module, opened: OpenPass) -> None:
        self._looks_left -= 1
        when = self._context.position.when(here())
        triples = []
        for probe in self._probes.values():
            now = _values_at(model, probe.position)
            trained = probe.model()
            is_another = trained is not None and trained is not model
            as_trained = _values_at(trained, probe.position) if is_another else probe.as_trained
            if now is not None and as_trained is not None:
                triples += [probe.first, now, as_trained]
                if trained is model and probe.trained_at == self._counts():
                    self.swap = _Swap(probe, now, when)
        statistics = self._statistics_beside_the_trained(model)
        name = class_name(model)
        identity = id(model)
        loader = opened.loader

        def deliver(values: list[list[float]]) -> None:
            compared = [values[start : start + 3] for start in range(0, len(triples), 3)]
            # Values that training has not moved, as those of an image's blank margin, tell nothing.
            has_first_weights = any(first == now != as_trained for first, now, as_trained in compared)
            has_no_statistics = False
            if statistics:
                bias, mean, trained_mean = values[len(triples) :]
                # The bias shows that it has learned, since the weight may begin at random.
                has_no_statistics = any(bias) and not any(mean) and any(trained_mean)
            self._context.emit(Evaluated(identity, name, loader, has_first_weights, has_no_statistics, when))

        self._courier.send([*triples, *statistics], deliver)

    def _statistics_beside_the_trained(self, model: nn.Module) -> list[torch.Tensor]:
        """For a copy of a trained model, return some of a normalization's bias and mean, and of the trained mean."""
        own = _first_normalization(model)
        trained = [other for probe in self._probes.values() if (other := probe.model()) is not None]
        original = next((layer for other in trained if (layer := _first_normalization(other)) is not None), None)
        if own is None or original is None or own is original or is_training(own):
            return []
        means = [attributes_of(layer).get(BUFFERS, {}).get("running_mean") for layer in (own, original)]
        tensors = [dict(own_parameters(own)).get("bias"), *means]
        copies = [values for tensor in tensors if (values := _some_values(tensor)) is not None]
        return copies if len(copies) == len(tensors) else []

    def confirm_swap(self) -> None:
        """Compare the weights of the latest evaluation with those before it, and with those that are trained now."""
        swap = self.swap
        self.swap = None
        if swap is None or not self._context.sampling.may_copy() or swap.probe.trained_at != self._counts():
            return
        model = swap.probe.model()
        now = _values_at(model, swap.probe.position)
        name = class_name(model)

        def deliver(values: list[list[float]]) -> None:
            before, evaluated, after = values
            # Weights that have become 0 were pruned.
            changed = sum(other not in (one, 0) for one, other in zip(before, evaluated, strict=False))
            if changed >= _NEARLY_ALL * len(before) and evaluated == after:
                self._context.emit(WeightsSwapped(name, swap.when))

        if now is not None and swap.probe.as_trained is not None:
            self._courier.send([swap.probe.as_trained, swap.as_evaluated, now], deliver)


def _matrices_of(model: nn.Module) -> Iterator[torch.Tensor]:
    parameters = (tensor for _, module in modules_of(model) for _, tensor in own_parameters(module))
    return (tensor for tensor in parameters if size_of(tensor) and len(shape_of(tensor) or ()) > 1)


def _values_at(model: nn.Module | None, position: int) -> torch.Tensor | None:
    return None if model is None else _some_values(next(islice(_matrices_of(model), position, None), None))


def _some_values(tensor: torch.Tensor | None) -> torch.Tensor | None:
    values = copy_some_values(tensor)
    with without_overrides():
        return values if values is not None and values.is_floating_point() else None


def _first_normalization(model: nn.Module) -> nn.Module | None:
    layers = (module for _, module in modules_of(model) if keeps_statistics(module))
    return next(layers, None)

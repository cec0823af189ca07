"""Keeps what a look at all of a model's modules has found, until modes or optimizers change."""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import ref

from torch import nn

from conformance.watching.bounds import KEPT, forget_oldest
from conformance.watching.events import Mode
from conformance.watching.runtime.places import users_call
from conformance.watching.runtime.static import class_name
from conformance.watching.runtime.tensors import learns
from conformance.watching.sensors.eval_parts import EvalPart, EvalParts
from conformance.watching.sensors.models import Models, Named, is_training, modules_of
from conformance.watching.sensors.modes import (
    has_only_frozen_norms,
    read_modes,
    trains_around_fixed_models,
    trains_only_a_head,
)
from conformance.watching.sensors.updaters import HeldParameter, Tracked, Updaters

_MOST_MODELS = 256


@dataclass
class Scan:
    """What a look at all of a model's modules has found."""

    model: Callable[[], nn.Module | None]
    valid_for: object
    mode: Mode
    members: frozenset[int]
    updaters: list[Tracked]
    parts_in_eval_mode: list[EvalPart]


class Scans:
    def __init__(self, models: Models, updaters: Updaters, eval_parts: EvalParts) -> None:
        self._models = models
        self._updaters = updaters
        self._eval_parts = eval_parts
        self._switches = 0
        self._eval_called_at: dict[int, tuple[Callable[[], nn.Module | None], str]] = {}
        self._scans: dict[int, Scan] = {}
        """By a model's id, like the table above."""
        self._wholes: dict[int, Callable[[], nn.Module | None]] = {}
        """By a layer's id, the model that it was put in eval mode with."""
        self._with_live_statistics: dict[int, None] = {}
        """The ids of the models whose frozen normalizations have run in training mode, and so are meant to."""

    def outdate(self) -> None:
        self._switches += 1

    def note_eval_call(self, model: nn.Module) -> None:
        self._eval_called_at[id(model)] = ref(model), users_call(passed_on_by=("train", "eval"))
        forget_oldest(self._eval_called_at, _MOST_MODELS)
        self._wholes |= dict.fromkeys((id(layer) for _, layer in modules_of(model)), ref(model))
        forget_oldest(self._wholes, KEPT)

    def of(self, outermost: nn.Module) -> Scan:
        model = self._models.unwrap(outermost)
        scan = self._scans.get(id(model))
        if scan is None or scan.model() is not model or scan.valid_for != self._key(model):
            scan = self._scans[id(model)] = self._read(outermost, model)
            forget_oldest(self._scans, _MOST_MODELS)
        return scan

    def of_whole(self, layer: nn.Module) -> Scan | None:
        """Return the scan of the model whose `eval()` has reached this layer, unless its parts are in different modes.

        A program that calls `model.forward(x)`, or another method of its model, shows only the calls of single layers.
        """
        whole = self._wholes.get(id(layer), type(None))()
        if whole is None:
            return None
        scan = self.of(whole)
        is_alike = not (scan.mode.in_eval if is_training(layer) else scan.mode.has_layer_in_training)
        return scan if is_alike and id(layer) in scan.members else None

    def _key(self, model: nn.Module) -> object:
        return self._switches, self._updaters.changes, self._eval_parts.changes, is_training(model)

    def _read(self, outermost: nn.Module, model: nn.Module) -> Scan:
        updaters = self._updaters
        learning = [named for named in self._models.add(outermost) if learns(named.parameter)]
        updaters.settle()
        hand = None
        if any(not updaters.is_owned(id(named.parameter)) for named in learning):
            hand = updaters.add_hand(model, class_name(model), self._parameters_in_slots)
            updaters.settle()

        def updaters_of(parameters: list[Named]) -> list[Tracked]:
            ids = [id(named.parameter) for named in parameters]
            by_hand = [hand] if hand is not None and not hand.ids.isdisjoint(ids) else []
            return [*updaters.owners_of(ids).values(), *by_hand]

        modes = read_modes(model)
        if modes.gathers_statistics and has_only_frozen_norms(model):
            self._with_live_statistics[id(model)] = None
            forget_oldest(self._with_live_statistics)
        in_eval: dict[int, str] = {}
        modules_in_eval: dict[int, frozenset[int]] = {}
        parts = []
        called_at = ""
        for label, module in modes.in_eval:
            inside = frozenset(id(inner) for _, inner in modules_of(module))
            own = [named for named in learning if id(named.module) in inside]
            if label in self._eval_parts.unfed or not (owners := updaters_of(own)):
                continue
            trained = {id(named.module) for named in own}
            optimized = {id(named.module) for named in own if updaters.is_owned(id(named.parameter))}
            if trains_only_a_head(module, trained) or trains_around_fixed_models(module, optimized):
                continue
            if has_only_frozen_norms(module) and id(model) not in self._with_live_statistics:
                continue
            for tracked in owners:
                in_eval.setdefault(tracked.number, label)
                modules_in_eval.setdefault(tracked.number, inside)
            tensors = [tensor for named in own for tensor in (named.parameter, named.stand_in) if tensor is not None]
            parts.append(EvalPart(label, frozenset(map(id, tensors)), tuple(named.slot for named in own)))
            switched, place = self._eval_called_at.get(id(module), (type(None), ""))
            called_at = called_at or (place if switched() is module else "")
        mode = Mode(
            id(model),
            in_eval,
            modes.in_training,
            modes.has_layer_in_training,
            modes.matters,
            called_at,
            modules_in_eval,
            frozenset(id(module) for _, module in modules_of(model) if is_training(module)),
            modes.gathers_statistics,
            modes.has_statistics,
        )
        members = frozenset(id(module) for _, module in modules_of(model))
        return Scan(ref(model), self._key(model), mode, members, updaters_of(learning), parts)

    def _parameters_in_slots(self, model: nn.Module) -> list[HeldParameter]:
        parameters = self._models.parameters_of(model)
        found = {id(named.parameter): named for named in parameters if named.slot.tensor() is named.parameter}
        return [HeldParameter(named.parameter, named.slot) for named in found.values()]

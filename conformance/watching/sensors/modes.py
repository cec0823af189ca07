"""Reads which parts of a model are in which mode."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import nn

from conformance.watching.runtime.static import attributes_of, class_attribute, class_name, code_of, is_a, module_of
from conformance.watching.runtime.tensors import learns
from conformance.watching.sensors.models import children_of, is_training, keeps_statistics, modules_of, own_parameters


class Modes(NamedTuple):
    in_eval: list[tuple[str, nn.Module]]
    """The outermost parts that are in eval mode as a whole, each with its label."""
    in_training: str
    has_layer_in_training: bool
    matters: bool
    gathers_statistics: bool
    has_statistics: bool


def read_modes(model: nn.Module) -> Modes:
    modules = dict(modules_of(model))
    modes_inside: defaultdict[str, set[bool]] = defaultdict(set)
    for path, layer in modules.items():
        if _depends_on_mode(layer):
            for outer in _paths_down_to(path):
                modes_inside[outer].add(is_training(layer))
    in_eval = []
    in_training = ""
    covered: set[str] = set()
    for path, part in modules.items():
        modes = modes_inside[path]
        # A single layer in another mode than its model is a choice: frozen statistics, or dropout at prediction.
        if (path and not (modes and children_of(part))) or not covered.isdisjoint(_paths_down_to(path)):
            continue
        label = f"{class_name(model)}.{path}".removesuffix(".")
        if is_training(part) and True in modes:
            in_training = in_training or label
        elif not is_training(part) and True not in modes:
            covered.add(path)
            in_eval.append((label, part))
    norms = [layer for layer in modules.values() if keeps_statistics(layer)]
    of_all = modes_inside[""]
    return Modes(in_eval, in_training, True in of_all, bool(of_all), any(map(is_training, norms)), bool(norms))


def has_only_frozen_norms(part: nn.Module) -> bool:
    """Return whether the only layers that depend on the mode are normalizations whose parameters were frozen."""
    layers = [layer for _, layer in modules_of(part) if _depends_on_mode(layer)]
    return bool(layers) and all(map(_is_frozen_norm, layers))


def _is_frozen_norm(layer: nn.Module) -> bool:
    tensors = [tensor for _, tensor in own_parameters(layer)]
    return keeps_statistics(layer) and bool(tensors) and not any(map(learns, tensors))


def trains_only_a_head(part: nn.Module, trained: Collection[int]) -> bool:
    """Return whether all layers that depend on the mode are in a frozen backbone, ahead of those that are trained.

    That is a linear probe, which is meant to run in eval mode. `trained` has the ids of the modules that learn.
    """
    modules = list(modules_of(part))
    start = next((index for index, (_, module) in enumerate(modules) if id(module) in trained), 0)
    around_head = set(_paths_down_to(modules[start][0]))
    frozen = [index for index in range(start) if own_parameters(modules[index][1])]
    layers = [(index, path) for index, (path, module) in enumerate(modules) if _depends_on_mode(module)]
    for index, path in layers:
        if index >= start or path in around_head:
            return False
        # Dropout between the backbone and the head belongs to the module that holds it.
        if index > max(frozen, default=-1) and path.rpartition(".")[0] in around_head:
            return False
    return bool(layers)


def trains_around_fixed_models(part: nn.Module, trained: Collection[int]) -> bool:
    """Return whether the part's own parameters are all that is trained, as a prompt or a temperature around a model."""
    inner = [child for _, child in children_of(part) if any(_depends_on_mode(layer) for _, layer in modules_of(child))]
    return set(trained) == {id(part)} and not _depends_on_mode(part) and bool(inner) and all(map(children_of, inner))


def _paths_down_to(path: str) -> Iterator[str]:
    words = path.split(".")
    return (".".join(words[:end]) for end in range(len(words) + 1))


def _depends_on_mode(module: nn.Module) -> bool:
    if is_a(module, torch.jit.ScriptModule):  # It keeps only its class's name, and its constants.
        is_dropout = "Dropout" in getattr(module, "original_name", "") and bool(getattr(module, "p", None))
        return is_dropout or bool(getattr(module, "track_running_stats", False))
    kind = type(module)
    settings = attributes_of(module)
    if keeps_statistics(module):
        return True
    if is_a(module, nn.RNNBase) and settings.get("num_layers") == 1:
        return False  # Its dropout is between its layers.
    if module_of(kind).startswith("torch.nn"):
        rate = settings.get("p" if "Dropout" in class_name(module) else "dropout")
        return (type(rate) in (int, float) and rate != 0) or is_a(module, nn.RReLU)
    code = code_of(class_attribute(kind, "forward"))
    names = code.co_names if code else ()
    return is_a(module, nn.Dropout) or ("training" in names and _drops_values(module, names))


def _drops_values(module: nn.Module, names: Collection[str]) -> bool:
    """Return whether code with these names drops values itself. A layer that it calls is judged on its own."""
    dropping = {name for name in names if "drop" in name.lower()} - dict(children_of(module)).keys()
    rates = [rate for name in dropping if type(rate := attributes_of(module).get(name)) in (int, float)]
    return any(rates) if rates else bool(dropping)

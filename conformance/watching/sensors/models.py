"""Knows the models that have run, and reads their structure without calling any of their methods."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import nn

from conformance.watching.bounds import forget_oldest
from conformance.watching.runtime.static import attributes_of, class_name, is_a
from conformance.watching.runtime.tensors import learns
from conformance.watching.runtime.torch_private import CHILDREN, COMPILED_MODULE, PARAMETERS
from conformance.watching.sensors.engines import Engine, EngineLayout
from conformance.watching.sensors.listener import Listener

_MOST_MODELS = 256
_RECENT = 16
"""How many of the models that ran last are searched for changes at each epoch."""
settings_of: Callable[[nn.Module], dict[str, Any]] = vars(nn.Module)["__dict__"].__get__
"""As `attributes_of`, and quicker: a loop may call `train()` at every step."""


class Slot(NamedTuple):
    """Where a parameter is kept. It refers weakly to the holder, and not at all to the tensor."""

    holder: Callable[[], Any]
    read: Callable[[Any, Any], torch.Tensor | None]
    key: Any

    def tensor(self) -> torch.Tensor | None:
        """Return what is there now."""
        holder = self.holder()
        return None if holder is None else self.read(holder, self.key)


class Named(NamedTuple):
    """One parameter of a model."""

    parameter: torch.Tensor
    name: str
    module: nn.Module
    slot: Slot
    stand_in: torch.Tensor | None = None


def is_training(module: nn.Module) -> bool:
    training = settings_of(module).get("training")
    if training is None and is_a(module, torch.jit.ScriptModule):
        training = module.training
    elif training is None and (inner := compiled_from(module)) is not None:
        training = is_training(inner)
    return training is not False


def keeps_statistics(module: object) -> bool:
    """Return whether a layer is a normalization with running statistics."""
    return attributes_of(module).get("track_running_stats") is True


def children_of(module: nn.Module) -> list[tuple[str, nn.Module]]:
    children = settings_of(module).get(CHILDREN, {})
    return [(name, child) for name, child in children.items() if child is not None]


def modules_of(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module once, with its path, as `named_modules` does. The first few cost little in any model."""
    yield "", model
    seen = {id(model)}
    waiting = [("", iter(list(settings_of(model).get(CHILDREN, {}).items())))]
    while waiting:
        prefix, siblings = waiting[-1]
        for name, module in siblings:
            if module is None or id(module) in seen:
                continue
            seen.add(id(module))
            yield prefix + name, module
            if children := settings_of(module).get(CHILDREN):
                waiting.append((f"{prefix}{name}.", iter(list(children.items()))))
                break
        else:
            waiting.pop()


def own_parameters(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    parameters = settings_of(module).get(PARAMETERS, {})
    return [(name, tensor) for name, tensor in parameters.items() if tensor is not None]


def all_parameters(model: nn.Module) -> list[torch.Tensor]:
    """Return the parameters of a model and of all the modules in it."""
    return [tensor for _, module in modules_of(model) for _, tensor in own_parameters(module)]


def compiled_from(module: nn.Module) -> nn.Module | None:
    if class_name(module) != "OptimizedModule":
        return None
    return dict(children_of(module)).get(COMPILED_MODULE)


def _parameter_named(module: nn.Module, name: str) -> torch.Tensor | None:
    parameters = settings_of(module).get(PARAMETERS, {})
    return parameters[name] if name in parameters else None  # noqa: SIM401 (a script's table has no `get`)


@dataclass
class _Known:
    outermost: Callable[[], nn.Module | None]
    """The model, or the wrapper through which it is called."""
    learning: int
    """A hash of which of its parameters take gradients."""


class Models:
    def __init__(self, engines: Sequence[Engine]) -> None:
        self.listener = Listener()
        self.is_data_parallel = False
        self.is_sharded = False
        self.hides_gradients = False
        self.same_batch_as: set[int] = set()
        self.local_names: set[str] = set()
        """Those of the parameters that `DistributedDataParallel` is told to ignore."""
        self._engines = engines
        self._has_kept = False
        """Whether an engine has put anything in the place of a parameter."""
        self._known: dict[int, _Known] = {}
        """By the model's id. The one that was read last is last."""

    def unwrap(self, module: nn.Module) -> nn.Module:
        """Return the user's model inside any wrappers of torch's or of an engine's."""
        if is_a(module, nn.DataParallel) or is_a(module, nn.parallel.DistributedDataParallel):
            inner = dict(children_of(module)).get("module")
        else:
            inner = compiled_from(module)
        for engine in self._engines:
            inner = engine.unwrap(module) if inner is None else inner
        return module if inner is None else self.unwrap(inner)

    def add(self, outermost: nn.Module) -> list[Named]:
        """Take note of a model that has run, and return its parameters."""
        model = self.unwrap(outermost)
        known = self._known.pop(id(model), None)
        earlier = None if known is None else known.outermost()
        if earlier is not None and outermost is model:  # A trainer calls the model from inside its wrapper.
            outermost = earlier
        parameters = self.parameters_of(outermost)
        if not parameters:
            return parameters
        learning = self._hash_of_learning(outermost) if known is None or earlier is None else known.learning
        self._known[id(model)] = _Known(ref(outermost), learning)
        forget_oldest(self._known, _MOST_MODELS)
        self.listener.model_read(model, parameters)
        return parameters

    def note_wrapper(self, module: nn.Module) -> None:
        if is_a(module, nn.parallel.DistributedDataParallel) and torch.distributed.is_initialized():
            group = attributes_of(module)["process_group"]
            self.is_data_parallel |= group.size() == torch.distributed.get_world_size()
            ignored = attributes_of(module).get("parameters_to_ignore", ())
            self.local_names.update(f"{class_name(self.unwrap(module))}.{name}" for name in ignored)

    def parameters_of(self, outermost: nn.Module) -> list[Named]:
        """Return a model's parameters as optimizers hold them, whatever an engine has put in their place."""
        layout = EngineLayout()
        if self._engines:
            with_wrappers = [module for _, module in modules_of(outermost)]
            for engine in self._engines:
                engine.describe(with_wrappers, layout)
        self.is_data_parallel |= layout.is_data_parallel
        self.is_sharded |= layout.is_sharded
        self.hides_gradients |= layout.hides_gradients
        self.same_batch_as |= layout.same_batch_as
        self._has_kept |= bool(layout.kept)
        kept: dict[int, dict[str, tuple[torch.Tensor, torch.Tensor | None]]] = {}
        for entry in layout.kept:
            kept.setdefault(id(entry.module), {})[entry.name] = entry.parameter, entry.stand_in
        model = self.unwrap(outermost)
        found = []
        for path, module in modules_of(model):
            own = {name: (tensor, None) for name, tensor in own_parameters(module)} | kept.get(id(module), {})
            prefix = f"{class_name(model)}.{path}".removesuffix(".")
            for name, (parameter, stand_in) in own.items():
                slot = Slot(ref(module), _parameter_named, name)
                found.append(Named(parameter, f"{prefix}.{name}", module, slot, stand_in))
        return found

    def have_changed(self) -> bool:
        """Return whether other parameters take gradients than when this was last asked."""
        has_changed = False
        for known, model in self._alive()[-_RECENT:]:
            learning = self._hash_of_learning(model)
            has_changed |= learning != known.learning
            known.learning = learning
        return has_changed

    def by_id(self) -> dict[int, Named]:
        """Return the models' parameters, by their ids."""
        models = sorted((self.parameters_of(model) for _, model in self._alive()), key=len)
        return {id(named.parameter): named for parameters in models for named in parameters}  # The outermost name wins.

    def _alive(self) -> list[tuple[_Known, nn.Module]]:
        return [(known, model) for known in self._known.values() if (model := known.outermost()) is not None]

    def _hash_of_learning(self, outermost: nn.Module) -> int:
        if self._has_kept:
            tensors = [named.parameter for named in self.parameters_of(outermost)]
        else:  # The same, at a third of the cost in each epoch.
            tables = [settings_of(module).get(PARAMETERS, {}) for _, module in modules_of(outermost)]
            tensors = [tensor for table in tables for _, tensor in table.items() if tensor is not None]
        return hash(tuple(map(id, filter(learns, tensors))))

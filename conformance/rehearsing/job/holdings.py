"""Names what a job keeps, alike in every run. It describes that, keeps a copy of it, and puts such a copy back."""

import copy
import warnings
from collections import Counter as Tally
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from conformance.rehearsing.job.generators import Generators
from conformance.rehearsing.job.inventory import take_inventory
from conformance.rehearsing.messages import Counter, Plateau, State, TensorRole, Value
from conformance.watching.recording.digests import combine, local_part, summarize
from conformance.watching.runtime.static import class_name, module_of
from conformance.watching.sensors.models import Models, modules_of, own_parameters

_FORECAST_STEPS = 1000
_LARGEST_VARIABLE = 2**16


class HeldTensor(NamedTuple):
    tensor: torch.Tensor
    role: TensorRole
    is_used: bool = False


class Holdings:
    """The tensors, optimizers and generators that the job has at one moment, each under its name."""

    def __init__(self, models: Models, stepped: Sequence[Optimizer], used: Collection[int]) -> None:
        """Look now. `stepped` has the optimizers that have stepped, and `used` the ids of the modules in training."""
        self._inventory = inventory = take_inventory()
        self.generators = Generators(inventory.generators)
        self.tensors: dict[str, HeldTensor] = {}
        self.names: dict[int, str] = {}
        """By the id of a tensor or a module."""
        optimizers = list({id(optimizer): optimizer for optimizer in (*inventory.optimizers, *stepped)}.values())
        self._trained = {id(tensor): tensor for optimizer in optimizers for tensor in _parameters(optimizer)}
        self.modules: dict[str, nn.Module] = {}
        self._paths: dict[str, str] = {}
        """By a trained model's title, the variable that holds it."""
        for path, outermost in inventory.modules.items():
            self._add_model(path, models.unwrap(outermost), used, has_optimizer=bool(optimizers))
        self._add_loose_parameters()
        self.optimizers = {self.name_of(optimizer): optimizer for optimizer in optimizers}
        self._add_shadows()

    def name_of(self, optimizer: Any) -> str:
        """Return an optimizer's name, which goes by its parameters."""
        names = sorted(self.names.get(id(tensor), "a tensor") for tensor in _parameters(optimizer))
        return f"{class_name(optimizer)} of {names[0] if names else 'nothing'}"

    def knows(self, optimizer: Any) -> bool:
        return all(id(tensor) in self._trained for tensor in _parameters(optimizer))

    def trained(self) -> list[torch.Tensor]:
        return [held.tensor for held in self.tensors.values() if held.role is TensorRole.TRAINED]

    def digest_of_weights(self) -> int:
        return combine(map(summarize, self.trained())).digest

    def _add_model(self, path: str, model: nn.Module, used: Collection[int], *, has_optimizer: bool) -> None:
        """Name a model's layers and tensors. A trained model goes by its class, and another by its variable."""
        if id(model) in self.names:
            return
        members = list(modules_of(model))
        parameters = [tensor for _, module in members for _, tensor in own_parameters(module)]
        if not has_optimizer:
            self._trained |= {id(tensor): tensor for tensor in parameters if tensor.requires_grad}
        is_trained = any(id(tensor) in self._trained for tensor in parameters)
        is_used = is_trained or any(id(module) in used for _, module in members)
        title = path
        if is_trained:  # Which variable is found first depends on where the program stands.
            titles = (class_name(model) + f"#{number}" * (number > 1) for number in count(1))
            title = next(title for title in titles if title not in self.modules)
            self._paths[title] = path
        for inner_path, module in members:
            prefix = ".".join(filter(None, (title, inner_path)))
            self.names.setdefault(id(module), prefix)
            self.modules[prefix] = module
            for name, tensor in own_parameters(module):
                role = TensorRole.TRAINED if id(tensor) in self._trained else TensorRole.WEIGHT
                self._add(f"{prefix}.{name}", HeldTensor(tensor, role, is_used))
            if not module_of(type(module)).startswith("torchmetrics"):
                left_out = vars(module).get("_non_persistent_buffers_set", ())
                for name, tensor in module.named_buffers(recurse=False):
                    self._add(
                        f"{prefix}.{name}",
                        HeldTensor(tensor, TensorRole.CACHE if name in left_out else TensorRole.BUFFER, is_used),
                    )

    def _add(self, name: str, held: HeldTensor) -> None:
        if id(held.tensor) not in self.names and not nn.parameter.is_lazy(held.tensor):
            self.names[id(held.tensor)] = name
            self.tensors[name] = held

    def _add_loose_parameters(self) -> None:
        loose = [tensor for identity, tensor in self._trained.items() if identity not in self.names]
        for number, tensor in enumerate(loose):
            self._add(f"parameter {number} outside any module", HeldTensor(tensor, TensorRole.TRAINED, is_used=True))

    def _add_shadows(self) -> None:
        """Add the lists and dicts that have a tensor of its own for most parameters of a trained model."""
        trained = self.trained()
        shapes = Tally(tensor.shape for tensor in trained)
        taken = {_address(held.tensor) for held in self.tensors.values()}
        states = [entries for optimizer in self.optimizers.values() for entries in self._state_of(optimizer).values()]
        taken |= {_address(entry) for entries in states for entry in entries.values() if torch.is_tensor(entry)}
        sizes = Tally(name.partition(".")[0] for name, held in self.tensors.items() if held.role is TensorRole.TRAINED)
        least = max(min(2, len(trained)), min(sizes.values(), default=0) // 2, 1)
        for path, collection in self._inventory.collections.items():
            own = {key: tensor for key, tensor in collection.items() if _address(tensor) not in taken}
            alike = (Tally(tensor.shape for tensor in own.values()) & shapes).total()
            is_of_gradients = "grad" in path.lower()
            if alike >= least and alike > len(own) / 3 and not is_of_gradients:
                for key, tensor in own.items():
                    self._add(f"{path}[{key!r}]", HeldTensor(tensor, TensorRole.WEIGHT))

    def describe(self, counter: Counter | None, *, forecast: bool = False) -> State:
        """Return the state as digests. With `forecast`, it has the rates that the schedulers will set too."""
        values = dict(self._variables())
        size = 0
        for name, held in self.tensors.items():
            summary = summarize(held.tensor)
            values[name] = Value(role=held.role, digest=summary.digest, norm=summary.norm, is_used=held.is_used)
            size += held.tensor.numel() * held.tensor.element_size()
        for title, optimizer in self.optimizers.items():
            for name, entries in self._state_of(optimizer).items():
                for key, entry in entries.items():
                    if isinstance(entry, torch.Tensor | int | float):
                        summary = summarize(torch.as_tensor(entry))
                        value = Value(
                            role=TensorRole.OPTIMIZER, digest=summary.digest, norm=summary.norm, optimizer=title
                        )
                        values[f"{class_name(optimizer)}'s `{key}` of {name}"] = value
        schedulers = self._outermost_schedulers()
        return State(
            values=values,
            held_in={title: path for title, path in self._paths.items() if self._has_namesake(title)},
            weights=sum(value.digest for value in values.values() if value.role is TensorRole.TRAINED) % 2**32,
            gradients=combine(summarize(tensor.grad) for tensor in self.trained()).norm,
            scalers=[scaler.state_dict() for scaler in self._inventory.scalers if scaler.is_enabled()],
            plateaus={
                title: Plateau(scores_seen=plateau.last_epoch, best=plateau.best, bad_scores=plateau.num_bad_epochs)
                for title, plateau in schedulers.items()
                if isinstance(plateau, ReduceLROnPlateau)
            },
            forecasts={title: self._forecast(scheduler) for title, scheduler in schedulers.items() if forecast},
            counter=counter,
            random=self.generators.digests(),
            size=size,
        )

    def _has_namesake(self, title: str) -> bool:
        return "#" in title or f"{title}#2" in self._paths

    def _variables(self) -> Iterator[tuple[str, Value]]:
        for path, variable in self._inventory.variables.items():
            if isinstance(variable, torch.Tensor):
                if id(variable) not in self.names and not nn.parameter.is_lazy(variable):
                    is_small = variable.numel() <= _LARGEST_VARIABLE
                    yield path, Value(role=TensorRole.VARIABLE, digest=summarize(variable).digest if is_small else 0)
            elif isinstance(variable, np.ndarray):
                if variable.size <= _LARGEST_VARIABLE and variable.dtype != object:
                    yield path, Value(role=TensorRole.VARIABLE, digest=crc32(variable.tobytes()))
            else:
                text = f"{variable:.6g}" if isinstance(variable, float) else str(variable)
                yield path, Value(role=TensorRole.VARIABLE, digest=crc32(repr(variable).encode()), text=text)

    def _state_of(self, optimizer: Optimizer) -> dict[str, dict[str, Any]]:
        """Return an optimizer's state by the names of its parameters."""
        state = vars(optimizer).get("state", {})
        return {self.names[id(key)]: entries for key, entries in state.items() if id(key) in self.names}

    def _outermost_schedulers(self) -> dict[str, LRScheduler]:
        """Return each optimizer's scheduler, if it has just one, or one that steps the others."""
        schedulers = self._inventory.schedulers
        inner = {id(part) for scheduler in schedulers for part in vars(scheduler).get("_schedulers", ())}
        outer = [
            scheduler for scheduler in schedulers if id(scheduler) not in inner and hasattr(scheduler, "optimizer")
        ]
        titles = [self.name_of(_unwrapped(scheduler.optimizer)) for scheduler in outer]
        return {title: scheduler for title, scheduler in zip(titles, outer, strict=True) if titles.count(title) == 1}

    def _forecast(self, scheduler: LRScheduler) -> list[float]:
        """Return the rates that a copy of one of torch's schedulers sets, step by step."""
        if isinstance(scheduler, ReduceLROnPlateau) or not module_of(type(scheduler)).startswith("torch."):
            return []
        groups = [
            {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
            for group in scheduler.optimizer.param_groups
        ]
        stand_in = torch.optim.SGD([torch.zeros(1)])
        stand_in.param_groups = groups
        shared = {id(module): module for module in self.modules.values()} | {id(scheduler.optimizer): stand_in}
        rates = []
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # A schedule may refuse to pass its end.
            twin = copy.deepcopy(scheduler, shared)
            for _ in range(_FORECAST_STEPS):
                twin.step()
                rates.append(sum(float(group["lr"]) for group in groups))
        return rates

    def keep(self, path: Path) -> None:
        """Write the tensors, flags, optimizers' states and scalers to a file, for `restore`."""
        kept = {
            "tensors": {name: local_part(held.tensor).detach() for name, held in self.tensors.items()},
            "learns": {name: held.tensor.requires_grad for name, held in self.tensors.items()},
            "modes": {name: module.training for name, module in self.modules.items()},
            "optimizers": {title: self._state_of(optimizer) for title, optimizer in self.optimizers.items()},
            "scalers": [scaler.state_dict() for scaler in self._inventory.scalers],
        }
        try:
            torch.save(kept, path)
        except Exception:  # An optimizer's state can be anything. The restart is then not put right at this point.
            path.unlink(missing_ok=True)

    def restore(self, path: Path) -> None:
        """Put back all that `keep` has kept, but for the buffers that no checkpoint is meant to have."""
        kept = torch.load(path, weights_only=False)
        for name, held in self.tensors.items():
            values = kept["tensors"].get(name)
            target = local_part(held.tensor)
            if values is None or held.role is TensorRole.CACHE or values.shape != target.shape:
                continue
            if summarize(values) != summarize(target):
                target.data.copy_(values)
            if held.tensor.is_leaf and held.tensor.requires_grad != kept["learns"][name]:
                held.tensor.requires_grad_(kept["learns"][name])
        for name, module in self.modules.items():
            module.training = kept["modes"].get(name, module.training)
        for title, optimizer in self.optimizers.items():
            for name, entries in kept["optimizers"].get(title, {}).items():
                if name in self.tensors:
                    optimizer.state[self.tensors[name].tensor] = entries
        for scaler, state in zip(self._inventory.scalers, kept["scalers"], strict=False):
            if state and scaler.state_dict() != state:
                scaler.load_state_dict(state)


def _unwrapped(optimizer: Any) -> Any:
    return optimizer if "param_groups" in vars(optimizer) else getattr(optimizer, "optimizer", optimizer)


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _address(tensor: torch.Tensor) -> int:
    try:
        return local_part(tensor).untyped_storage().data_ptr()
    except (RuntimeError, ValueError):  # It is sparse, or has no values yet.
        return id(tensor)

"""Calls a copy of a module again, with the arguments of a real call or with changed ones."""

import copy
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from conformance.watching.recording.digests import tensors_in
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.places import defined_at, here
from conformance.watching.runtime.static import class_name

Change = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class ModelCall:
    """A real call of a module, with copies of its arguments."""

    model: nn.Module
    args: Arguments
    kwargs: Keywords
    place: str
    autocast: tuple[str, torch.dtype] | None

    @classmethod
    def of(cls, model: nn.Module, args: Arguments, kwargs: Keywords) -> "ModelCall":
        """Take down a call that is about to be made."""
        devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        autocast = (devices[-1], torch.get_autocast_dtype(devices[-1])) if devices else None
        args, kwargs = changed((args, kwargs), lambda tensor: tensor.detach().clone())
        return cls(model, args, kwargs, defined_at(type(model).forward) or here(), autocast)

    @property
    def inputs(self) -> list[torch.Tensor]:
        return tensors_in([self.args, self.kwargs])


class LayerOutput(NamedTuple):
    name: str
    place: str
    output: torch.Tensor


class ReplayResult(NamedTuple):
    outputs: list[torch.Tensor]
    layers: list[LayerOutput]
    """In the order in which they returned."""


class ForwardReplay:
    """Makes one call again and again on a copy of its module, so that the job's own stays as it is."""

    def __init__(self, call: ModelCall) -> None:
        self.call = call
        self.name = class_name(call.model)
        self._autocast: tuple[str, torch.dtype] | None = None
        self._copy = _copy_of(call.model)
        self._is_stateful = False
        try:
            first = self.run()
        except RuntimeError:  # Its inputs may have the lower precision.
            self._autocast = call.autocast
            first = self.run()
        self._is_stateful = any(map(self.differs, first.outputs, self.run().outputs))

    def run(
        self,
        change: Change = torch.clone,
        *,
        seed: int = 0,
        training: bool = False,
        inside: AbstractContextManager[Any] | None = None,
    ) -> ReplayResult:
        """Call the copy with each tensor of the arguments changed. Dropout layers are off in either mode."""
        model = _copy_of(self.call.model) if self._is_stateful or training else self._copy
        model.train(training)
        layers: list[LayerOutput] = []
        handles = []
        for name, module in model.named_modules():
            if "Dropout" in class_name(module) and training:
                module.eval()
            if name and not isinstance(module, torch.jit.ScriptModule):
                handles.append(module.register_forward_hook(_keeping(f"{self.name}.{name}", layers)))
        args, kwargs = changed((self.call.args, self.call.kwargs), change)
        autocast = torch.autocast(*self._autocast) if self._autocast else nullcontext()
        torch.manual_seed(seed)
        try:
            with torch.set_grad_enabled(inside is not None), _without_autocast(), autocast, inside or nullcontext():
                outputs = tensors_in(model(*args, **kwargs))
        finally:
            for handle in handles:
                handle.remove()
        return ReplayResult([output.detach() for output in outputs], layers)

    def differs(self, before: torch.Tensor, after: torch.Tensor) -> bool:
        """Return whether two results differ by more than rounding."""
        if before.shape != after.shape:
            return True
        if not before.numel():
            return False
        is_coarse = self._autocast is not None or (before.is_floating_point() and before.element_size() < 4)
        tolerance = 2e-5
        if is_coarse:
            tolerance = 3e-2
        elif before.is_cuda:
            tolerance = 2e-3  # A card multiplies with ten bits.
        before, after = (torch.nan_to_num(tensor.double(), 0.0, 0.0, 0.0) for tensor in (before, after))
        scale = before.abs()[before.abs() < 1e4]  # Masked logits say nothing of the others' size.
        return bool((before - after).abs().max() > tolerance * (scale if scale.numel() else before.abs()).max() + 1e-12)


def _without_autocast() -> AbstractContextManager[Any]:
    return torch.autocast("cuda" if torch.cuda.is_initialized() else "cpu", enabled=False)


def _keeping(name: str, layers: list[LayerOutput]) -> Callable[..., None]:
    def keep(module: nn.Module, args: Arguments, output: Any) -> None:
        for tensor in tensors_in(output)[:1]:
            layers.append(LayerOutput(name, here(), tensor.detach().clone()))

    return keep


def _copy_of(model: nn.Module) -> nn.Module:
    """Return a deep copy that shares what cannot be copied, such as a trainer or a result that is part of a graph."""
    shared: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if name in ("_trainer", "trainer"):
                shared[id(value)] = value
            if name not in ("_trainer", "trainer", "_parameters"):
                for tensor in tensors_in(value):
                    if tensor.grad_fn is not None:
                        shared[id(tensor)] = tensor.detach().clone()
    return copy.deepcopy(model, shared)


def changed(value: Any, change: Change) -> Any:
    """Return a batch or some arguments with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(changed(item, change) for item in value))
    if type(value) in (list, tuple):
        return type(value)(changed(item, change) for item in value)
    if isinstance(value, MutableMapping):
        twin: Any = copy.copy(value)
        for key, item in value.items():
            twin[key] = changed(item, change)
        return twin
    return value

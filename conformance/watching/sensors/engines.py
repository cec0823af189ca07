"""What the sensors ask about a model or a loader that a library has taken over."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch


class Kept(NamedTuple):
    """A module's parameter, as an engine keeps it for the optimizer."""

    module: torch.nn.Module
    name: str
    parameter: torch.Tensor
    stand_in: torch.Tensor | None = None
    """What takes its place in forward and backward passes."""


@dataclass
class EngineLayout:
    """How engines have laid a model out. Each fills in what it knows."""

    kept: list[Kept] = field(default_factory=list)
    is_data_parallel: bool = False
    """Whether all ranks train this one model."""
    is_sharded: bool = False
    """Whether plain tensors hold only this rank's share of the weights."""
    hides_gradients: bool = False
    """Whether the parameters' gradients are taken away or replaced from a forward pass until the backward pass ends."""
    same_batch_as: set[int] = field(default_factory=set)
    """The ranks that split each layer with this one."""


class Engine:
    """The answers for a library that does nothing special."""

    def unwrap(self, module: torch.nn.Module) -> torch.nn.Module | None:
        """Return the user's model, if this module is the library's wrapper around it."""
        return None

    def describe(self, modules: Iterable[torch.nn.Module], layout: EngineLayout) -> None:
        """Add to `layout` what the library has done to a model with these modules, wrappers included."""

    def tells_mode_of(self, model: torch.nn.Module) -> bool:
        """Return whether the model's `training` flags mean nothing, and the integration announces its mode."""
        return False

    def is_sound_sampler(self, kind: type) -> bool:
        """Return whether this sampler of the library's only hands on what another has drawn."""
        return False

    def is_fetching_for_all_ranks(self) -> bool:
        """Return whether the pass that now begins fetches the other ranks' batches too."""
        return False

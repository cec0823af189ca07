"""Pieces of a checkpoint that are too small for a file each."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from reference_trainer._base.errors import warn_inexact
from reference_trainer._base.position import Position
from reference_trainer._base.ranks import OneRank
from reference_trainer._base.settings import Settings
from reference_trainer._base.signals import Signals
from reference_trainer._base.stop_requests import StopRequests
from reference_trainer.module import Module


@dataclass
class Gradients:
    """The gradients of an open accumulation window."""

    module: Module
    settings: Settings
    position: Position
    ranks: OneRank
    are_restored: bool = False

    def state_dict(self) -> dict[str, Any]:
        in_window = self.position.resume_point().is_inside_window(self.settings.accumulate_grad_batches)
        # Under manual optimization, only the module knows whether it is accumulating.
        if in_window or not self.module.automatic_optimization:
            return self.ranks.gradient_state(self._parameters())
        return self.ranks.gradient_state([])

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.are_restored = self.ranks.load_gradient_state(self._parameters(), saved)

    def _parameters(self) -> list[Tensor]:
        groups = (group for optimizer in self.settings.optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]]


@dataclass
class InterruptedStop:
    """The program's request to stop, kept only if a signal ended the run before the request did.

    A program that has stopped itself may well be resumed to train on. One that a signal cut off has yet to stop.
    """

    requests: StopRequests
    signals: Signals

    def state_dict(self) -> dict[str, Any]:
        return {"stop_requested": bool(self.signals.caught_here or self.signals.received) and self.requests.by_program}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved.get("stop_requested"):
            self.requests.assign(True)


@dataclass
class ReplacedOptimizers:
    """Hands the restored state on to optimizers that replace the configured ones.

    Some programs make their optimizers anew in `on_train_start`, which would drop the state that was restored.
    """

    settings: Settings
    is_habit: bool = False
    """Whether the run does so from its first start on. One that only does it on resuming means to start them afresh."""
    is_resumed: bool = False

    @contextmanager
    def train_start(self) -> Iterator[None]:
        optimizers = list(self.settings.optimizers)
        schedulers = [config.scheduler for config in self.settings.lr_scheduler_configs]
        yield
        if self.settings.optimizers == optimizers:
            return
        if not self.is_resumed:
            self.is_habit = True
        elif not (self.is_habit and self._hand_over(optimizers, schedulers)):
            warn_inexact("`on_train_start` has replaced an optimizer that held the checkpoint's state")

    def _hand_over(self, optimizers: list[Any], schedulers: list[Any]) -> bool:
        """Give the new optimizers and schedulers the state of these old ones. Return whether it fits."""
        new = [*self.settings.optimizers, *(config.scheduler for config in self.settings.lr_scheduler_configs)]
        old = [*optimizers, *schedulers]
        if list(map(type, new)) != list(map(type, old)):
            return False
        try:
            for successor, state in zip(new, [holder.state_dict() for holder in old], strict=True):
                successor.load_state_dict(state)
        except ValueError:  # The groups of parameters differ.
            return False
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"replaces_optimizers": self.is_habit}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.is_habit = saved.get("replaces_optimizers", False)
        self.is_resumed = True

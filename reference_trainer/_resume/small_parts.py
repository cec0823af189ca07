"""Pieces of a checkpoint that are too small for a file each."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from reference_trainer._base.position import Position
from reference_trainer._base.settings import Settings
from reference_trainer._base.signals import Signals
from reference_trainer._base.stop_requests import StopRequests


@dataclass
class Gradients:
    """Those of an open accumulation window."""

    module: Any
    settings: Settings
    position: Position

    def state_dict(self) -> dict[str, Any]:
        in_window = self.position.resume_point().is_inside_window(self.settings.accumulate_grad_batches)
        matter = in_window or not self.module.automatic_optimization  # Only it knows whether it is accumulating.
        return {"gradients": [each.grad for each in self._parameters()] if matter else []}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for parameter, gradient in zip(self._parameters(), saved.get("gradients", ()), strict=False):
            parameter.grad = None if gradient is None else gradient.to(parameter.device, parameter.dtype)

    def _parameters(self) -> list[Tensor]:
        groups = (group for optimizer in self.settings.optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]]


@dataclass
class InterruptedStop:
    """A program that has stopped itself may well be resumed to train on. One that a signal cut off has yet to stop."""

    requests: StopRequests
    signals: Signals

    def state_dict(self) -> dict[str, Any]:
        return {"stop_requested": bool(self.signals.caught_here or self.signals.received) and self.requests.by_program}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved.get("stop_requested"):
            self.requests.assign(True)

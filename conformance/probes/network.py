"""A model small enough to train by hand."""

from typing import Any

import torch
from torch import Tensor

from conformance.ledger import Ledger
from conformance.scenario import arithmetic
from conformance.trace import BatchId, Kind


class Network(torch.nn.Module):
    """Writes its backward passes and its optimizer's steps to the ledger."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(arithmetic.INITIAL_WEIGHTS))
        self.frozen = torch.nn.Identity()
        self.frozen.train(not ledger.scenario.frozen_part)
        self._ledger = ledger

    def forward(self, batches: tuple[BatchId, ...]) -> Tensor:
        """The loss of a batch, summed over its parts."""
        loss = self.weight.sum() * 0
        for batch in batches:
            inputs, target = arithmetic.example(batch.number)
            loss = loss + (self.weight @ self.weight.new_tensor(inputs) - target) ** 2
        if loss.requires_grad:
            loss.register_hook(self._note_backward)
        return loss

    def _note_backward(self, gradient: Tensor) -> None:
        self._ledger.add(Kind.BACKWARD)

    def build_optimizer(self) -> torch.optim.Optimizer:
        optimizer = torch.optim.SGD(self.parameters(), lr=arithmetic.LEARNING_RATE, momentum=arithmetic.MOMENTUM)
        optimizer.register_step_post_hook(self._note_update)
        return optimizer

    def _note_update(self, *step_arguments: Any) -> None:
        self._ledger.add(Kind.UPDATE)

    def modes(self) -> dict[str, bool]:
        return {
            "training": self.training,
            "frozen part training": self.frozen.training,
            "grad": torch.is_grad_enabled(),
        }

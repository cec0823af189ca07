"""A model small enough to train by hand."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import _LRScheduler

from conformance.ledger import Ledger
from conformance.scenario import arithmetic, builtins, models
from conformance.trace import BatchId, Event, Kind


class HalvingSchedule(_LRScheduler):  # Trainers from before torch 2 know no other base class.
    """Works each rate out from its own count of steps, so that it shows if its state is lost."""

    def get_lr(self) -> list[Any]:
        return [rate * arithmetic.DECAY**self.last_epoch for rate in self.base_lrs]


class _EvaluatesTwice(torch.optim.SGD):
    """Calls its closure twice in each step, as L-BFGS may."""

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            closure()
        return super().step(closure)


class _EvaluatesWithoutGradients(torch.optim.SGD):
    """Calls its closure with grad mode off."""

    def step(self, closure: Any = None) -> Any:
        with torch.no_grad():
            loss = closure()
        super().step()
        return loss


_OPTIMIZERS = {None: torch.optim.SGD, "twice": _EvaluatesTwice, "without gradients": _EvaluatesWithoutGradients}


class _Backbone(torch.nn.Module):
    def __init__(self, *, keeps_statistics: bool) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=()):
            self.linear = torch.nn.Linear(4, 2)
        self.linear.weight.data = torch.tensor(models.LINEAR_WEIGHTS)
        self.linear.bias.data = torch.tensor(models.LINEAR_BIAS)
        self.norm = torch.nn.BatchNorm1d(2) if keeps_statistics else torch.nn.LayerNorm(2, eps=1.0)

    def forward(self, number: int) -> Tensor:
        """A loss whose gradient reaches every parameter."""
        outputs: Tensor = self.norm(self.linear(torch.tensor(models.backbone_inputs(number))).tanh())
        return (outputs - torch.arange(6.0).reshape(3, 2) / 4).square().mean()


class Network(torch.nn.Module):
    """Writes its backward passes and its optimizer's steps to the ledger."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(arithmetic.INITIAL_WEIGHTS))
        self.frozen = torch.nn.Identity()
        self.frozen.train(not ledger.scenario.frozen_part)
        self._ledger = ledger
        if ledger.scenario.counts_updates:
            self.register_buffer("updates", torch.tensor(0))
        if backbone := ledger.scenario.backbone:
            self.backbone = _Backbone(keeps_statistics=backbone.keeps_statistics).requires_grad_(not backbone.frozen)

    def reset_weights(self) -> None:
        with torch.no_grad():
            self.weight.copy_(torch.tensor(arithmetic.INITIAL_WEIGHTS))
            for counter in self.buffers():
                counter.zero_()

    def count_updates(self) -> int | None:
        """Return the updates behind the weights, if the scenario counts them. The count goes into checkpoints."""
        return int(self.get_buffer("updates")) if self._ledger.scenario.counts_updates else None

    def score(self) -> float:
        """Return what checkpoints are ranked by, and what early stopping watches."""
        updates = self.count_updates() or 0
        return math.nan if updates == self._ledger.scenario.diverges_at else builtins.score(updates)

    def number_format(self) -> dict[str, Any]:
        """Return the type that a matrix product has here, and the weights as that product sees them."""
        product = self.weight @ torch.eye(2).to(self.weight)
        return {"dtype": str(product.dtype), "weights": product.tolist(), "grad": product.requires_grad}

    def forward(self, batches: tuple[BatchId, ...]) -> Tensor:
        """Return the loss of a batch, summed over its parts."""
        loss = self.weight.sum() * 0
        for batch in batches:
            inputs, target = arithmetic.example(batch.number)
            # Autocast leaves these operations alone, so the weights can be worked out by hand under any precision.
            loss = loss + ((self.weight * self.weight.new_tensor(inputs)).sum() - target) ** 2
            if self._ledger.scenario.backbone:
                loss = loss + self.backbone(batch.number)
            if batch.stage == "train" and batch.number == self._ledger.scenario.overflowing_batch:
                loss = loss * 1e38
        if loss.requires_grad:
            loss.register_hook(self._note_backward)
        return loss

    def _note_backward(self, gradient: Tensor) -> None:
        self._ledger.add(Kind.BACKWARD, scale=float(gradient))

    def build_optimizer(self) -> torch.optim.Optimizer:
        scenario = self._ledger.scenario
        rate = arithmetic.LEARNING_RATE
        optimizer: torch.optim.Optimizer
        if scenario.backbone and scenario.backbone.optimizer == "adam":
            optimizer = torch.optim.Adam(self._to_optimize(), lr=rate)
        else:
            optimizer = _OPTIMIZERS[scenario.closure](self._to_optimize(), lr=rate, momentum=arithmetic.MOMENTUM)
        optimizer.register_step_post_hook(self._after_step)
        return optimizer

    def _to_optimize(self) -> list[Any]:
        """Return the parameters, or the groups of them, that the optimizer gets."""
        backbone = self._ledger.scenario.backbone
        if backbone and backbone.optimizer == "groups":
            return [{"params": [self.weight]}, {"params": self.backbone.parameters(), "lr": 0.02, "weight_decay": 0.1}]
        return [
            parameter
            for parameter in self.parameters()
            if parameter.requires_grad or not (backbone and backbone.trainable_only)
        ]

    def _after_step(self, *step_arguments: Any) -> None:
        self.note_update()

    def build_scaler(self) -> torch.amp.GradScaler:
        """Return a scaler whose scale changes every few steps, so that it shows if its state is lost."""
        return torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=3)

    def note_update(self) -> Event:
        if self._ledger.scenario.counts_updates:
            self.get_buffer("updates").add_(1)
        return self._ledger.add(Kind.UPDATE)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the state, or raise where the scenario wants a save to fail."""
        if self._ledger.current_call.save_fails and self._ledger.select(Kind.SAVE, call=self._ledger.call):
            self._ledger.add(Kind.FAULT, "saving")
            raise OSError("planted in saving")
        return super().state_dict(*args, **kwargs)

    def modes(self) -> dict[str, bool]:
        return {
            "training": self.training,
            "frozen part training": self.frozen.training,
            "grad": torch.is_grad_enabled(),
        }

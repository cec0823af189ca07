"""Scores one batch, on its device. Call these functions in `values.unseen`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance.watching.measures.figures import Quantity
from conformance.watching.runtime.static import is_a
from conformance.watching.runtime.tensors import readable

_OPERATORS = {
    "cross_entropy": ("cross_entropy_loss", "weight", "reduction", "ignore_index", "label_smoothing"),
    "nll_loss": ("nll_loss_nd", "weight", "reduction", "ignore_index"),
    "binary_cross_entropy": ("binary_cross_entropy", "weight", "reduction"),
    "binary_cross_entropy_with_logits": ("binary_cross_entropy_with_logits", "weight", "pos_weight", "reduction"),
    "mse_loss": ("mse_loss", "reduction"),
    "l1_loss": ("l1_loss", "reduction"),
    "smooth_l1_loss": ("smooth_l1_loss", "reduction", "beta"),
    "huber_loss": ("huber_loss", "reduction", "delta"),
}
"""By a function of `torch.nn.functional`: its operator, and the arguments that follow the input and the target."""
LOSS_FUNCTIONS = frozenset(_OPERATORS)
_OF_CLASSES = ("cross_entropy", "nll_loss")
_MEAN = 1
_SUM = 2
_TOP = 5
_MOST_COMPARED = 2**22
"""Top-5 and the pairs are left out where they would take more values than this."""


class Score(NamedTuple):
    quantity: Quantity
    mean: Tensor
    samples: int
    terms: Tensor | int
    is_mean: bool = True


def scores_of_loss(function: str, given: Mapping[str, Any]) -> list[Score]:
    """Return the loss that a function is about to compute from these arguments, and the accuracy if it has one."""
    operator, *names = _OPERATORS[function]
    reduction = given["reduction"]
    if type(reduction) is not str:
        return []
    is_mean = reduction == "mean"
    settings = {**given, "reduction": _MEAN if is_mean else _SUM}
    arguments = [settings[name] for name in ("input", "target", *names)]
    plain = [_plain(value) for value in arguments]
    is_lost = any(value is None and before is not None for value, before in zip(plain, arguments, strict=True))
    has_weights_in_python = "weight" not in names and given.get("weight") is not None
    inputs, targets = plain[:2]
    if is_lost or has_weights_in_python or type(inputs) is not Tensor or type(targets) is not Tensor:
        return []
    if not inputs.dim() or not inputs.numel() or (function not in _OF_CLASSES and inputs.shape != targets.shape):
        return []
    try:
        loss = getattr(torch.ops.aten, operator)(*plain)
    except (RuntimeError, IndexError, ValueError, TypeError):
        return []  # The program's own call is about to raise that.
    terms: Tensor | int = inputs.numel()
    hits: list[Score] = []
    if function in _OF_CLASSES:
        if inputs.dim() < 2:
            return []
        terms = inputs.numel() // inputs.shape[1]
        if not targets.is_floating_point():
            counted = targets != given["ignore_index"]
            terms = counted.sum()
            hits = _of_classes(inputs, targets, counted)
    elif function.startswith("binary"):
        hits = _of_decisions(inputs > (0 if function.endswith("logits") else 0.5), targets)
    mean = loss.float() if is_mean else loss.float() / terms
    return [Score(Quantity.LOSS, mean, len(inputs), terms, is_mean), *hits]


def scores_of_result(result: Tensor, labels: Tensor, *, are_logits: bool) -> list[Score]:
    """Return the accuracy of a model's result, if that has a row of scores for each of the batch's labels.

    `are_logits` says that a single score is known to be no probability.
    """
    if not result.is_floating_point() or result.dim() not in (1, 2) or len(result) != len(labels) or not result.numel():
        return []
    labels = labels.to(result.device, non_blocking=True)
    if result.numel() > len(labels):
        return _of_classes(result, labels, torch.ones_like(labels, dtype=torch.bool))
    result = result.flatten()
    if are_logits:
        return _of_decisions(result > 0, labels)
    are_probabilities = (result.min() >= 0) & (result.max() <= 1)
    return _of_decisions(result > 0.5 * are_probabilities, labels)


def _plain(value: Any) -> Any:
    """Return an argument in a form that runs none of the user's code, or `None`."""
    if is_a(value, Tensor):
        tensor = readable(value)
        return None if tensor is None else tensor.detach()
    return value if type(value) is int or type(value) is float else None


def _of_classes(scores: Tensor, targets: Tensor, counted: Tensor) -> list[Score]:
    terms = counted.sum()
    predicted = scores.argmax(1)
    found = [Score(Quantity.ACCURACY, ((predicted == targets) & counted).sum() / terms, len(scores), terms)]
    if scores.dim() == 2 and scores.shape[1] > _TOP and scores.numel() <= _MOST_COMPARED:
        is_among = (scores.topk(_TOP).indices == targets[:, None]).sum(1) * counted
        found.append(Score(Quantity.TOP_5, is_among.sum() / terms, len(scores), terms))
    return found + _of_pairs(predicted, targets)


def _of_decisions(decisions: Tensor, targets: Tensor) -> list[Score]:
    accuracy = Score(Quantity.ACCURACY, (decisions == targets).sum() / targets.numel(), len(targets), targets.numel())
    return [accuracy, *_of_pairs(decisions, targets)]


def _of_pairs(predicted: Tensor, targets: Tensor) -> list[Score]:
    samples = len(targets)
    if targets.numel() != samples or samples**2 > _MOST_COMPARED:
        return []
    pairs = (predicted.reshape(-1, 1) == targets.reshape(1, -1)).sum()
    return [Score(Quantity.PAIRS, pairs / samples, samples, samples**2)]

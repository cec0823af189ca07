"""The larger model of the scenarios that compare whole states, and the hyperparameters that it is built with."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from conformance.scenario.arithmetic import INITIAL_WEIGHTS

State = dict[str, dict[str, list[float]]]
"""All the numbers of a run, by part and then by name.

The parts are `weights`, `buffers`, `trainability`, `optimizer`, `schedule` and `callbacks`.
"""

LINEAR = "backbone.linear."
NORM = "backbone.norm."
LINEAR_WEIGHTS = ((0.3, -0.7, 0.2, 0.9), (-0.4, 0.6, 0.8, -0.1))
LINEAR_BIAS = INITIAL_WEIGHTS
"""Two parameters start out equal, as many do in a real model, so that one is not taken for the other."""

HYPERPARAMETERS: dict[str, Any] = {"width": 7, "label": "first", "rate": 1e-08, "sizes": [2, 3], "cap": None}
DATA_HYPERPARAMETERS: dict[str, Any] = {"source": "train.csv", "share": 0.25}
OVERRIDDEN: dict[str, Any] = {"width": 9}
"""What a user passes beside a checkpoint, in place of what it holds."""
EDITED: dict[str, Any] = {"width": 9, "label": "second", "rate": 0.5, "sizes": [4], "cap": 3}
"""What a user writes into a file of hyperparameters."""


@dataclass(frozen=True)
class Backbone:
    """A linear layer and a batch normalisation beside the model's own weight. They add a term to each loss."""

    optimizer: Literal["sgd", "adam", "groups"] = "sgd"
    """With `groups`, the backbone has a group of its own, with another rate and a weight decay."""
    keeps_statistics: bool = True
    """Otherwise the normalisation is over each sample, and has no buffers."""
    frozen: bool = False
    """Its parameters start without `requires_grad`. The optimizer has them all the same."""
    trainable_only: bool = False
    """The optimizer gets just the parameters that need a gradient when it is built."""


def backbone_inputs(number: int) -> list[list[float]]:
    """Return the three samples that the backbone gets for a loader's batch."""
    return [[math.sin(1 + number + 2 * sample + column**2) for column in range(4)] for sample in range(3)]


def norm_input_mean(weights: dict[str, list[float]], number: int) -> list[float]:
    """Return the mean, over a batch, of what the normalisation gets under these weights."""
    flat = weights[LINEAR + "weight"]
    samples = backbone_inputs(number)
    means = []
    for row, bias in zip((flat[:4], flat[4:]), weights[LINEAR + "bias"], strict=True):
        sums = [bias + sum(weight * value for weight, value in zip(row, sample, strict=True)) for sample in samples]
        means.append(sum(map(math.tanh, sums)) / len(samples))
    return means

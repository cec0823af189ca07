"""The graph of one backward pass."""

from functools import cached_property
from typing import Any

import torch

from conformance.watching.runtime.tensors import leaves_of


class Graph:
    """Finds the tensors on which a backward pass leaves gradients.

    It is walked only if someone asks for its leaves. Keep it no longer than the backward pass's own call.
    """

    def __init__(self, roots: Any) -> None:
        self._roots = roots

    @cached_property
    def leaves(self) -> list[torch.Tensor]:
        return leaves_of(self._roots)

    @cached_property
    def leaf_ids(self) -> frozenset[int]:
        return frozenset(map(id, self.leaves))

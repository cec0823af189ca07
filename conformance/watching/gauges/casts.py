"""Finds copies of weights in autocast's cache that outlast updates. It is emptied only when autocast is left."""

from typing import Any

import torch

from conformance.watching.gauges.ledger import ParameterLedger
from conformance.watching.measures.parameters import StaleCast
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.nodes import LEAF, inputs_of, is_torchs, kind_of, nodes_of, walk
from conformance.watching.runtime.places import here
from conformance.watching.runtime.tensors import version_of

_MARK = "hook-conformance cast"
_MOST_LOOKS = 12
_NEAR = 256
"""How many nodes before the loss are searched."""
_STALE = 4
"""In updates that change the weight. One block may rightly be around a step that has a few."""


class CastGauge:
    def __init__(self, context: Context, ledger: ParameterLedger) -> None:
        self.looks_left = _MOST_LOOKS
        self._context = context
        self._ledger = ledger
        self._looked_at = -1

    def before_backward(self, roots: Any) -> None:
        """Look at one graph after each of the first updates."""
        position = self._context.position
        if position.updates == self._looked_at:
            return
        self._looked_at = position.updates
        self.looks_left -= 1
        if not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            return
        for node in walk(nodes_of(roots), _NEAR):
            source = inputs_of(node)[0] if is_torchs(node) and kind_of(node) == "ToCopy" else None
            if source is None or kind_of(source) != LEAF or not (name := self._ledger.module_of(source.variable)):
                continue
            version = version_of(source.variable)
            version_then, updates_then = node.metadata.setdefault(_MARK, (version, position.updates))
            if min(version - version_then, position.updates - updates_then) >= _STALE:
                self.looks_left = 0
                self._context.emit(StaleCast(name, position.when(here())))
                return

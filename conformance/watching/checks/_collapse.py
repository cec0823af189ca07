"""Finds a model, or an activation in it, whose results have stopped depending on the sample."""

from dataclasses import dataclass

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Finding
from conformance.watching.measures.layers import Varieties, Variety
from conformance.watching.words import listed

_FEWEST_LOOKS = 2
_FIX = "Look at the scale of the inputs and of the first weights, and lower the rate."


@dataclass
class _Constant:
    """The latest looks at a module, if it was constant in all of them."""

    first: Variety
    looks: int = 0


class Collapse:
    def __init__(self) -> None:
        self._constant: dict[int, _Constant] = {}

    def note_look(self, event: Varieties) -> None:
        varied = {call.module for call in event.calls if not call.is_constant}
        for module, call in {call.module: call for call in event.calls}.items():
            if module in varied:
                self._constant.pop(module, None)
            else:
                self._constant.setdefault(module, _Constant(call)).looks += 1
        forget_oldest(self._constant)

    def finding(self) -> Finding | None:
        lasting = [constant.first for constant in list(self._constant.values()) if constant.looks >= _FEWEST_LOOKS]
        if not lasting:
            return None
        layers = [call for call in lasting if not call.is_model]
        named = layers or lasting
        seen = f"{listed(call.name for call in named)} has given one result for all samples of a batch from here on"
        if layers:
            seen += ", so it is dead or saturated"
        return Finding(seen, named[0].when, is_note=True, fix=_FIX)

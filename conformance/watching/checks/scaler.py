from collections.abc import Iterator
from dataclasses import dataclass

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.events import When
from conformance.watching.measures.numbers import ScaledUpdate, ScaleUpdate

_FIRST_OVERFLOWS = 24
"""So many halvings take the default scale far below 1, where no gradient can have overflowed because of it."""
_NEARLY_ALL = 0.8
_MANY = 0.25


@dataclass
class _Scaler:
    scale: float
    steps: int = 0
    skipped: int = 0
    in_a_row: int = 0
    row_began: When | None = None


class Scaler(Check):
    id = "outcome/scaler"
    holds = "A gradient scaler lets the updates through."
    needs = "a `GradScaler`"
    fails_when = "It skips nearly all updates, or an optimizer steps on scaled gradients without it"
    sound = "The first overflows, and one now and then"
    harm = "The model stands still while the run goes on, or its updates are thousands of times too large."
    fix = "Step with `scaler.step(optimizer)`. If it skips, run what overflows in float32, or use bfloat16."

    def set_up(self) -> None:
        self._scalers: dict[int, _Scaler] = {}
        self._bypass: ScaledUpdate | None = None

    @on(ScaledUpdate)
    def _bypassed(self, event: ScaledUpdate) -> None:
        self._bypass = self._bypass or event

    @on(ScaleUpdate)
    def _scale(self, event: ScaleUpdate) -> None:
        self.observed = True
        scaler = self._scalers.setdefault(event.scaler, _Scaler(event.scale))
        forget_oldest(self._scalers)
        scaler.steps += 1
        if event.scale < scaler.scale or not event.scale:
            scaler.skipped += 1
            scaler.in_a_row += 1
            if scaler.in_a_row == 1:
                scaler.row_began = event.when
        else:
            if 0 < scaler.in_a_row == scaler.steps - 2 and event.scale >= 1:  # It has come down from its first scale.
                scaler.steps = scaler.skipped = 0
            scaler.in_a_row = 0
        scaler.scale = event.scale

    def findings(self) -> Iterator[Finding]:
        if self._bypass is not None and not self._scalers:  # Beside a scaler that works, it has a loss of its own.
            yield Finding(f"{self._bypass.updater.name} stepped on gradients that were still scaled", self._bypass.when)
        for scaler in list(self._scalers.values()):
            if scaler.row_began is None or scaler.skipped < _FIRST_OVERFLOWS:
                continue
            seen = f"the scaler skipped {scaler.skipped:,} of {scaler.steps:,} updates"
            seen += f", and its scale is {scaler.scale:.3g}"
            share = (scaler.skipped - _FIRST_OVERFLOWS) / max(1, scaler.steps - _FIRST_OVERFLOWS)
            is_stuck = scaler.in_a_row >= _FIRST_OVERFLOWS or share >= _NEARLY_ALL
            if is_stuck and scaler.scale < 1:
                yield Finding(seen, scaler.row_began)
            elif share >= _MANY or scaler.scale < 1e-3:
                yield Finding(seen, scaler.row_began, is_note=True)

"""TorchTNT's units and callbacks."""

import sys
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any
from weakref import ref

from torch.utils import data

from conformance.watching.events import Prefetched
from conformance.watching.integration import Integration
from conformance.watching.integrations._hooks import HookedCall, WrappedHook, own_methods, wrap_entry_point
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.reading import peek
from conformance.watching.runtime.spans import Fetching
from conformance.watching.runtime.static import is_a, module_of
from conformance.watching.runtime.tensors import first_tensor, identity_of
from conformance.watching.sensors.loaders import fetch_row
from conformance.watching.sensors.passes import dataset_of

_LOOPS = {
    "_train_impl": ("fit", "train"),
    "_evaluate_impl": ("validate", "eval"),
    "_predict_impl": ("predict", "predict"),
}
"""Each loop's entry point in the profile, and its phase in the names of TorchTNT's hooks."""
_TRANSFER = "move_data_to_device"
_PHASES = {
    **dict.fromkeys(("train_step", "eval_step", "compute_loss"), "forward"),
    _TRANSFER: "transfer",
    "step_lr_scheduler": "optimizer",
}


class TorchTNT(Integration):
    modules = ("torchtnt.framework",)
    packages = ("torchtnt",)

    def attach(self, module: ModuleType) -> None:
        # The public functions have been imported by name, and each of their modules has its own name for the loops.
        for name in ("train", "fit", "evaluate", "predict"):
            if (inner := sys.modules.get(f"{module.__name__}.{name}")) is not None:
                for loop in _LOOPS.keys() & vars(inner).keys():
                    wrap_entry_point(self, inner, loop, partial(self._begin, loop))

    def _begin(self, loop: str, arguments: dict[str, Any]) -> HookedCall:
        self.context.position.name_trainer("torchtnt", sys.modules["torchtnt"].__version__)
        self.context.spans.add_phases(_PHASES)
        entry_point, phase = _LOOPS[loop]
        state, unit, handler, *_ = arguments.values()
        return _Loop(self, entry_point, phase, getattr(state, f"{phase}_state").dataloader, unit, handler)


@dataclass
class _Pass:
    number: int = 0
    iterator: Any = None
    batches_before: int = 0
    transfers: int = 0
    steps: int = 0


class _Loop(HookedCall):
    def __init__(
        self, integration: TorchTNT, entry_point: str, phase: str, loader: Any, unit: Any, handler: Any
    ) -> None:
        super().__init__(integration, f"[Trainer].{entry_point}")
        self._stage = "val" if phase == "eval" else phase
        self._unit = unit
        is_map = is_a(loader, data.DataLoader) and not is_a(dataset_of(loader), data.IterableDataset)
        self._restarts = is_map or any(is_a(loader, kind) for kind in (list, tuple, range))
        self._pass = _Pass()
        self._fetching: Fetching | None = None
        self._ahead: deque[tuple[Hashable, int]] = deque(maxlen=4)
        """The batches that have been transferred and not yet used, each with the number of its pass."""
        self._add_unit(unit, phase)
        tables = [table for table in vars(handler).values() if is_a(table, dict)]
        callbacks = {id(callback): callback for table in tables for group in table.values() for callback in group}
        for callback in callbacks.values():
            for name in own_methods(callback, lambda kind: module_of(kind).endswith("framework.callback")):
                if name.startswith("on_"):
                    self.wrap("Callback", callback, name)

    def _add_unit(self, unit: Any, phase: str) -> None:
        for name in own_methods(unit, lambda kind: module_of(kind).endswith((".unit", "typing", "abc"))):
            if name.startswith("on_") or name in ("compute_loss", "step_lr_scheduler"):
                self.wrap("Module", unit, name)
        if step := self.wrap("Module", unit, f"{phase}_step"):
            step.before = self._before_step
            step.after = self._after_step
        if fetch := self.wrap("Module", unit, f"get_next_{phase}_batch"):
            fetch.row = f"{fetch_row(self._stage)}_next"
            fetch.before = self._before_fetch
            fetch.after = self._after_fetch
        if transfer := self.wrap("Module", unit, _TRANSFER):
            transfer.after = self._after_transfer

    @property
    def stage(self) -> str:
        return self._stage

    def counters(self) -> tuple[int, int]:
        progress = peek(self._unit, "train_progress")
        return (0, 0) if progress is None else (progress.num_epochs_completed, progress.num_steps_completed)

    def _before_fetch(self, _: WrappedHook, args: Arguments) -> None:
        self._fetching = self.context.spans.start_fetch("")
        if not self._is_current(args[1]):
            self._pass = _Pass(self._pass.number + 1, _handle_of(args[1]), self.context.position.batches)

    def _is_current(self, iterator: object) -> bool:
        known = self._pass.iterator
        return (known() if type(known) is ref else known) is iterator

    def _after_fetch(self, _: WrappedHook, result: object, error: BaseException | None) -> None:
        if self._fetching is not None:
            self.context.spans.stop_fetch(self._fetching)
            self._fetching = None
        current = self._pass
        is_untouched = (
            not (current.transfers or current.steps) and self.context.position.batches == current.batches_before
        )
        if type(error) is StopIteration and self._restarts and self.stepped_stages and is_untouched:
            self._emit_prefetched(current.number - 1, is_batch=False)

    def _after_transfer(self, _: WrappedHook, batch: Any, error: BaseException | None) -> None:
        if error is None and self._fetching is not None:
            self._pass.transfers += 1
            self._ahead.append((_identity_of(batch), self._pass.number))

    def _before_step(self, _: WrappedHook, args: Arguments) -> None:
        self.step_stage = self._stage
        self._pass.steps += 1
        given = _identity_of(args[1]) if len(args) > 1 else None
        while self._ahead:
            batch, fetched_in = self._ahead.popleft()
            if batch == given:
                self._emit_prefetched(fetched_in, is_batch=True)
                break
        self.count_step(self._stage)

    def _after_step(self, *_: object) -> None:
        self.step_stage = None

    def _emit_prefetched(self, fetched_in: int, *, is_batch: bool) -> None:
        position = self.context.position
        position.ask_trainer()
        when = position.when(self.called_at)
        self.context.emit(Prefetched(self._stage, fetched_in, self._pass.number, is_batch, self._restarts, when))


def _handle_of(iterator: Any) -> Any:
    """Return a weak reference, since an iterator may own workers. A list's takes none, and owns nothing."""
    try:
        return ref(iterator)
    except TypeError:
        return iterator


def _identity_of(batch: object) -> Hashable:
    tensor = first_tensor(batch)
    return id(batch) if tensor is None else identity_of(tensor)

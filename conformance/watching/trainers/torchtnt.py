"""TorchTNT's units and callbacks."""

import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch.utils import data

from conformance.watching.loaders import fetch_row
from conformance.watching.trainers.hooks import Hook, HookedCall, Parts, own_methods, patch_entry_point

_LOOPS = {
    "_train_impl": ("fit", "train"),
    "_evaluate_impl": ("validate", "eval"),
    "_predict_impl": ("predict", "predict"),
}
_TRANSFER = "move_data_to_device"
_PHASES = {
    **dict.fromkeys(("train_step", "eval_step", "compute_loss"), "forward"),
    **{_TRANSFER: "transfer", "step_lr_scheduler": "optimizer"},
}


def attach(parts: Parts, package: Any) -> None:
    def begin(loop: str, arguments: dict[str, Any]) -> _Call:
        parts.session.trainer = "torchtnt", sys.modules["torchtnt"].__version__
        parts.session.recorder.phases |= _PHASES
        return _Call(parts, *_LOOPS[loop], *list(arguments.values())[:3])

    # The public functions have been imported by name, and each module holds its own reference to the loops.
    for module in filter(
        None, (sys.modules.get(f"{package.__name__}.{each}") for each in ("train", "fit", "evaluate", "predict"))
    ):
        for loop in _LOOPS.keys() & vars(module).keys():
            patch_entry_point(parts, module, loop, lambda arguments, each=loop: begin(each, arguments))


class _Call(HookedCall):
    def __init__(self, parts: Parts, entry_point: str, phase: str, state: Any, unit: Any, handler: Any) -> None:
        super().__init__(parts, f"[Trainer].{entry_point}")
        self.stage, self._unit = "val" if phase == "eval" else phase, unit
        loader = getattr(state, f"{phase}_state").dataloader
        self._restarts = isinstance(loader, Sequence) or (
            isinstance(loader, data.DataLoader) and not isinstance(loader.dataset, data.IterableDataset)
        )
        self._iterator: Any = None
        self._passes = self._steps_in_pass = self._fetches_in_pass = self._pulled_before = 0
        self._ahead: deque[tuple[Any, int]] = deque(maxlen=4)
        """The batches that have been transferred and not yet used, each with its pass."""
        for name in own_methods(unit, lambda kind: kind.__module__.endswith((".unit", "typing", "abc"))):
            if name.startswith("on_") or name in ("compute_loss", "step_lr_scheduler"):
                self.wrap("Module", unit, name)
        self.wrap("Module", unit, f"{phase}_step", self._before_step, self._after_step)
        self.wrap(
            "Module", unit, f"get_next_{phase}_batch", self._before_fetch, self._after_fetch
        ).row = f"{fetch_row(self.stage)}_next"
        if hasattr(unit, _TRANSFER):
            self.wrap("Module", unit, _TRANSFER, None, self._after_transfer)
        held = [each for table in vars(handler).values() if isinstance(table, dict) for each in table.values()]
        for callback in {id(each): each for group in held for each in group}.values():
            for name in own_methods(callback, lambda kind: kind.__module__.endswith("framework.callback")):
                if name.startswith("on_"):
                    self.wrap("Callback", callback, name)

    def position(self) -> tuple[int, int]:
        progress = getattr(self._unit, "train_progress", None)
        return (progress.num_epochs_completed, progress.num_steps_completed) if progress else (0, 0)

    def _before_fetch(self, hook: Hook, args: Any, _: Any) -> None:
        self.loaders.is_fetching = True
        if args[1] is not self._iterator:
            self._iterator, self._passes, self._steps_in_pass, self._fetches_in_pass = args[1], self._passes + 1, 0, 0
            self._pulled_before = self.session.batches

    def _after_fetch(self, hook: Hook, _: Any, error: BaseException | None) -> None:
        self.loaders.is_fetching = False
        is_untouched = not self._fetches_in_pass and self.session.batches == self._pulled_before
        if (
            isinstance(error, StopIteration)
            and self._restarts
            and self.steps
            and not self._steps_in_pass
            and is_untouched
        ):
            self.count_step(0, **self._origin(self._passes - 1))

    def _after_transfer(self, hook: Hook, batch: Any, error: BaseException | None) -> None:
        if error is None and self.loaders.is_fetching:
            self._fetches_in_pass += 1
            self._ahead.append((batch, self._passes))

    def _before_step(self, hook: Hook, args: Any, _: Any) -> None:
        self.in_step, self._steps_in_pass = True, self._steps_in_pass + 1
        origin: dict[str, Any] = {}
        while self._ahead and not origin:
            batch, fetched_in = self._ahead.popleft()
            if len(args) > 1 and batch is args[1]:
                origin = self._origin(fetched_in)
        self.count_step(**origin)

    def _origin(self, fetched_in: int) -> dict[str, Any]:
        self.session.catch_up()
        when = self.session.when(self.called_at)
        return {"fetched_in": fetched_in, "current": self._passes, "restarts": self._restarts, "when": when}

    def _after_step(self, *_: object) -> None:
        self.in_step = False

"""Logs how many batches, samples, items and floating-point operations a run gets through in a second."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer.callbacks.callback import Callback
from reference_trainer.module import Module, session_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


class _Totals(NamedTuple):
    """What a stage has done so far, on this rank."""

    time: float = 0.0
    batches: int = 0
    samples: int = 0
    items: int = 0
    flops: float = 0


class ThroughputMonitor(Callback):
    """Sends the loggers a row of totals every `log_every_n_steps`, with rates once `window_size` batches have run.

    Training's time leaves out validation. A module with `flops_per_batch` gets `flops_per_sec` too.

    Args:
        batch_size_fn: Gives the number of samples in a batch.
        length_fn: Gives the number of items in a batch, such as tokens.
        available_flops: What one device can do in a second, of which `mfu` is the share that is used.
    """

    peak_finders: ClassVar[list[Callable[[torch.device, torch.dtype], float | None]]] = []
    """Each gives `available_flops` for a device. `replace_lightning` adds Lightning's table."""

    def __init__(
        self,
        batch_size_fn: Callable[[Any], int],
        length_fn: Callable[[Any], int] | None = None,
        *,
        window_size: int = 100,
        separator: str = "/",
        available_flops: float | None = None,
    ) -> None:
        super().__init__()
        if window_size < 2:
            raise MisconfigurationException(f"`window_size` must be a whole number from 2 up, not {window_size!r}.")
        self.batch_size_fn = batch_size_fn
        self.length_fn = length_fn
        self.available_flops = available_flops
        self._window_size = window_size
        self._separator = separator
        self._windows: dict[str, deque[_Totals]] = {}
        self._evaluated: Counter[str] = Counter()
        self._clock = 0.0

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        dtypes = {"64": torch.float64, "16": torch.float16, "bf16": torch.bfloat16}
        dtype = dtypes.get(trainer.precision.partition("-")[0], torch.float32)
        for find in self.peak_finders[:1]:
            self.available_flops = self.available_flops or find(trainer.strategy.root_device, dtype)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._start(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._start(trainer)

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._start(trainer)

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._start(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, *_: Any) -> None:
        session = session_of(trainer)
        self._count(trainer, pl_module, batch)
        if session.position.closes_window and session.loggers.step_row_due():
            session.loggers.send(self._row(trainer), default_step=session.position.logger_step)

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, *_: Any) -> None:
        self._after_evaluation_batch(trainer, pl_module, batch)

    def on_test_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, *_: Any) -> None:
        self._after_evaluation_batch(trainer, pl_module, batch)

    def on_predict_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, *_: Any) -> None:
        self._after_evaluation_batch(trainer, pl_module, batch)

    def _start(self, trainer: Trainer) -> None:
        if trainer.sanity_checking:
            return
        stage = str(trainer.state.stage)
        if trainer.state.fn == "fit" or stage not in self._windows:
            self._windows[stage] = deque(maxlen=self._window_size)
        self._clock = time.perf_counter()

    def _after_evaluation_batch(self, trainer: Trainer, pl_module: Module, batch: Any) -> None:
        if trainer.sanity_checking:
            return
        stage = str(trainer.state.stage)
        self._count(trainer, pl_module, batch)
        self._evaluated[stage] += 1
        if trainer.log_every_n_steps and self._evaluated[stage] % trainer.log_every_n_steps == 0:
            session_of(trainer).loggers.send(self._row(trainer), step=self._evaluated[stage])

    def _count(self, trainer: Trainer, pl_module: Module, batch: Any) -> None:
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.synchronize(trainer.strategy.root_device)
        now = time.perf_counter()
        window = self._windows[str(trainer.state.stage)]
        so_far = window[-1] if window else _Totals()
        totals = _Totals(
            time=so_far.time + now - self._clock,
            batches=so_far.batches + 1,
            samples=so_far.samples + self.batch_size_fn(batch),
            items=so_far.items + (self.length_fn(batch) if self.length_fn else 0),
            flops=so_far.flops + (getattr(pl_module, "flops_per_batch", None) or 0),
        )
        window.append(totals)
        self._clock = now

    def _row(self, trainer: Trainer) -> dict[str, float]:
        stage = str(trainer.state.stage)
        window = self._windows[stage]
        latest = window[-1]
        row = {"time": latest.time, "batches": latest.batches, "samples": latest.samples}
        if self.length_fn is not None:
            row["lengths"] = latest.items
        if len(window) == self._window_size and latest.time > window[0].time:
            row |= self._rates(window[0], latest, session_of(trainer).ranks.data_size)
        return {f"{stage}{self._separator}{name}": value for name, value in row.items()}

    def _rates(self, first: _Totals, latest: _Totals, ranks: int) -> dict[str, float]:
        device = f"device{self._separator}"
        rates = {}
        for name in ("batches", "samples", "items", "flops"):
            if getattr(latest, name):
                rate = (getattr(latest, name) - getattr(first, name)) / (latest.time - first.time)
                rates[f"{device}{name}_per_sec"] = rate
                if ranks > 1:
                    rates[f"{name}_per_sec"] = rate * ranks
        if latest.flops and self.available_flops:
            rates[f"{device}mfu"] = rates[f"{device}flops_per_sec"] / self.available_flops
        return rates

"""The progress bar."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from reference_trainer.callbacks.callback import Callback
from reference_trainer.module import Module, session_of

if TYPE_CHECKING:
    from reference_trainer.callbacks.progress_line import Line
    from reference_trainer.trainer import Trainer


class ProgressBar(Callback):
    """The base class of progress bars. A trainer that is given one adds none of its own."""

    _reads_epoch_metrics = True
    is_enabled = True
    train_description = "Training"
    sanity_check_description = "Sanity check"
    validation_description = "Validation"
    test_description = "Test"
    predict_description = "Prediction"
    _current_eval_dataloader_idx: int | None = None

    def __init__(self) -> None:
        self._current_eval_dataloader_idx = None  # A pickle of a subclass needs it, where Lightning is the base.

    @property
    def trainer(self) -> Trainer:
        return self._attached_module().trainer

    @property
    def total_train_batches(self) -> float:
        """In this epoch, or as many of them as `max_steps` leaves. Infinite if that is unknown."""
        trainer = self.trainer
        if trainer.max_steps == -1 or not self._attached_module().automatic_optimization:
            return trainer.num_training_batches
        return min(trainer.num_training_batches, session_of(trainer).stopping.last_reachable_batch())

    @property
    def total_val_batches(self) -> float:
        """Of all loaders, in one validation of this epoch."""
        trainer = self.trainer
        is_skipped = trainer.state.fn == "fit" and not session_of(trainer).validation_schedule.includes_this_epoch()
        return 0 if is_skipped else sum(_passes(trainer, "val"))

    @property
    def total_val_batches_current_dataloader(self) -> float:
        """The current loader is the latest that `has_dataloader_changed` was told of."""
        trainer = self.trainer
        count = _passes(trainer, "val")[self._current_eval_dataloader_idx or 0]
        return min(count, trainer.num_sanity_val_steps) if trainer.sanity_checking else count

    @property
    def total_test_batches_current_dataloader(self) -> float:
        return _passes(self.trainer, "test")[self._current_eval_dataloader_idx or 0]

    @property
    def total_predict_batches_current_dataloader(self) -> float:
        return _passes(self.trainer, "predict")[self._current_eval_dataloader_idx or 0]

    def has_dataloader_changed(self, dataloader_idx: int) -> bool:
        earlier = self._current_eval_dataloader_idx
        self._current_eval_dataloader_idx = dataloader_idx
        return earlier != dataloader_idx

    def reset_dataloader_idx_tracker(self) -> None:
        self._current_eval_dataloader_idx = None

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if not trainer.is_global_zero:
            self.disable()

    def enable(self) -> None:
        self.is_enabled = True

    def disable(self) -> None:
        self.is_enabled = False

    def get_metrics(self, trainer: Trainer, pl_module: Module) -> dict[str, Any]:
        """What to show: the loggers' version, and what was logged with `prog_bar=True`."""
        version = "_".join(
            dict.fromkeys(str(logger.version) for logger in trainer.loggers if logger.version is not None)
        )
        standard = {"v_num": version[-4:]} if version else {}
        return standard | trainer.progress_bar_metrics

    def print(self, *args: Any, **kwargs: Any) -> None:
        print(*args, **kwargs)


class _StageLine:
    """An attribute for a stage's latest line. Assigning one puts it on the screen, in place of the one before."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, bar: TQDMProgressBar | None, owner: type) -> Any:
        if bar is not None and self._name not in vars(bar):
            raise AttributeError(f"`{self._name}` exists only once its stage has started.")
        return self if bar is None else vars(bar)[self._name]

    def __set__(self, bar: TQDMProgressBar, line: Line) -> None:
        earlier = vars(bar).get(self._name)
        vars(bar)[self._name] = line
        lines = vars(bar)["_lines"]
        places = [at for at, shown in enumerate(lines) if shown is earlier]  # tqdm's `==` compares positions.
        if places:
            lines[places[0]] = line
        else:
            lines.append(line)


class TQDMProgressBar(ProgressBar):
    """One line that is redrawn in a terminal or a notebook. A log file gets a plain line now and then.

    Args:
        refresh_rate: Redraw at most every so many batches; 0 turns the bar off.
        process_position: How many lines further down to draw.
        leave: Keep each epoch's line on the screen, not only the last.
    """

    BAR_FORMAT: str | None = None
    """tqdm's `bar_format`."""
    train_progress_bar = _StageLine()
    val_progress_bar = _StageLine()
    test_progress_bar = _StageLine()
    predict_progress_bar = _StageLine()

    def __init__(self, refresh_rate: int = 1, process_position: int = 0, leave: bool = False) -> None:
        super().__init__()
        self.refresh_rate = refresh_rate
        self.process_position = process_position
        self.is_enabled = refresh_rate > 0
        self._leave = leave
        self._lines: list[Line] = []
        """Training's, if it is under way, then an evaluation's. Only the last is on the screen."""

    @property
    def is_disabled(self) -> bool:
        return not self.is_enabled

    def init_train_tqdm(self) -> Line:
        return self._new_line(self.train_description)

    def init_sanity_tqdm(self) -> Line:
        return self._new_line(self.sanity_check_description)

    def init_validation_tqdm(self) -> Line:
        return self._new_line(self.validation_description)

    def init_test_tqdm(self) -> Line:
        return self._new_line(self.test_description)

    def init_predict_tqdm(self) -> Line:
        return self._new_line(self.predict_description)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._lines = []
        self.train_progress_bar = self.init_train_tqdm()
        self._begin_epoch(trainer)  # An epoch that is resumed has no start hook.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._begin_epoch(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._advance()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._lines:
            self._draw()
            if self._leave:
                self._close(keep=True)
                self.train_progress_bar = self.init_train_tqdm()

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._close(keep=not self._leave)

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._hide()
        self.val_progress_bar = self.init_sanity_tqdm() if trainer.sanity_checking else self.init_validation_tqdm()
        self._begin_loaders(len(_passes(trainer, "val")), lambda: self.total_val_batches_current_dataloader)

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        self.test_progress_bar = self.init_test_tqdm()
        self._begin_loaders(len(_passes(trainer, "test")), lambda: self.total_test_batches_current_dataloader)

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        self.predict_progress_bar = self.init_predict_tqdm()
        self._begin_loaders(len(_passes(trainer, "predict")), lambda: self.total_predict_batches_current_dataloader)

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Module, *args: Any, **kwargs: Any) -> None:
        self._advance()

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        keep = trainer.state.fn != "fit"
        if keep and self._lines:
            self._draw()
        self._close(keep=keep)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        while self._lines:
            self._close(keep=len(self._lines) == 1)

    def print(self, *args: Any, **kwargs: Any) -> None:
        self._hide()
        print(*args, **kwargs)
        self._show()

    def _new_line(self, description: str) -> Line:
        from reference_trainer.callbacks.progress_line import Line  # Here, to keep tqdm out of the import time.

        return Line(description, self.process_position, self.BAR_FORMAT, disable=self.is_disabled)

    def _begin_epoch(self, trainer: Trainer) -> None:
        if self._lines:
            self._lines[-1].set_description_str(f"Epoch {trainer.current_epoch}", refresh=False)
            self._restart(self.total_train_batches, session_of(trainer).position.batches)

    def _begin_loaders(self, loaders: int, count_current: Callable[[], float]) -> None:
        """Start an evaluation's line, which counts the batches of all its loaders."""
        self._restart(sum(count_current() for index in range(loaders) if self.has_dataloader_changed(index)), 0)
        self.reset_dataloader_idx_tracker()

    def _restart(self, total: float, done: int) -> None:
        line = self._lines[-1]
        line.total = None if total == math.inf else total
        line.n = line.initial = done
        line.start_t = line.last_print_t = time.time()
        self._show()

    def _advance(self) -> None:
        if self._lines and not (line := self._lines[-1]).disable:
            line.n += 1
            if self._should_update(line.n, line.total) and time.time() - line.last_print_t >= line.mininterval:
                self._draw()

    def _should_update(self, current: float, total: float | None) -> bool:
        return current % (self.refresh_rate or 1) == 0

    def _draw(self) -> None:
        """Redraw the line. Only this reads metrics, which makes the host wait for the device."""
        line = self._lines[-1]
        if line.disable or not self.is_enabled:
            return
        if self.trainer.training:
            line.set_postfix(self.get_metrics(self.trainer, self._attached_module()), refresh=False)
        getattr(line, "report", line.refresh)()  # A subclass may have supplied a plain tqdm.
        line.last_print_t = time.time()

    def _hide(self) -> None:
        if self._lines:
            self._lines[-1].clear()

    def _show(self) -> None:
        if self._lines and self.is_enabled:
            self._lines[-1].refresh()

    def _close(self, *, keep: bool) -> None:
        if self._lines:
            line = self._lines.pop()
            line.leave = keep
            line.close()
            self._show()

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in super().__getstate__().items() if not name.endswith("_progress_bar")}
        return {**kept, "_lines": []}


class RichProgressBar(TQDMProgressBar):
    """The same bar, for programs that ask for Lightning's other one."""

    def __init__(self, refresh_rate: int = 1, leave: bool = False) -> None:
        super().__init__(refresh_rate, leave=leave)


def _passes(trainer: Trainer, name: str) -> list[float]:
    """Return the number of batches in each pass of an evaluation. Combined loaders make one pass together."""
    return session_of(trainer).loaders.latest.counts.get(name, [])

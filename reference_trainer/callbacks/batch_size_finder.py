"""Finds the largest batch size that fits in the device's memory."""

from __future__ import annotations

import gc
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.states import STAGES
from reference_trainer._base.trials import Trial
from reference_trainer._data.combined import length_of, members_of
from reference_trainer.callbacks.callback import Callback
from reference_trainer.callbacks.finder import Finder, assign, configure_optimizers_again, holders_of, read
from reference_trainer.module import Module, session_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

# What torch's errors say where the memory of a GPU, cuDNN's workspace or the host's memory has run out.
_OUT_OF_MEMORY = ("out of memory", "CUDNN_STATUS_NOT_SUPPORTED", "can't allocate memory", "not enough memory")


class BatchSizeFinder(Finder):
    """Searches when a call starts, and runs with the size found. A subclass may call `scale_batch_size` elsewhere.

    Args:
        mode: `"power"` doubles the size until it fails. `"binsearch"` then narrows it down, and takes `margin` off.
        init_val: The first size to try.
        batch_arg_name: The attribute or hyperparameter, of the module or the datamodule, that the loader hooks read.
        max_val: The largest size to try. None beyond the dataset's length is tried either.
    """

    SUPPORTED_MODES = ("power", "binsearch")

    def __init__(
        self,
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
    ) -> None:
        self._mode = mode.lower()
        if self._mode not in self.SUPPORTED_MODES:
            raise ValueError(f"`mode` must be one of {self.SUPPORTED_MODES}, not {mode!r}.")
        if not 0 <= margin < 1:
            raise ValueError(f"`margin` must be a fraction from 0 to below 1, not {margin!r}.")
        if min(steps_per_trial, init_val, max_val) < 1:
            raise ValueError("`steps_per_trial`, `init_val` and `max_val` must be whole numbers from 1 up.")
        self.optimal_batch_size: int | None = init_val
        self._steps_per_trial = steps_per_trial
        self._init_val = init_val
        self._max_trials = max_trials
        self._batch_arg_name = batch_arg_name
        self._margin = margin
        self._max_val = max_val

    def setup(self, trainer: Trainer, pl_module: Module, stage: str | None = None) -> None:
        super().setup(trainer, pl_module, stage)
        if trainer.world_size > 1:
            raise MisconfigurationException(
                "A batch size cannot be searched for on several ranks: one that runs out of memory would leave the "
                "others waiting. Search on one device."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if self._in_use is None:
            self.scale_batch_size(trainer, pl_module)
        else:
            self.optimal_batch_size = int(self._in_use[self._batch_arg_name])
            session_of(trainer).loaders.outdate()

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.state.fn == "validate":
            self.scale_batch_size(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        self.scale_batch_size(trainer, pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        self.scale_batch_size(trainer, pl_module)

    def scale_batch_size(self, trainer: Trainer, pl_module: Module) -> None:
        """Search for the size, assign it, and have the loaders built again."""
        if trainer.fast_dev_run:
            warnings.warn("Under `fast_dev_run`, no batch size is searched for.", stacklevel=2)
            self.optimal_batch_size = None
            return
        session = session_of(trainer)
        name = self._batch_arg_name
        self._check_source(trainer, pl_module)
        original = read(holders_of(pl_module, name)[-1], name)
        try:
            with session.trial() as trial:
                largest = min(self._max_val, _count_samples(trainer))
                size = self._search(partial(self._try, trial, trainer, pl_module), largest)
        except BaseException:
            assign(pl_module, name, original)  # A trial does not look into a configuration library's mapping.
            raise
        self.optimal_batch_size = size
        self._use(pl_module, name, size)
        session.loaders.outdate()
        if trainer.state.fn == "fit":
            configure_optimizers_again(trainer)  # A schedule's length, or the rate, may depend on the size.
        trainer.print(f"`{name}` is set to {size}.")

    def _check_source(self, trainer: Trainer, pl_module: Module) -> None:
        """Refuse a search in which a new size would not reach the loaders."""
        hook = f"{_loader_name(trainer)}_dataloader"
        if hook in session_of(trainer).loaders.given:
            raise MisconfigurationException(
                f"The batch size of a loader that is passed to `{trainer.state.fn}` cannot be searched for. Have "
                f"`{hook}`, of the module or a datamodule, build it from `{self._batch_arg_name}`."
            )
        if not holders_of(pl_module, self._batch_arg_name):
            raise MisconfigurationException(
                f"Neither the module nor a datamodule has an attribute or hyperparameter {self._batch_arg_name!r}. "
                "Name the one that the loaders are built from with `batch_arg_name`."
            )

    def _search(self, try_size: Callable[[int], str | None], largest: float) -> int:
        """Return a size that has run. `try_size` gives the error's text for one that is too large."""
        size = int(min(self._init_val, largest))
        fitting = 0
        failing = math.inf
        failure = None
        for _ in range(self._max_trials):
            if (problem := try_size(size)) is None:
                fitting = size
            else:
                failing = size
                failure = problem
            is_bracketed = fitting and failure is not None
            if fitting == largest or failing - fitting == 1 or (is_bracketed and self._mode == "power"):
                break
            size = int(min(size * 2, largest) if failure is None else (fitting + failing) // 2)
        if failure is not None and not fitting:
            raise torch.OutOfMemoryError(f"No batch size fits, down to {failing}: {failure}")
        size = fitting or size
        return max(1, int(size * (1 - self._margin))) if self._mode == "binsearch" else size

    def _try(self, trial: Trial, trainer: Trainer, pl_module: Module, size: int) -> str | None:
        """Run a few batches of that size. Return the error's text if memory runs out, or else `None`."""
        trial.start_over()
        _free_memory()
        assign(pl_module, self._batch_arg_name, size)
        batches = self._steps_per_trial
        if trainer.state.fn == "fit":  # One short epoch, and a validation, which may need more memory than training.
            trainer.limit_train_batches = batches * trainer.accumulate_grad_batches
            trainer.limit_val_batches = batches if trainer.limit_val_batches else 0
            trainer.val_check_interval = 1.0
            trainer.check_val_every_n_epoch = 1
            trainer.max_steps = -1
        else:
            setattr(trainer, f"limit_{_loader_name(trainer)}_batches", batches)
        try:
            trial.run([_OneEpoch()])
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY)):
                raise
            return str(error)  # The error itself would keep the step's tensors alive.
        return None


class _OneEpoch(Callback):
    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        trainer.should_stop = True


def _loader_name(trainer: Trainer) -> str:
    return STAGES[session_of(trainer).fn][0].short_name


def _count_samples(trainer: Trainer) -> float:
    """Return the length of the longest dataset, or infinity if one has none."""
    loader = session_of(trainer).loaders.request(_loader_name(trainer), "max_size_cycle")
    lengths = [length_of(getattr(member, "dataset", None)) or math.inf for member in members_of(loader)]
    return max(lengths, default=math.inf)


def _free_memory() -> None:
    if torch.cuda.is_initialized() or torch.backends.mps.is_available():
        gc.collect()
        (torch.cuda if torch.cuda.is_initialized() else torch.mps).empty_cache()

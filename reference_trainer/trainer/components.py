"""Builds the strategy, accelerator, precision, loggers, callbacks and profiler that `Trainer`'s arguments name."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch

from reference_trainer.accelerators import Accelerator
from reference_trainer.accelerators.lookup import accelerator_named
from reference_trainer.callbacks import (
    Callback,
    Checkpoint,
    ModelCheckpoint,
    ModelSummary,
    ProgressBar,
    Timer,
    TQDMProgressBar,
)
from reference_trainer.errors import MisconfigurationException
from reference_trainer.loggers import CSVLogger, Logger, TensorBoardLogger
from reference_trainer.loggers.logger import DummyLogger
from reference_trainer.loggers.tensorboard import tensorboard_is_installed
from reference_trainer.profilers import PassThroughProfiler, Profiler
from reference_trainer.profilers.lookup import PROFILERS
from reference_trainer.strategies import (
    DDPStrategy,
    MixedPrecision,
    Precision,
    SingleDeviceStrategy,
    Strategy,
    TruePrecision,
)
from reference_trainer.trainer.arguments import bad_argument, whole_number

_DDP_NAMES = ("ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false", "ddp_spawn", "ddp_notebook")
_TRUE_DTYPES = {"64-true": torch.float64, "bf16-true": torch.bfloat16, "16-true": torch.float16}
_PRECISIONS = ("32-true", *_TRUE_DTYPES, "bf16-mixed", "16-mixed")
_PRECISION_ALIASES = {"None": "32-true", "32": "32-true", "64": "64-true", "bf16": "bf16-mixed", "16": "16-mixed"}


def _as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def read_callbacks(given: Any, source: str) -> list[Callback]:
    callbacks = _as_list(given)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise MisconfigurationException(
                f"{source} holds {callback!r:.100}. Use instances of `reference_trainer.Callback` subclasses."
            )
    return callbacks


def with_built_ins(
    callbacks: list[Callback], max_time: timedelta | None, checkpointing: Any, progress_bar: Any, summary: Any
) -> list[Callback]:
    """Add those that the flags ask for, unless `callbacks` has one of the kind. A flag of `None` counts as `True`."""

    def count(kind: type[Callback]) -> int:
        return sum(isinstance(each, kind) for each in callbacks)

    def is_wanted(name: str, flag: Any, kind: type[Callback]) -> bool:
        if flag not in (None, True, False):
            raise bad_argument(name, flag, "`True` or `False`")
        if flag is not None and not flag and count(kind) and kind is not ModelSummary:
            raise bad_argument(name, flag, f"`True`, or take the `{kind.__name__}` out of `callbacks`")
        return (flag is None or flag) and not count(kind)

    if count(ProgressBar) > 1:
        raise bad_argument("callbacks", callbacks, "only one progress bar")
    if max_time is not None and count(Timer):
        raise bad_argument("max_time", max_time, "either it or a `Timer` in `callbacks`, not both")
    added: list[Callback] = [] if max_time is None else [Timer(max_time)]
    if is_wanted("enable_progress_bar", progress_bar, ProgressBar):
        added.append(TQDMProgressBar())
    if is_wanted("enable_model_summary", summary, ModelSummary):
        added.append(ModelSummary())
    if is_wanted("enable_checkpointing", checkpointing, Checkpoint):
        added.append(ModelCheckpoint())
    return savers_last([*callbacks, *added])


def savers_last(callbacks: list[Callback]) -> list[Callback]:
    """A checkpoint has to hold the state that the other callbacks reach in the same hook."""
    return sorted(callbacks, key=lambda each: isinstance(each, Checkpoint))


def read_loggers(given: Any, folder: str, *, dry_run: bool) -> list[Logger]:
    if given is None or given is True:
        given = TensorBoardLogger(folder) if tensorboard_is_installed() else CSVLogger(folder)
    loggers = [] if given is False else _as_list(given)
    if not all(isinstance(logger, Logger) for logger in loggers):
        raise bad_argument("logger", given, "a bool, or instances of `reference_trainer.loggers.Logger` subclasses")
    return [DummyLogger()] if loggers and dry_run else loggers


def read_profiler(given: Any) -> Profiler:
    if isinstance(given, Profiler):
        return given
    if given is None:
        return PassThroughProfiler()
    if isinstance(given, str) and given.lower() in PROFILERS:
        return PROFILERS[given.lower()]()
    raise bad_argument("profiler", given, '"simple", "pytorch", `None` or a `reference_trainer.profilers.Profiler`')


def build_strategy(strategy: Any, accelerator: Any, devices: Any, precision: Any, plugins: Any) -> Strategy:
    if isinstance(strategy, Strategy):
        built = strategy
    elif strategy in ("auto", "single_device", *_DDP_NAMES):
        built = DDPStrategy() if strategy in _DDP_NAMES else SingleDeviceStrategy()
    else:
        raise bad_argument("strategy", strategy, '"auto", "ddp" or a `Strategy`')
    built.accelerator = _accelerator(accelerator)
    is_ddp = isinstance(built, DDPStrategy)
    if is_ddp and os.environ.get("WORLD_SIZE", "1") != "1":
        raise bad_argument("strategy", strategy, "one process: this job has several, which would train separately")
    built.root_device = _device(built.accelerator, devices, means_all=(-1, "-1", *(["auto"] if is_ddp else [])))
    built.precision_plugin = _precision(precision, plugins, built.root_device)
    return built


def _accelerator(given: Any) -> Accelerator:
    accelerator = given if isinstance(given, Accelerator) else accelerator_named(given)
    if accelerator is None:
        raise bad_argument("accelerator", given, '"auto", "cpu", "cuda", "mps", "gpu" or an `Accelerator`')
    if not accelerator.is_available():
        raise bad_argument("accelerator", given, '"cpu" or "auto": torch finds no such device here')
    return accelerator


def _device(accelerator: Accelerator, devices: Any, means_all: tuple[Any, ...]) -> torch.device:
    if isinstance(devices, str) and devices.endswith(",") and devices[:-1].isdecimal():
        return accelerator.device(int(devices[:-1]))
    if isinstance(devices, Sequence) and not isinstance(devices, str) and len(devices) == 1:
        return accelerator.device(whole_number("devices", devices[0], 0))
    first = accelerator.device(0)
    has_several = first.type == "cuda" and torch.cuda.device_count() > 1
    if devices not in ("auto", 1, "1", -1, "-1") or (has_several and devices in means_all):
        raise bad_argument("devices", devices, "1, or a list of one index: training runs on one device")
    return first


def _precision(precision: Any, plugins: Any, device: torch.device) -> Precision:
    if given := _as_list(plugins):
        if len(given) > 1 or not isinstance(given[0], Precision):
            raise bad_argument("plugins", plugins, "one `reference_trainer.plugins.Precision`")
        if precision is not None:
            raise bad_argument("precision", precision, "either it or a precision in `plugins`, not both")
        return given[0]
    name = _PRECISION_ALIASES.get(str(precision), str(precision))
    if name not in _PRECISIONS:
        raise bad_argument("precision", precision, f"one of {', '.join(_PRECISIONS)}")
    if name == "16-mixed" and device.type == "cpu":
        name = "bf16-mixed"
        warnings.warn(
            'On the CPU, `precision="16-mixed"` runs as "bf16-mixed". For float16 there, pass '
            '`plugins=MixedPrecision("16-mixed", "cpu")` instead.',
            stacklevel=4,
        )
    if name in _TRUE_DTYPES:
        return TruePrecision(_TRUE_DTYPES[name])
    return Precision() if name == "32-true" else MixedPrecision(name, device.type)

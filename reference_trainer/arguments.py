"""Checks the arguments of `Trainer`, and builds the components that they name."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import torch

from reference_trainer.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator
from reference_trainer.callbacks import Callback
from reference_trainer.errors import MisconfigurationException
from reference_trainer.loggers import Logger
from reference_trainer.profilers import PassThroughProfiler, Profiler, SimpleProfiler
from reference_trainer.strategies import MixedPrecision, Precision, SingleDeviceStrategy, Strategy, TruePrecision

# Lightning's other arguments, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "barebones": (False,),
    "enable_autolog_hparams": (True, False),
    "enable_checkpointing": (None, False),
    "enable_model_summary": (None, False),
    "enable_progress_bar": (None, False),
    "max_time": (None,),
    "model_registry": (None,),
    "num_nodes": (1,),
    "overfit_batches": (0,),
    "sync_batchnorm": (False,),
    "use_distributed_sampler": (True, False),
}
_ACCELERATORS: dict[str, type[Accelerator]] = {"cpu": CPUAccelerator, "cuda": CUDAAccelerator, "gpu": CUDAAccelerator}
_PRECISIONS: dict[str, Callable[[], Precision]] = {
    "32-true": Precision,
    "64-true": lambda: TruePrecision(torch.float64),
    "bf16-true": lambda: TruePrecision(torch.bfloat16),
    "bf16-mixed": MixedPrecision,
}
_PRECISION_ALIASES = {"None": "32-true", "32": "32-true", "64": "64-true", "bf16": "bf16-mixed"}


def bad_argument(name: str, value: Any, fix: str) -> MisconfigurationException:
    return MisconfigurationException(f"`Trainer({name}={value!r:.100})` is not valid. Use {fix}.")


def check_unsupported(arguments: Mapping[str, Any], supported: Iterable[str]) -> None:
    for name, value in arguments.items():
        if name not in _UNSUPPORTED:
            close = difflib.get_close_matches(name, [*supported, *_UNSUPPORTED], n=1)
            raise TypeError(f"`Trainer` has no argument `{name}`." + (f" Did you mean `{close[0]}`?" if close else ""))
        if value not in _UNSUPPORTED[name]:
            raise MisconfigurationException(
                f"`Trainer({name}={value!r})` is not supported. Leave it out, or use {_UNSUPPORTED[name][-1]}."
            )


def whole_number(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise bad_argument(name, value, f"a whole number from {minimum} up")
    return int(value)


def whole_number_or_none(name: str, value: Any, minimum: int) -> int | None:
    return None if value is None else whole_number(name, value, minimum)


def batch_amount(name: str, value: Any) -> int | float:
    """A number of batches as an `int`, or a fraction of them as a `float`."""
    if value is None:
        return 1.0
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if 0 <= number <= 1 and not isinstance(value, Integral):
            return number
        if number >= 0 and number.is_integer():
            return int(number)
    raise bad_argument(name, value, "a whole number of batches, or a fraction from 0.0 to 1.0")


def validation_interval(value: Any, every_n_epochs: int | None) -> int | float:
    interval = batch_amount("val_check_interval", value)
    if isinstance(interval, int) and interval == 0:
        raise bad_argument("val_check_interval", value, "1 or more, or `limit_val_batches=0` for no validation")
    if isinstance(value, float) and isinstance(interval, float) and every_n_epochs is None:
        raise bad_argument("val_check_interval", value, "a number of batches, since `check_val_every_n_epoch=None`")
    return interval


def clipping(value: Any, algorithm: Any) -> tuple[float | None, str | None]:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0):
        raise bad_argument("gradient_clip_val", value, "a number from 0 up, or `None`")
    if algorithm is not None and str(algorithm).lower() not in ("norm", "value"):
        raise bad_argument("gradient_clip_algorithm", algorithm, '"norm" or "value"')
    return None if value is None else float(value), algorithm and algorithm.lower()


def root_folder(given: Any) -> str:
    if given is not None and not isinstance(given, str | os.PathLike):
        raise bad_argument("default_root_dir", given, "the path of a folder")
    return os.path.normpath(os.path.expanduser(given or os.getcwd()))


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


def read_loggers(given: Any) -> list[Logger]:
    loggers = [] if given is False else _as_list(given)
    if not all(isinstance(logger, Logger) for logger in loggers):
        raise bad_argument("logger", given, "`False`, or instances of `reference_trainer.loggers.Logger` subclasses")
    return loggers


def read_profiler(given: Any) -> Profiler:
    if isinstance(given, Profiler):
        return given
    if given is None:
        return PassThroughProfiler()
    if isinstance(given, str) and given.lower() == "simple":
        return SimpleProfiler()
    raise bad_argument("profiler", given, '"simple", `None` or a `reference_trainer.profilers.Profiler`')


def build_strategy(strategy: Any, accelerator: Any, devices: Any, precision: Any, plugins: Any) -> Strategy:
    if not isinstance(strategy, Strategy):
        if strategy not in ("auto", "single_device"):
            raise bad_argument("strategy", strategy, '"auto" or a `Strategy`: training runs in one process')
        strategy = SingleDeviceStrategy()
    assert isinstance(strategy, Strategy)
    strategy.accelerator = _accelerator(accelerator)
    strategy.root_device = strategy.accelerator.device(_device_index(devices))
    strategy.precision_plugin = _precision(precision, plugins)
    return strategy


def _accelerator(given: Any) -> Accelerator:
    if isinstance(given, Accelerator):
        accelerator = given
    elif given == "auto":
        accelerator = CUDAAccelerator() if CUDAAccelerator.is_available() else CPUAccelerator()
    elif isinstance(given, str) and given in _ACCELERATORS:
        accelerator = _ACCELERATORS[given]()
    else:
        raise bad_argument("accelerator", given, '"auto", "cpu", "cuda" or an `Accelerator`')
    if not accelerator.is_available():
        raise bad_argument("accelerator", given, '"cpu" or "auto": torch finds no such device here')
    return accelerator


def _device_index(devices: Any) -> int:
    if devices in ("auto", 1, "1"):
        return 0
    if isinstance(devices, list | tuple) and len(devices) == 1:
        return whole_number("devices", devices[0], 0)
    raise bad_argument("devices", devices, '1, "auto" or a list of one index: training runs on one device')


def _precision(precision: Any, plugins: Any) -> Precision:
    if given := _as_list(plugins):
        if len(given) > 1 or not isinstance(given[0], Precision):
            raise bad_argument("plugins", plugins, "one `reference_trainer.strategies.Precision`")
        if precision is not None:
            raise bad_argument("precision", precision, "either it or a precision in `plugins`, not both")
        return given[0]
    name = _PRECISION_ALIASES.get(str(precision), str(precision))
    if name not in _PRECISIONS:
        raise bad_argument("precision", precision, f"one of {', '.join(_PRECISIONS)}")
    return _PRECISIONS[name]()

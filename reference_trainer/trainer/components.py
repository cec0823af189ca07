"""Builds the strategy, accelerator, precision, loggers, callbacks and profiler that `Trainer`'s arguments name."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.foreign import advice_for
from reference_trainer._checkpoint_io.plugins import CheckpointIO
from reference_trainer._distributed.layout import find_layout, launched_as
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
from reference_trainer.loggers import Logger
from reference_trainer.loggers.logger import DummyLogger
from reference_trainer.profilers import PassThroughProfiler, Profiler
from reference_trainer.profilers.lookup import PROFILERS
from reference_trainer.strategies import (
    DDPStrategy,
    FSDPStrategy,
    MixedPrecision,
    Precision,
    SingleDeviceStrategy,
    Strategy,
)
from reference_trainer.strategies.layer_sync import LayerSync, TorchSyncBatchNorm
from reference_trainer.strategies.precision import DoublePrecision, HalfPrecision
from reference_trainer.trainer.arguments import bad_argument, whole_number
from reference_trainer.trainer.cluster import sees_only_own_gpu, take_environment
from reference_trainer.trainer.logger_setup import default_logger

_STRATEGIES: dict[str, Callable[[], Strategy]] = {
    "single_device": SingleDeviceStrategy,
    **dict.fromkeys(("ddp", "ddp_find_unused_parameters_false"), DDPStrategy),
    "ddp_find_unused_parameters_true": partial(DDPStrategy, find_unused_parameters=True),
    "fsdp": FSDPStrategy,
    "fsdp_cpu_offload": partial(FSDPStrategy, cpu_offload=True),
}
_PLAIN_PARALLEL_DEVICES = vars(Accelerator)["get_parallel_devices"].__func__
_ANY_DEVICES = ("auto", -1, "-1")
_PRECISIONS = ("32-true", "64-true", "bf16-true", "16-true", "bf16-mixed", "16-mixed")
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
                + advice_for(callback)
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
    return [*callbacks, *added]


class Savers:
    """Keeps the order in which the callbacks that save were given, which may not be the one that they run in."""

    def __init__(self) -> None:
        self._as_given: list[Callback] = []

    def arrange(self, callbacks: list[Callback]) -> list[Callback]:
        """Savers go last: a checkpoint has to hold the state that the other callbacks reach in the same hook."""

        def is_for_resuming(each: Callback) -> bool:
            return isinstance(each, ModelCheckpoint) and (each.monitor is None or bool(each.save_last))

        self._as_given += [each for each in callbacks if isinstance(each, Checkpoint)]
        return sorted(callbacks, key=lambda each: (isinstance(each, Checkpoint), is_for_resuming(each)))

    def among(self, callbacks: list[Callback]) -> list[Checkpoint]:
        savers, given = [each for each in callbacks if isinstance(each, Checkpoint)], self._as_given
        return sorted(savers, key=lambda each: given.index(each) if each in given else len(given))


def read_loggers(given: Any, folder: str, *, dry_run: bool) -> list[Logger]:
    if given is None or given is True:
        given = default_logger(folder)
    loggers = [] if given is False else _as_list(given)
    if not all(map(_is_logger, loggers)):
        raise bad_argument("logger", given, "a bool, or instances of `reference_trainer.loggers.Logger` subclasses")
    return [DummyLogger()] if loggers and dry_run else loggers


def _is_logger(given: Any) -> bool:
    """Any object with a logger's methods will do, such as a mock. Lightning's own need `replace_lightning`."""
    methods = ("log_metrics", "log_hyperparams", "log_graph", "save", "finalize")
    has_methods = not isinstance(given, type) and all(callable(getattr(given, name, None)) for name in methods)
    return isinstance(given, Logger) or (has_methods and not advice_for(given))


def read_profiler(given: Any) -> Profiler:
    if isinstance(given, Profiler):
        return given
    if given is None:
        return PassThroughProfiler()
    if isinstance(given, str) and given.lower() in PROFILERS:
        return PROFILERS[given.lower()]()
    raise bad_argument("profiler", given, '"simple", "advanced", "pytorch", `None` or a `profilers.Profiler`')


def build_strategy(
    strategy: Any, accelerator: Any, devices: Any, num_nodes: Any, precision: Any, plugins: Any
) -> Strategy:
    if not isinstance(strategy, Strategy) and strategy not in ("auto", *_STRATEGIES):
        raise bad_argument("strategy", strategy, '"auto", "ddp", "fsdp" or a `Strategy`')
    built = strategy if isinstance(strategy, Strategy) else _STRATEGIES.get(strategy, SingleDeviceStrategy)()
    if isinstance(strategy, Strategy):
        accelerator, devices = _as_the_strategy_wants(strategy, accelerator, devices)
    kind, nodes = _accelerator(accelerator), whole_number("num_nodes", num_nodes, 1)
    environment, plugins = take_environment(strategy, _as_list(plugins))
    launched = (
        launched_as(environment, nodes)
        if built.is_parallel or (strategy == "auto" and devices in _ANY_DEVICES)
        else None
    )
    if devices in _ANY_DEVICES:
        takes_all = built.is_parallel or devices != "auto"
        devices = launched.devices if launched else kind.auto_device_count() if takes_all else 1
    chosen = _devices(kind, devices, sees_one=sees_only_own_gpu(environment))
    several = len(chosen) * nodes > 1 or (launched is not None and launched.size > 1)
    if several and not (built.is_parallel or strategy == "auto"):
        raise bad_argument("strategy", strategy, '"ddp" or a `DDPStrategy` for several devices or nodes')
    if several and strategy == "auto":
        built = DDPStrategy()
    if hasattr(built, "precision_plugin") and not hasattr(built, "parallel_devices"):  # Not an earlier trainer's.
        plugins = [*_as_list(plugins), built.precision_plugin]
    built.accelerator, built.parallel_devices = kind, chosen
    built.cluster_environment = environment
    vars(built)["root_device"] = chosen[0]  # A subclass may have made it a property, which then holds.
    if built.is_parallel:
        built.place(find_layout(len(chosen), nodes, environment))
    storage = [each for each in _as_list(plugins) if isinstance(each, CheckpointIO)]
    precisions = [each for each in _as_list(plugins) if isinstance(each, Precision)]
    if len(storage) > 1 or len(precisions) > 1 or len(storage) + len(precisions) < len(_as_list(plugins)):
        raise bad_argument(
            "plugins", plugins, "a `Precision`, a `CheckpointIO`, a `ClusterEnvironment`, a `LayerSync`, or one of each"
        )
    if storage:
        built.checkpoint_io = storage[0]
    built.precision_plugin = _precision(precision, precisions, built.root_device)
    return built


def take_layer_sync(plugins: Any, sync_batchnorm: bool) -> tuple[LayerSync | None, bool, list[Any]]:
    """Return the program's own `LayerSync`, whether batch norm is synchronized, and the other plugins."""
    given = [plugin for plugin in _as_list(plugins) if isinstance(plugin, LayerSync)]
    others = [plugin for plugin in _as_list(plugins) if not isinstance(plugin, LayerSync)]
    if [type(plugin) for plugin in given] == [TorchSyncBatchNorm]:
        return None, True, others
    if len(given) + sync_batchnorm > 1:
        raise bad_argument("plugins", plugins, "one `LayerSync` or `sync_batchnorm=True`, and not more")
    return next(iter(given), None), sync_batchnorm, others


def _as_the_strategy_wants(strategy: Strategy, accelerator: Any, devices: Any) -> tuple[Any, Any]:
    """Return the trainer's two arguments, filled in from the strategy's."""
    if strategy.wanted_accelerator is not None:
        if accelerator != "auto":
            raise bad_argument("accelerator", accelerator, "either it or the strategy's `accelerator`, not both")
        accelerator = strategy.wanted_accelerator
    if not (wanted := strategy.wanted_devices):
        return accelerator, devices
    accelerator = _accelerator(wanted[0].type if accelerator == "auto" else accelerator)
    if devices == "auto":
        indices = [device.index for device in wanted]
        devices = len(wanted) if None in indices else indices
    for chosen, device in zip(_devices(accelerator, devices), wanted, strict=False):
        if chosen.type != device.type or device.index not in (None, chosen.index or 0):
            fix = f"one for {chosen}, which the other arguments choose, not {device}"
            raise bad_argument("strategy", strategy, fix)
    return accelerator, devices


def _accelerator(given: Any) -> Accelerator:
    accelerator = given if isinstance(given, Accelerator) else accelerator_named(given)
    if accelerator is None:
        raise bad_argument("accelerator", given, '"auto", "cpu", "cuda", "mps", "gpu" or an `Accelerator`')
    if not accelerator.is_available():
        raise bad_argument("accelerator", given, '"cpu" or "auto": torch finds no such device here')
    return accelerator


def _devices(accelerator: Accelerator, given: Any, *, sees_one: bool = False) -> list[torch.device]:
    """`given` is a count, or indices in a list or between commas. A rank that `sees_one` GPU takes that."""
    fix = 'a number from 1 up, a list of different indices, or "auto"'
    given = accelerator.parse_devices(given)
    if getattr(accelerator.get_parallel_devices, "__func__", None) is not _PLAIN_PARALLEL_DEVICES:
        return list(accelerator.get_parallel_devices(given))
    if isinstance(given, str):
        raise bad_argument("devices", given, fix)
    indices = given if isinstance(given, Sequence) else range(whole_number("devices", given, 1))
    indices = [whole_number("devices", index, 0) for index in indices]
    if not indices or len(set(indices)) < len(indices):
        raise bad_argument("devices", given, fix)
    chosen = [accelerator.device(index) for index in indices]
    if sees_one and chosen[0].type == "cuda":
        return [accelerator.device(0)] * len(chosen)
    if len(chosen) > 1 and chosen[0].type == "cuda" and max(indices) >= torch.cuda.device_count():
        raise bad_argument("devices", given, f"only the {torch.cuda.device_count()} GPUs that torch finds here")
    return chosen


def _precision(precision: Any, given: list[Precision], device: torch.device) -> Precision:
    if given:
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
    if name.endswith("-mixed"):
        return MixedPrecision(name, device.type)
    if name.endswith("16-true"):
        return HalfPrecision(name)
    return DoublePrecision() if name == "64-true" else Precision()

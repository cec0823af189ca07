"""Logs the accelerator's figures around batches."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer.accelerators import Accelerator, CPUAccelerator
from reference_trainer.callbacks.callback import Callback
from reference_trainer.module import session_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


class DeviceStatsMonitor(Callback):
    """Logs device stats as `DeviceStatsMonitor.<hook>/<key>`, at the start and the end of a batch.

    The device is asked only on the training steps that get logged, and on every `log_every_n_steps`th validation or
    test batch.

    Args:
        cpu_stats: By default the host is measured only if it is the device. `True` measures it beside another device,
            under keys that start with `cpu_`. `False` never does.
        filter_keys: The keys to log, out of all that the device has, as names or as patterns such as `"*_bytes"`.
            By default, the few of `get_device_stats`.
    """

    def __init__(self, cpu_stats: bool | None = None, filter_keys: str | Iterable[str] | None = None) -> None:
        self._cpu_stats = cpu_stats
        self._patterns = None if filter_keys is None else _as_patterns(filter_keys)
        self._kept: dict[str, bool] = {}
        self._evaluated: Counter[str] = Counter()

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not trainer.loggers and not trainer.fast_dev_run:
            raise MisconfigurationException(
                "`DeviceStatsMonitor` has nowhere to log with `Trainer(logger=False)`. Give the trainer a logger."
            )
        self._kept.clear()
        self._evaluated.clear()

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._sample_training(trainer, "on_train_batch_start")

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._sample_training(trainer, "on_train_batch_end")

    def on_validation_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._sample_evaluation(trainer, "on_validation_batch_start")

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._sample_evaluation(trainer, "on_validation_batch_end")

    def on_test_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._sample_evaluation(trainer, "on_test_batch_start")

    def on_test_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._sample_evaluation(trainer, "on_test_batch_end")

    def _sample_training(self, trainer: Trainer, hook_name: str) -> None:
        session = session_of(trainer)
        if session.position.closes_window and session.loggers.step_row_due():
            self._sample(trainer, hook_name, session.position.logger_step)

    def _sample_evaluation(self, trainer: Trainer, hook_name: str) -> None:
        if trainer.log_every_n_steps and not trainer.sanity_checking:
            self._evaluated[hook_name] += 1
            if self._evaluated[hook_name] % trainer.log_every_n_steps == 0:
                self._sample(trainer, hook_name, self._evaluated[hook_name] - 1)

    def _sample(self, trainer: Trainer, hook_name: str, step: int) -> None:
        device = trainer.strategy.root_device
        if not trainer.loggers or (self._cpu_stats is False and device.type == "cpu"):
            return
        stats = self._read(trainer.accelerator, device)
        if self._cpu_stats and device.type != "cpu":
            stats = stats | {f"cpu_{key}": value for key, value in self._read(CPUAccelerator(), "cpu").items()}
        row = {f"{type(self).__name__}.{hook_name}/{key}": value for key, value in self._filtered(stats).items()}
        session_of(trainer).loggers.send(row, step=step)

    def _read(self, accelerator: Accelerator, device: Any) -> dict[str, float]:
        if self._patterns is None:
            return accelerator.get_device_stats(device)
        return accelerator.get_all_device_stats(device)

    def _filtered(self, stats: dict[str, float]) -> dict[str, float]:
        """Return the stats that `filter_keys` asks for. The first time, warn of a pattern that matches none."""
        if self._patterns is None:
            return stats
        if not self._kept:
            for pattern in self._patterns:
                if not any(_matches(key, pattern) for key in stats):
                    warnings.warn(
                        f"`DeviceStatsMonitor(filter_keys=...)` holds {pattern!r}, which matches none of this "
                        f"device's keys: {', '.join(stats):.400}",
                        stacklevel=1,
                    )
        for key in stats.keys() - self._kept.keys():
            self._kept[key] = any(_matches(key, pattern) for pattern in self._patterns)
        return {key: value for key, value in stats.items() if self._kept[key]}


def _matches(key: str, pattern: str) -> bool:
    return key == pattern or fnmatchcase(key, pattern)


def _as_patterns(given: Any) -> list[str]:
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise MisconfigurationException(
            f"`DeviceStatsMonitor(filter_keys={given!r:.100})` is not valid. Use one or more keys or patterns."
        )
    return patterns

"""What the loggers for experiment trackers share."""

from __future__ import annotations

import importlib
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.rewinding import Rewindable
from reference_trainer._checkpoint_io.folders import as_local, is_checkpoint, saved_at
from reference_trainer.loggers.logger import Logger

if TYPE_CHECKING:
    from reference_trainer.callbacks import ModelCheckpoint

_SETTINGS = ("monitor", "mode", "save_last", "save_top_k", "save_weights_only")


def client_package(name: str, logger: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"`{logger}` needs `pip install {name}`: {error}", name=name) from error


def as_mapping(params: Any) -> Mapping[Any, Any]:
    return vars(params) if isinstance(params, Namespace) else params or {}


def flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested values under names with slashes."""
    for name, value in values.items():
        if isinstance(value, Mapping | Namespace):
            yield from flattened(as_mapping(value), f"{prefix}{name}/")
        elif isinstance(value, list) and value and all(isinstance(member, Mapping) for member in value):
            yield from flattened(dict(enumerate(value)), f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


class TrackerLogger(Logger, Rewindable):
    """Sends checkpoints too: with `log_model="all"` each as it is saved, and with `True` those kept at the end."""

    LOGGER_JOIN_CHAR = "-"

    def __init__(self, log_model: bool | Literal["all"], prefix: str) -> None:
        super().__init__()
        if log_model not in (False, True, "all"):
            raise MisconfigurationException(f'`log_model` must be `True`, `False` or "all", not {log_model!r}.')
        self._log_model = log_model
        self._prefix = prefix
        self._savers: list[ModelCheckpoint] = []
        self._sent: dict[str, float] = {}

    def after_save_checkpoint(self, checkpoint_callback: ModelCheckpoint) -> None:
        if self._log_model == "all" or (self._log_model and checkpoint_callback.save_top_k == -1):
            self._scan_and_log_checkpoints(checkpoint_callback)
        elif self._log_model and checkpoint_callback not in self._savers:
            self._savers.append(checkpoint_callback)

    def _send_kept_checkpoints(self) -> None:
        while self._savers:
            self._scan_and_log_checkpoints(self._savers.pop(0))

    def _scan_and_log_checkpoints(self, checkpoint_callback: ModelCheckpoint) -> None:
        """Send, oldest first, those of its files that are new or have changed."""
        saver = checkpoint_callback
        scores = {saver.last_model_path: saver.current_score, saver.best_model_path: saver.best_model_score}
        # A ranked file that has been sent stays as it is, and there may be thousands.
        is_fixed = saver.save_top_k == -1
        scores |= {path: score for path, score in saver.best_k_models.items() if not (is_fixed and path in self._sent)}
        settings = {name: getattr(saver, name) for name in _SETTINGS}
        for written, path in sorted((saved_at(path), path) for path in scores if path and is_checkpoint(path)):
            if self._sent.get(path) != written:
                score = scores[path]
                about = {"score": None if score is None else float(score), "original_filename": Path(path).name}
                aliases = ["latest", "best"] if path == saver.best_model_path else ["latest"]
                with as_local(path) as file:
                    self._send_checkpoint(file, about, {type(saver).__name__: settings}, aliases)
                self._sent[path] = written

    def _send_checkpoint(self, file: Path, about: dict[str, Any], saver: dict[str, Any], aliases: list[str]) -> None:
        raise NotImplementedError

    def _prefixed(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        prefix = self._prefix and self._prefix + self.LOGGER_JOIN_CHAR
        return {f"{prefix}{name}": value for name, value in metrics.items()}

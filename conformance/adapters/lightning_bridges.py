"""What it takes to run old Lightning releases on today's Python and torch. Nothing here changes their logic."""

import importlib
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch


class Bridges:
    """Finds out which bridges a release needs, and applies them."""

    def __init__(self, library: ModuleType) -> None:
        self._states = importlib.import_module(f"{library.__name__}.trainer.states")
        # Such a release builds attribute names, and profiler rows, by formatting a stage.
        self._formats_enums_by_value = hasattr(library.LightningDataModule, "_track_data_hook_calls")
        self._loads_objects = "weights_only" not in inspect.signature(library.Trainer.fit).parameters

    def descriptions(self) -> tuple[str, ...]:
        bridges = {
            "String enums format as their values, as they did before Python 3.11.": self._formats_enums_by_value,
            "The suite's own checkpoint is loaded with weights_only=False, as before torch 2.6.": self._loads_objects,
        }
        return tuple(description for description, needed in bridges.items() if needed)

    @contextmanager
    def applied(self, own_folder: Path) -> Iterator[None]:
        """Apply the bridges for the block. Only files in `own_folder` are loaded with their objects."""
        real_load = torch.load

        def load(source: Any, *args: Any, **kwargs: Any) -> Any:
            if Path(getattr(source, "path", None) or getattr(source, "name", "")).is_relative_to(own_folder):
                kwargs["weights_only"] = False
            return real_load(source, *args, **kwargs)

        with ExitStack() as patches:
            if self._formats_enums_by_value:
                for enum in (self._states.TrainerFn, self._states.RunningStage):
                    patches.enter_context(patch.object(enum, "__format__", _format_value))
            if self._loads_objects:
                patches.enter_context(patch.object(torch, "load", load))
            yield


def _format_value(member: Any, specification: str) -> str:
    return format(member.value, specification)

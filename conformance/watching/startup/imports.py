"""Acts when a library has been imported. It runs before a watched program, so it needs only the standard library."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

LIBRARIES = (
    *("torch", "torchmetrics", "pytorch_lightning", "lightning.pytorch", "reference_trainer"),
    *("transformers.trainer", "ignite.engine.engine", "torchtnt.framework"),
)
FOLDER_VARIABLE = "_HOOK_CONFORMANCE_WATCH_FOLDER"
STALL_VARIABLE = "_HOOK_CONFORMANCE_WATCH_STALL"


class AfterImport:
    """A finder for `sys.meta_path`. Importing a library first would fix settings that the program has yet to make."""

    def __init__(self, act: Callable[[str], None]) -> None:
        self._act = act

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in LIBRARIES:
            return None
        later = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        found = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        loader: Any = found and found.loader
        if hasattr(loader, "exec_module") and hasattr(loader, "__dict__"):
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)
                if module.__name__ == name:
                    self._act(name)

            loader.exec_module = exec_module
        return found

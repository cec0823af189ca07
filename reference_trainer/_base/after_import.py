"""Acts on a package that the program may import later, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with the module, now or as soon as it has been imported."""
    if module := sys.modules.get(name):
        action(module)
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    """An import finder that lets the others find one module, and then wraps its loader."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action
        self._is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            found = next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)), None)
        finally:
            self._is_searching = False
        if found is not None and found.loader is not None:
            found.loader = _LoadThenAct(found, found.loader, self._action)
        return found


class _LoadThenAct(Loader):
    """A loader that calls `action` once the real one has run, and leaves no trace of itself on the module."""

    def __init__(self, spec: ModuleSpec, loader: Loader, action: Callable[[ModuleType], None]) -> None:
        self._spec = spec
        self._loader = loader
        self._action = action

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

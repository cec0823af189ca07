"""Lets the trainer and the suite reach this package when the name `spec` means a module of the user's.

Normally nothing changes. Beside a user's own `spec`, this package is loaded as `reference_trainer._spec` or
`conformance._spec`, and the three packages' modules get an `__import__` that sends their `from spec... import` there.
Nobody else's imports are touched. Pickles may carry either private name, so both always lead to the one loaded copy.

This file runs before any of that is in place, so it imports only the standard library.
"""

import builtins
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from types import ModuleType
from typing import Any

_PACKAGES = ("reference_trainer", "conformance")
_PRIVATE_NAMES = tuple(f"{package}._spec" for package in _PACKAGES)
_OUR_FILE = os.path.join(os.path.dirname(__file__), "__init__.py")


def install(package: str, later_folders: Sequence[str] = ()) -> None:
    """Decide, once in a process, what this package is called. `later_folders` will be added to `sys.path`."""
    if any(type(finder).__name__ == SpecFinder.__name__ for finder in sys.meta_path):
        return  # By name, because each package loads its own copy of this file.
    if "spec" in sys.modules:
        origin = getattr(sys.modules["spec"], "__file__", None)
    else:
        origins = (each.origin for each in (_in_folders(later_folders), find_spec("spec")) if each)
        origin = next((each for each in origins if not _is_ours(each)), _OUR_FILE)
    sys.meta_path.insert(0, SpecFinder("spec" if _is_ours(origin) else f"{package}._spec", later_folders))


def _is_ours(origin: str | None) -> bool:
    return origin is not None and os.path.realpath(origin) == os.path.realpath(_OUR_FILE)


def _in_folders(folders: Sequence[str]) -> ModuleSpec | None:
    found = PathFinder.find_spec("spec", folders)
    return found if found and found.origin else None  # A folder without `__init__.py` shadows nothing.


def _is_in(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")


class SpecFinder:
    """Loads this package under the name `home`, and makes its other names aliases of that."""

    def __init__(self, home: str, later_folders: Sequence[str]) -> None:
        self._home = home
        self._later_folders = later_folders
        self._builtins = {**vars(builtins), "__import__": self._import}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        for alias in _PRIVATE_NAMES:
            if alias != self._home and _is_in(name, alias):
                return self._alias(name, alias)
        if self._home == "spec":
            return None
        if name == "spec":
            found = _in_folders([each for each in self._later_folders if each in sys.path])
            found = found or self._found_by_others(name, path)
            return self._alias(name, "spec") if found and _is_ours(found.origin) else found
        if _is_in(name, "spec") and sys.modules.get("spec") is sys.modules.get(self._home):
            return self._alias(name, "spec")
        if name.partition(".")[0] not in _PACKAGES:
            return None
        found = spec_from_file_location(name, _OUR_FILE) if name == self._home else self._found_by_others(name, path)
        if found and found.origin and type(found.loader) is SourceFileLoader:
            found.loader = _LoaderWithBuiltins(name, found.origin, self._builtins)
        return found

    def _found_by_others(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        answers = (finder.find_spec(name, path) for finder in sys.meta_path[sys.meta_path.index(self) + 1 :])
        return next(filter(None, answers), None)

    def _alias(self, name: str, alias: str) -> ModuleSpec | None:
        real = self._home + name.removeprefix(alias)
        return ModuleSpec(name, _Alias(real)) if find_spec(real) else None

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        # Without `fromlist`, it is C code such as `pickle`'s that asks, on the user's behalf.
        if fromlist and level == 0 and _is_in(name, "spec"):
            name = self._home + name.removeprefix("spec")
        return builtins.__import__(name, globals, locals, fromlist, level)


class _LoaderWithBuiltins(SourceFileLoader):
    def __init__(self, name: str, path: str, names: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = names

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


class _Alias(Loader):
    def __init__(self, real: str) -> None:
        self._real = real

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._real)

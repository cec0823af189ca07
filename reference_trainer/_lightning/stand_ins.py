"""Serves the imports of a distribution of Lightning that is not installed."""

import importlib
from collections.abc import Mapping, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class StandIns(Loader):
    """Finds, for each module of the missing packages, one that looks its names up in the target's module."""

    def __init__(self, targets: Mapping[str, str]) -> None:
        """A package comes after its subpackages."""
        self._targets = targets

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        real = self._real_name(name)
        if real is None:
            return None
        if name not in self._targets:
            try:
                importlib.import_module(real)
            except ModuleNotFoundError as error:
                if not f"{real}.".startswith(f"{error.name}."):
                    raise
                return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        real = importlib.import_module(str(self._real_name(module.__name__)))

        def look_up(name: str) -> Any:
            if (inner := f"{module.__name__}.{name}") in self._targets:
                return importlib.import_module(inner)
            try:
                return getattr(real, name)
            except AttributeError:
                advice = " It is not part of the reference trainer: install Lightning, and its own is used."
                is_ours = real.__name__.startswith("reference_trainer")
                raise AttributeError(f"`{module.__name__}` has no `{name}`.{advice * is_ours}") from None

        vars(module).update(__getattr__=look_up, __dir__=real.__dir__)

    def _real_name(self, name: str) -> str | None:
        for package, target in self._targets.items():
            if f"{name}.".startswith(f"{package}."):
                return target + name.removeprefix(package)
        return None

"""Replaces Lightning in the processes that a program starts, such as spawned workers, once they import it.

`replace_lightning` puts this folder on `PYTHONPATH`, and Python imports a `sitecustomize` as it starts.
"""

import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


class _ReplaceOnFirstImport:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in ("lightning", "pytorch_lightning", "lightning_fabric"):
            return None
        sys.meta_path.remove(self)
        if find_spec("reference_trainer"):  # This may be the Python of another environment.
            importlib.import_module("reference_trainer").replace_lightning()
        return find_spec(name)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _ReplaceOnFirstImport())
    # The environment's own `sitecustomize` is hidden by this one, and has to run too.
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != os.path.dirname(__file__)]
    _this = sys.modules.pop(__name__)
    try:
        with suppress(ModuleNotFoundError):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, _this)

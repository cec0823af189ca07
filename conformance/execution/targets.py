"""Finds the adapter that a `--trainer` value names."""

import importlib
import importlib.util
import os
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from conformance.adapter import Adapter
from conformance.contract import AdapterError
from spec.spelling import did_you_mean

ENTRY_POINT_GROUP = "trainer_hookspec.adapters"
SHIPPED = {
    "reference": "conformance.adapters.reference:ReferenceAdapter",
    "lightning": "conformance.adapters.lightning:LightningAdapter",
    "pytorch-lightning": "conformance.adapters.lightning:PyTorchLightningAdapter",
    "ignite": "conformance.adapters.ignite:IgniteAdapter",
    "transformers": "conformance.adapters.transformers:TransformersAdapter",
    "torchtnt": "conformance.adapters.torchtnt:TorchTNTAdapter",
    "skorch": "conformance.adapters.skorch:SkorchAdapter",
    "mmengine": "conformance.adapters.mmengine:MMEngineAdapter",
    "fastai": "conformance.adapters.fastai:FastaiAdapter",
    "keras": "conformance.adapters.keras:KerasAdapter",
}


def locate(target: str) -> tuple[str, str]:
    """Return the module or file, and the class in it. This imports nothing, so a typo is reported at once."""
    known = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)} | SHIPPED
    where, _, name = known.get(target, target).rpartition(":")
    if not where or not name.isidentifier():
        raise AdapterError(
            f"There is no trainer {target!r}.{did_you_mean(target, known)} "
            f"Use one of {', '.join(sorted(known))}, or name an adapter as package.module:Class or file.py:Class."
        )
    if where.endswith(".py") and not Path(where).is_file():
        raise AdapterError(f"There is no file {where}. Give the adapter's path, from {os.getcwd()}.")
    return where, name


def load_adapter(target: str) -> Adapter:
    """Import the target's class, and return an instance of it."""
    where, name = locate(target)
    module = _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    adapter_class: Any = getattr(module, name, None)
    if adapter_class is None:
        raise AdapterError(f"{where} has no `{name}`. Name the adapter's class after the colon.")
    if missing := [method for method in ("describe", "run") if not callable(getattr(adapter_class, method, None))]:
        raise AdapterError(f"`{name}` is not an adapter: it has no `{missing[0]}` method. Add one.")
    adapter: Adapter = adapter_class()
    return adapter


def _import_module(name: str) -> ModuleType:
    sys.path.append(os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    sys.path.append(str(path.resolve().parent))
    found = importlib.util.spec_from_file_location(f"_adapter_{path.stem}", path)
    assert found is not None
    assert found.loader is not None
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module

"""Starts the watcher in each Python process of a watched program, once that process has imported torch.

`hook-conformance watch` puts this folder first on `PYTHONPATH`. The program is then run by Python itself, and ranks
that it starts in any way are watched too.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


def _run(found: Any) -> Any:
    module = importlib.util.module_from_spec(found)
    sys.modules[found.name] = module
    found.loader.exec_module(module)
    return module


def _import_watcher() -> Any:
    """By its place, since the program may have a `conformance` of its own, or another copy of this one."""
    init = os.path.join(_PACKAGE, "__init__.py")
    found = importlib.util.find_spec("conformance")
    is_ours = (
        found is not None and found.origin is not None and os.path.realpath(found.origin) == os.path.realpath(init)
    )
    if is_ours:
        return importlib.import_module("conformance.watching.process")

    def take_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "conformance"}

    users = take_out()
    try:
        _run(importlib.util.spec_from_file_location("conformance", init))
        return importlib.import_module("conformance.watching.process")
    finally:
        if found is not None:
            take_out()
            sys.modules.update(users)


def _start() -> None:
    imports = _run(importlib.util.spec_from_file_location("_watched_imports", os.path.join(_HERE, "imports.py")))
    folder = os.environ[imports.FOLDER_VARIABLE]
    watchers: list[Any] = []

    def act(library: str) -> None:
        try:
            if library == "torch":
                watchers.append(_import_watcher().watch_until_exit(folder, float(os.environ[imports.STALL_VARIABLE])))
            for watcher in watchers:
                watcher.attach(library)
        except Exception as error:  # The program goes on, unwatched.
            if os.path.isdir(folder):
                with open(os.path.join(folder, f"{os.getpid()}.fault"), "w", encoding="utf-8") as file:
                    file.write(ascii(error))

    sys.meta_path.insert(0, imports.AfterImport(act))


if __name__ == "sitecustomize":
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _HERE]
    if sys.version_info >= (3, 11):  # noqa: UP036 (the program may start other Pythons)
        _start()
    if _displaced := importlib.machinery.PathFinder.find_spec("sitecustomize"):
        _run(_displaced)

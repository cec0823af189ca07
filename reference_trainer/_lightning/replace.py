"""Makes the imports of Lightning in a program, and in its libraries, lead to this trainer."""

import os
import sys
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from reference_trainer._base.after_import import after_import
from reference_trainer._base.errors import MisconfigurationException

# What each distribution is imported as, and its package with the `Trainer`.
_TRAINER_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_STARTUP = str(Path(__file__).with_name("startup"))


def replace_lightning() -> None:
    """From now on `lightning`, `lightning.pytorch` and `pytorch_lightning` give this trainer's classes.

    Call it before anything imports them. It also holds in the Python processes that this one starts. Where Lightning
    is installed, its loggers, helpers and the like stay available, and run on this trainer's classes.
    """
    _replace_here()
    folders = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each and each != _STARTUP]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *folders])


@cache
def _replace_here() -> None:
    from reference_trainer._lightning.stand_ins import StandIns  # Here, to keep it out of the package's import time.

    if imported := [name for name in _TRAINER_PACKAGES if name in sys.modules]:
        raise MisconfigurationException(
            f"`{imported[0]}` has been imported already, so the program may hold its classes. Call "
            "`replace_lightning()` before any other import (in a notebook, restart the kernel), or run "
            "`python -m reference_trainer SCRIPT`."
        )
    # The finder that a parent process has asked for would call this function again.
    sys.meta_path[:] = [each for each in sys.meta_path if type(each).__name__ != "_ReplaceOnFirstImport"]
    installed = [name for name in _TRAINER_PACKAGES if _is_installed(name)]
    for name in installed:
        after_import(name, _adopt)
    sys.meta_path.insert(0, StandIns(_targets(installed)))


def _is_installed(name: str) -> bool:
    """A folder of that name, or another project's package, does not count."""
    found = find_spec(name)
    folders = list(found.submodule_search_locations or ()) if found and found.origin else []
    return PathFinder.find_spec("pytorch" if name == "lightning" else "trainer", folders) is not None


def _targets(installed: list[str]) -> dict[str, str]:
    """Where each missing package leads: to Lightning's other distribution if that is there, else straight here."""
    ours = "reference_trainer"
    targets: dict[str, str] = {}
    if "lightning" not in installed:
        trainer, fabric = ("pytorch_lightning", "lightning_fabric") if installed else (ours, ours)
        targets |= {"lightning.pytorch": trainer, "lightning.fabric": fabric, "lightning": trainer}
    if "pytorch_lightning" not in installed:
        trainer, fabric = ("lightning.pytorch", "lightning.fabric") if installed else (ours, ours)
        targets["pytorch_lightning"] = trainer
        if find_spec("lightning_fabric") is None:
            targets["lightning_fabric"] = fabric
    return targets


def _adopt(package: ModuleType) -> None:
    from reference_trainer._lightning.adoption import adopt

    adopt(_TRAINER_PACKAGES[package.__name__])

"""Imported first, so that a user's own `spec` cannot take the place of ours. See `spec/shadowing.py`."""

import os
import re
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

_VARIABLE = "HOOK_CONFORMANCE_USERS_SPEC"
_NAMES = ("spec.py", "spec/__init__.py")
_OURS = Path(__file__).parents[1] / "spec"


def _folders_with_a_spec() -> list[str]:
    """Users' code is loaded later: from the folder of a file on the command line, or from the current one."""
    files = (re.fullmatch(r"(?:--[\w-]+=)?(.+\.py)(?::\w+)?", argument) for argument in sys.argv[1:])
    with suppress(OSError):
        for folder in (*(Path(file[1]).resolve().parent for file in files if file), Path.cwd()):
            if folder != _OURS.resolve().parent and any((folder / name).is_file() for name in _NAMES):
                os.environ[_VARIABLE] = str(folder)  # For pytest's workers, which have another command line.
                break
    return [os.environ[_VARIABLE]] if _VARIABLE in os.environ else []


__path__ = [str(_OURS)]  # By place, since the name may be taken.
import_module(f"{__name__}.shadowing").install("conformance", _folders_with_a_spec())

"""`python -m reference_trainer`: runs a program that was written for Lightning, unchanged, on this trainer."""

import argparse
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from reference_trainer._lightning.replace import replace_lightning


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="python -m reference_trainer",
        usage="%(prog)s (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a program with `lightning` and `pytorch_lightning` leading to the reference trainer. "
        "ARGS go to the program.",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", metavar="SCRIPT | MODULE")
    own = 2 if words[:1] in (["-m"], ["--"]) else 1  # The rest is not parsed, so that it arrives as it was typed.
    given = parser.parse_args(words[:own])
    replace_lightning()
    sys.argv = [given.program, *words[own:]]
    if given.is_module:
        if not _is_module(given.program):
            parser.error(f"there is no module named {given.program!r}")
        runpy.run_module(given.program, run_name="__main__", alter_sys=True)
        return
    if not os.path.exists(given.program):
        parser.error(f"there is no file {given.program!r}")
    if not sys.flags.safe_path:  # Python has put the working folder there, where a script expects its own.
        sys.path[0] = os.path.dirname(os.path.realpath(given.program))
    runpy.run_path(os.path.abspath(given.program), run_name="__main__")


def _is_module(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ImportError as error:
        if error.name and not f"{name}.".startswith(f"{error.name}."):  # One of its packages has failed to import.
            raise
        return False

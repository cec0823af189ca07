"""Works out the command line that runs what the user has named, and its environment."""

import argparse
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from zipfile import is_zipfile

from conformance.report.files import UsageError
from conformance.watching.settings import Settings
from conformance.watching.startup import imports

_PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz")
_SHELL_SUFFIXES = (".sh", ".bash")


class ProgramLaunch(NamedTuple):
    command: list[str]
    script: Path | None = None
    """The file that the user has named, which no report may overwrite."""

    @property
    def title(self) -> str:
        """The program's name for a report. Its arguments are left out, since they may hold secrets."""
        words = self.command[1:] if self.command[0] == sys.executable else self.command
        if words[0] == "-m":
            return words[1]
        scripts = (word for word in words if word.endswith(_PYTHON_SUFFIXES) and os.path.isfile(word))
        return next(scripts, None) or os.fspath(self.script or os.path.basename(words[0]))


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a Python file, or a launcher")


def launch_of(options: argparse.Namespace, command: str) -> ProgramLaunch:
    """Return how to run the program that those arguments name."""
    if options.module:
        return launch_of_module([*options.module, *options.script])
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise UsageError(f"Name the program to {command}: `{command} train.py` or `{command} -m package.train`.")
    return launch_of_script(words)


def environment_of(folder: str, settings: Settings) -> dict[str, str]:
    """Return the program's environment, in which each Python process starts a watcher."""
    path = os.pathsep.join(filter(None, (str(Path(imports.__file__).parent), os.environ.get("PYTHONPATH"))))
    return os.environ | {
        "PYTHONPATH": path,
        imports.FOLDER_VARIABLE: folder,
        imports.SETTINGS_VARIABLE: settings.as_json(),
    }


def launch_of_module(words: list[str]) -> ProgramLaunch:
    name = words[0].partition(".")[0]
    if not (name.isidentifier() and (Path(name).exists() or Path(f"{name}.py").exists() or find_spec(name))):
        raise UsageError(f"There is no module named {words[0]!r}.")
    return ProgramLaunch([sys.executable, "-m", *words])


def launch_of_script(words: list[str]) -> ProgramLaunch:
    """Return how to run a Python file, a launcher that is given by its path, or a command."""
    path = Path(words[0])
    is_plain_folder = path.is_dir() and not (path / "__main__.py").exists()
    if not path.exists() or is_plain_folder:
        if launcher := shutil.which(words[0]):
            return ProgramLaunch([launcher, *words[1:]])
        cause = "it is a folder without a `__main__.py`" if is_plain_folder else "there is no such file or command"
        raise UsageError(f"Cannot run {words[0]}: {cause}.")
    if not path.is_file() or path.suffix in _PYTHON_SUFFIXES:  # A pipe can be read only once.
        return ProgramLaunch([sys.executable, "--", *words], path)
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise UsageError(f"Cannot run {words[0]}: {error.strerror}.") from error
    if _is_python(path, start):
        return ProgramLaunch([sys.executable, "--", *words], path)
    if not os.access(path, os.X_OK):
        raise UsageError(f"Cannot run {words[0]}: it is neither Python nor executable. Try `chmod +x {words[0]}`.")
    located = words[0] if os.path.dirname(words[0]) else os.path.join(os.curdir, words[0])
    shell = [] if start.startswith(b"#!") or b"\0" in start else ["/bin/sh"]  # As a shell does without a first line.
    return ProgramLaunch([*shell, located, *words[1:]], path)


def _is_python(path: Path, start: bytes) -> bool:
    """Return whether a file is for this Python to run."""
    if not start.startswith(b"#!"):
        if b"\0" in start:
            return not os.access(path, os.X_OK) and is_zipfile(path)
        return path.suffix not in _SHELL_SUFFIXES
    interpreter = os.fsdecode(start[2:].partition(b"\n")[0]).split()
    if not any(os.path.basename(word).startswith("python") for word in interpreter):
        return False
    # An environment's own command, such as its `torchrun`, belongs to the Python beside it.
    is_installed_command = os.path.realpath(os.path.dirname(interpreter[0])) == os.path.realpath(path.parent)
    return not (is_installed_command and os.access(path, os.X_OK))

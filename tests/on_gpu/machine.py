"""Whether this machine can run the parts, and what to call it in the summary."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_DESCRIBE = """
import platform, sys
import torch
import conformance.cli, reference_trainer

name = "No card (--device cpu)"
if sys.argv[1] == "cuda":
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device. `--device cpu` runs what needs none.")
    name = f"{torch.cuda.get_device_name(0)}, CUDA {torch.version.cuda}"
print(f"{name}, torch {torch.__version__}, Python {platform.python_version()}")
"""


class Unfit(Exception):
    """No part can run here. The message says why."""


def environment(device):
    """For every process that the command starts."""
    return {
        **os.environ,
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_ADDOPTS": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # The usual `is_available` starts CUDA, which a fork then cannot use.
    }


def require_dependencies(project=ROOT / "pyproject.toml"):
    needed = tomllib.loads(project.read_text(encoding="utf-8"))["project"]["dependencies"]
    if unmet := [each for each in needed if not _is_met(each)]:
        raise Unfit(
            f"These dependencies are missing, or have another version: {shlex.join(unmet)}\n"
            "Install them with pip. Without a network, `pip download` them elsewhere, and install them here with "
            "`pip install --no-index --find-links FOLDER`."
        )


def _is_met(requirement):
    try:
        installed = version(re.match(r"[\w.-]+", requirement)[0])
    except PackageNotFoundError:
        return False
    if not find_spec("packaging"):  # It comes with pytest, which is then reported as missing.
        return True
    from packaging.requirements import Requirement

    return Requirement(requirement).specifier.contains(installed, prereleases=True)


def describe(device, seconds):
    """The card's name and the versions, from a process that has imported the project."""
    command = [sys.executable, "-c", _DESCRIBE, device]
    try:
        done = subprocess.run(command, env=environment(device), capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise Unfit(f"Importing torch and finding the device took over {seconds} s.") from None
    if done.returncode:
        raise Unfit(done.stderr.strip() or f"Importing torch ended with status {done.returncode}.")
    return done.stdout.splitlines()[-1]

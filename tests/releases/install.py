"""Puts a Lightning release in a folder of its own, so that all releases share one torch."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.version import Version

LAST_TO_NEED_LEGACY = Version("2.0.9.post0")
LAST_TO_NEED_PKG_RESOURCES = Version("2.3.3")
# Later versions refuse the releases that ask for "torch>=1.9.*" and the like, even with --no-deps.
LENIENT_PIP = "pip==24.0"
LEGACY_PACKAGES = [
    "absl-py",
    "future",
    "numpy==1.26.4",
    "protobuf",
    "pyDeprecate==0.3.2",
    "six",
    "tensorboard",
    "tensorboardX",
    "torchmetrics==0.11.4",
]


def _install_once(folder, requirements, pip_folder=None):
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            staged = Path(scratch, "packages")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", staged]
            environment = os.environ | ({"PYTHONPATH": str(pip_folder)} if pip_folder else {})
            if subprocess.run([*pip, *requirements], env=environment, check=False).returncode:
                print(f"error: pip could not install {' '.join(requirements)}", file=sys.stderr)
                sys.exit(2)
            staged.rename(folder)
    return folder


def import_path(release, parent):
    """The folders to put first on the path to import this release."""
    legacy = Version(release) <= LAST_TO_NEED_LEGACY
    pip_folder = _install_once(parent / "pip", [LENIENT_PIP]) if legacy else None
    folders = [_install_once(parent / release, [f"pytorch-lightning=={release}"], pip_folder)]
    if legacy:
        folders.append(_install_once(parent / "legacy", LEGACY_PACKAGES))
    if Version(release) <= LAST_TO_NEED_PKG_RESOURCES:
        folders.append(_install_once(parent / "setuptools", ["setuptools<70"]))
    return folders

"""Puts a Lightning release in a folder of its own, so that all releases share one torch."""

import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.version import Version

LAST_TO_NEED_LEGACY = Version("2.0.9.post0")
LAST_TO_NEED_PKG_RESOURCES = Version("2.3.3")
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


def _install_once(folder, requirements):
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            staged = Path(scratch, "packages")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", staged]
            if subprocess.run([*pip, *requirements], check=False).returncode:
                print(f"error: pip could not install {' '.join(requirements)}", file=sys.stderr)
                sys.exit(2)
            staged.rename(folder)
    return folder


def import_path(release, parent):
    """The folders to put first on the path to import this release."""
    folders = [_install_once(parent / release, [f"pytorch-lightning=={release}"])]
    if Version(release) <= LAST_TO_NEED_LEGACY:
        folders.append(_install_once(parent / "legacy", LEGACY_PACKAGES))
    if Version(release) <= LAST_TO_NEED_PKG_RESOURCES:
        folders.append(_install_once(parent / "setuptools", ["setuptools<70"]))
    return folders

"""tox's install command: `pip install`, in an environment that borrows torch from a folder shared by all of them."""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PIP_INSTALL = [sys.executable, "-I", "-m", "pip", "install"]


def install_once(requirement: str, folder: Path) -> None:
    if folder.is_dir():
        return
    # Renamed only when whole, so an interrupted install, or one beside it, is never taken for a finished one.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staged = Path(scratch, "packages")
        subprocess.run([*PIP_INSTALL, "--target", staged, requirement], check=True)
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise


def main(work_dir: str, torch: str, *arguments: str) -> int:
    folder = Path(work_dir, f".{torch.replace('==', '-')}-{sys.implementation.cache_tag}")
    install_once(torch, folder)
    Path(sysconfig.get_path("purelib"), "shared_torch.pth").write_text(f"{folder}\n", encoding="utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        # A package that wants another torch is then a conflict, and not a second copy.
        pin = Path(scratch, "constraints.txt")
        pin.write_text(torch, encoding="utf-8")
        return subprocess.run([*PIP_INSTALL, "--constraint", pin, *arguments], check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

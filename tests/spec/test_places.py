"""Whose code a file is."""

import subprocess
import sys
import zipfile

from spec.profiling.places import is_users


def test_what_pip_has_put_in_a_folder_is_a_library_and_its_neighbours_are_not(tmp_path, monkeypatch):
    wheel = tmp_path / "layers-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("layers/__init__.py", "")
        archive.writestr("layers-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: layers\nVersion: 1\n")
        archive.writestr("layers-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("layers-1.dist-info/RECORD", "layers/__init__.py,,\n")
    folder = tmp_path / "vendor"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-index", "--target", folder, wheel], check=True)
    monkeypatch.syspath_prepend(folder)
    assert not is_users(str(folder / "layers" / "__init__.py"))
    assert is_users(str(folder / "my_model.py"))

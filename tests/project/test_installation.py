"""The package works when installed, away from the checkout."""

import json
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.conftest import ROOT

PACKAGED = ("spec", "reference_trainer", "conformance", "pyproject.toml", "README.md", "LICENSE", ".gitignore")
WHERE = "for name in 'conformance', 'reference_trainer', 'spec': print(__import__(name).__file__)"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_project(folder):
    for name in PACKAGED:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def wheel(project):
    run(sys.executable, "-m", "build", "--outdir", project / "dist", project)
    return next((project / "dist").glob("*.whl"))


def git_url(project):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run("git", *identity, *arguments, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_suite_and_the_library_run_once_installed(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    home = tmp_path / "environment"
    venv.create(home)
    folders = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    python = shutil.which("python", path=folders["scripts"])
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        source(copy_project(tmp_path / "project")),
    )
    script = shutil.which("hook-conformance", path=folders["scripts"])
    # The dependencies are borrowed from this environment, without the checkout that it may point to.
    borrowed = [entry for entry in (*site.getsitepackages(), *sys.path) if any(Path(entry).glob("*.dist-info"))]
    Path(folders["purelib"], "borrowed.pth").write_text("\n".join(borrowed))

    work = tmp_path / "work"
    work.mkdir()
    locations = [Path(line) for line in run(python, "-c", WHERE, cwd=work).splitlines()]
    assert all(location.is_relative_to(home) and location.with_name("py.typed").exists() for location in locations)
    assert "val_loss" in run(python, shutil.copy(ROOT / "docs/examples/first_run.py", work), cwd=work)

    for own_file in ("spec.py", "conformance.py"):
        (work / own_file).write_text("raise RuntimeError('a user file was imported')")
    assert "val_loss" in run(python, "first_run.py", cwd=work)
    run(script, "run", "-n", "2", "-k", "transfer/results", "--json", "report.json", "--html", "report.html", cwd=work)
    assert {result["status"] for result in json.loads((work / "report.json").read_text())["results"]} == {"pass"}

"""A user's own `spec` or `conformance`, beside their program."""

import ast
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from spec import REGISTRY
from tests.conftest import ROOT
from tests.suite.commands import ENVIRONMENT, adapter_file, statuses

TRAIN = """
{imports}
import multiprocessing, pickle, sys, torch
from spec.model import Hook
from conformance.testing import conformance_test


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        return (self.weight * batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def echo(registry, profile):
    assert type(registry) is type(L.Trainer(logger=False).registry)
    assert spec.N_FFT == 512 and profile.rows()


if __name__ == "__main__":
    trainer = L.Trainer(max_steps=1, profiler="simple", logger=False, enable_checkpointing=False)
    trainer.fit(Net(), torch.utils.data.DataLoader(range(2)))
    assert (spec.N_FFT, Hook) == (512, "theirs")
    assert conformance_test.__kwdefaults__["registry"] is trainer.registry
    with open("registry.pickle", "wb") as file:
        pickle.dump(trainer.registry, file)
    child = multiprocessing.get_context("spawn").Process(
        target=echo, args=(trainer.registry, trainer.profiler.snapshot())
    )
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=ENVIRONMENT)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "imports", ["import spec, reference_trainer as L", "import conformance, reference_trainer as L, spec"]
)
def test_each_side_gets_its_own_package_here_and_in_a_spawned_process(imports):
    Path("spec").mkdir()
    Path("spec/__init__.py").write_text("N_FFT = 512")
    Path("spec/model.py").write_text("Hook = 'theirs'")
    Path("train.py").write_text(TRAIN.format(imports=imports))
    python("train.py")
    assert pickle.loads(Path("registry.pickle").read_bytes()) == REGISTRY


def test_the_trainer_imports_neither_of_the_users_files():
    for name in ("spec.py", "conformance.py"):
        Path(name).write_text("raise RuntimeError('imported')")
    python("-c", "import reference_trainer.profilers.__main__")


def test_a_file_that_is_not_on_the_path_leaves_the_name_to_us():
    Path("spec.py").write_text("raise RuntimeError('imported')")
    program = """
from conformance.testing import REGISTRY, Level
import spec.model, spec.generate
from spec.registry import REGISTRY as again
assert spec.REGISTRY is again is REGISTRY and spec.model.Level is Level and spec.generate.Registry is type(REGISTRY)
"""
    python("-P", "-c", program)


@pytest.mark.parametrize(("folder", "command"), [(".", ["-m", "conformance"]), ("sub", ["-P", "-m", "conformance"])])
def test_the_suite_judges_an_adapter_that_imports_its_own_spec(folder, command):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "spec.py").write_text("N_FFT = 512")
    target = adapter_file("from spec import N_FFT", f"{folder}/adapter.py")
    python(*command, "run", "--trainer", target, "-n", "1", "-k", "transfer/results", "--json", "report.json")
    assert set(statuses().values()) == {"pass"}


def test_our_imports_are_of_the_form_that_is_redirected():
    """A package's first file and a `__main__` run with Python's own `__import__`."""
    wrong = []
    for path in (each for name in ("spec", "reference_trainer", "conformance") for each in (ROOT / name).rglob("*.py")):
        package, *inside = path.relative_to(ROOT).parts
        is_plain = package != "spec" and (inside == ["__init__.py"] or path.name == "__main__.py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            names += [node.module or ""] if is_plain and isinstance(node, ast.ImportFrom) else []
            wrong += [f"{path}:{node.lineno}" for name in names if name.partition(".")[0] == "spec"]
    assert not wrong

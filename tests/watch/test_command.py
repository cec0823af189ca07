"""`hook-conformance watch`, in real processes: its files, its exit status, signals, and several ranks."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest

from conformance.checks import all_checks
from conformance.cli import main
from conformance.report.files import read_report
from conformance.watching.checks import all_checks as watched_checks
from spec.profiling.profile import Profile
from tests.conftest import ROOT
from tests.watch import ranks
from tests.watch.helpers import with_status

WATCH = [sys.executable, "-m", "conformance", "watch", "--json", "report.json", "--profile", "profile.json"]
# Without an optimizer, torch need not import its compiler.
LOOP = """
import os, sys, time
assert "torch" not in sys.modules and "numpy" not in sys.modules
import torch
model = torch.nn.Linear(1, 1)
for x in torch.utils.data.DataLoader(torch.ones(4, 1)):
    model(x).sum().backward()
"""


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def backward_passes():
    return {row.name: row.calls for row in Profile.load("profile.json").rows()}["[Torch].backward"]


def test_the_readme_shows_what_the_example_gives():
    Path("known.toml").write_text('[[failure]]\nid = "effects/scheduler_*"\nreason = "Soon."\n')
    files = ["--html", "page.html", "--junitxml", "junit.xml", "--known-failures", "known.toml"]
    ran = run(*WATCH, *files, ROOT / "docs/examples/watch/train.py")
    report, readme = read_report(Path("report.json")), " ".join((ROOT / "README.md").read_text("utf-8").split())
    assert (ran.returncode, report.complete, backward_passes()) == (1, True, 24), ran.stderr
    assert list(with_status(report, "known")) == ["effects/scheduler_steps"]
    assert with_status(report, "fail")["effects/training_mode"].replace(f"{ROOT}/", "").replace("\n", " ") in readme
    assert "goes to waiting for data" in ran.stdout
    assert ElementTree.parse("junit.xml").find("testsuite").get("failures") == "1"
    assert all(text in Path("page.html").read_text("utf-8") for text in ("[Torch].backward", "effects/training_mode"))


def test_a_module_gets_its_arguments_beside_names_like_ours_and_keeps_its_status():
    Path("project").mkdir()
    for name in ("spec", "conformance"):
        Path(f"project/{name}.py").write_text("mine = True")
    ending = "import spec, conformance\nprint(sys.argv[1:], spec.mine, conformance.mine, flush=True)\nos._exit(7)"
    Path("project/train.py").write_text(LOOP + ending)
    entry = "import os, sys; from conformance.cli import main; os.chdir('project'); sys.exit(main())"
    ran = run(
        sys.executable, "-c", entry, "watch", "--profile", "../profile.json", "-m", "train", "--json", "-m", "a b"
    )
    assert (ran.returncode, ran.stdout.splitlines()[0]) == (7, "['--json', '-m', 'a b'] True True"), ran.stderr
    assert backward_passes() == 4


@pytest.mark.parametrize(("number", "send"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)])
def test_an_interrupted_run_gets_both_files_and_one_signal(number, send):
    ending = "try:\n time.sleep(1.5); print(flush=True); time.sleep(99)\nfinally:\n time.sleep(1); print('tidied')"
    Path("train.py").write_text(LOOP + ending)
    with subprocess.Popen([*WATCH, "train.py"], stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        process.stdout.readline()
        send(process.pid, number)
        assert ("tidied" in process.stdout.read()) == (number == signal.SIGINT)
    assert (process.returncode, json.loads(Path("report.json").read_text())["complete"]) == (128 + number, False)
    assert backward_passes() == 4


RANKS = """
    import sys, torch
    from torch.utils import data
    is_sound = sys.argv[1] == "sound"
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    samples = data.TensorDataset(torch.randn(15, 3))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(torch.distributed.get_rank())
    sampler = data.DistributedSampler(samples) if is_sound else data.RandomSampler(samples)
    for epoch in range(2):
        is_sound and sampler.set_epoch(epoch)
        for (x,) in data.DataLoader(samples, 2, sampler=sampler):
            optimizer.zero_grad()
            (model if is_sound else model.module)(x).square().mean().backward()
            optimizer.step()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def test_torchrun_inside_the_command_gives_one_report():
    Path("train.py").write_text(textwrap.dedent(RANKS))
    ran = run(*WATCH, *TORCHRUN, "train.py", "faulty")
    assert ran.returncode == 1, ran.stderr
    assert sorted(with_status(read_report(Path("report.json")), "fail")) == [
        "effects/replicas_equal",
        "fetch/samples_once",
    ]


def test_the_command_inside_torchrun_gives_one_report():
    Path("train.py").write_text(textwrap.dedent(RANKS))
    ran = run(sys.executable, *TORCHRUN, *WATCH[1:], "train.py", "sound")
    assert (ran.returncode, ran.stdout.count("PASSED"), ran.stdout.count("Profile of 2 ranks")) == (0, 1, 1), ran.stderr
    assert {"effects/replicas_equal", "fetch/epoch_told"} <= with_status(
        read_report(Path("report.json")), "pass"
    ).keys()
    assert Profile.load("profile-1.json").rows()


def test_blocks_on_two_ranks_find_just_their_mistakes():
    ran = run(sys.executable, *TORCHRUN, ranks.__file__)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout.splitlines()[-1]) == {name: ids for name, (_, ids) in ranks.PROGRAMS.items()}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Name the program"),
        (["missing.py"], "no such file"),
        (["-m", "missing"], "no module named"),
        (["--json", "train.py", "train.py"], "same file"),
        (["--html", ".", "train.py"], "it is a folder"),
        (["--known-failures", "missing.toml", "train.py"], "missing.toml"),
    ],
)
def test_wrong_usage_is_refused_before_the_program_runs(arguments, cause, capsys):
    Path("train.py").write_text("open('ran', 'w')")
    assert main(["watch", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("ran").exists()


def test_its_checks_are_listed_and_explained_and_share_no_id_with_the_suites(capsys):
    assert main(["explain", "fetch/epoch_told"]) == 0
    assert "set_epoch(epoch)" in capsys.readouterr().out
    assert main(["list", "--watch"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == sorted(watched_checks())
    assert watched_checks().keys().isdisjoint(all_checks(()))

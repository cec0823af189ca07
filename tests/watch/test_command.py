"""`hook-conformance watch`, in real processes: its files, its exit status, signals, and several ranks."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
import torch

from conformance.checks import all_checks
from conformance.cli import main
from conformance.report.files import read_report
from conformance.watching.checks import all_checks as watched_checks
from conformance.watching.records import ProcessRecord, gather
from conformance.watching.startup.imports import FOLDER_VARIABLE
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


def test_a_programs_options_may_begin_like_ours():
    Path("train.py").write_text("import sys; print(*sys.argv[1:])")
    arguments = ["--r", "0.3", "--s=2", "--f", "--help"]
    assert run(*WATCH, "train.py", *arguments).stdout.splitlines()[0].split() == arguments


FORKS = """
import multiprocessing, torch
model = torch.nn.Linear(1, 1).requires_grad_(False)
for _ in range(3):
    child = multiprocessing.get_context("fork").Process(target={target}, args=[torch.ones(1)])
    child.start()
    child.join()
{ending}
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs `fork`.")
@pytest.mark.parametrize(
    ("target", "ending", "status"),
    [("model", "", 0), ("print", "", 1), ("model", "torch.optim.SGD(model.parameters())", 1)],
)
def test_models_in_forks_count_if_no_other_process_has_begun_any_work(target, ending, status):
    Path("train.py").write_text(FORKS.format(target=target, ending=ending))
    ran = run(*WATCH, "train.py")
    assert (ran.returncode, "FAIL outcome/work_done" in ran.stdout) == (status, bool(status)), ran.stdout


@pytest.mark.parametrize(("number", "send"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)])
def test_an_interrupted_run_gets_both_files_and_one_signal(number, send):
    ending = "try:\n time.sleep(4); print(flush=True); time.sleep(99)\nfinally:\n time.sleep(1); print('tidied')"
    Path("train.py").write_text(LOOP + ending)
    with subprocess.Popen([*WATCH, "train.py"], stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        process.stdout.readline()
        send(process.pid, number)
        assert ("tidied" in process.stdout.read()) == (number == signal.SIGINT)
    assert (process.returncode, json.loads(Path("report.json").read_text())["complete"]) == (128 + number, False)
    assert backward_passes() == 4


WAITS = """
import os, select, signal, sys
number = int(sys.argv[1])
number == signal.SIGKILL or signal.signal(number, lambda *_: os.write(1, b"got it\\n"))
sys.argv[2] == "leaves the group" and os.setpgrp()
print(os.getpid(), flush=True)
while not select.select([0], [], [], 0.05)[0]:  # A signal just before a blocking read would wait for its end.
    pass
"""


def start_waiting(number, habit=""):
    Path("train.py").write_text(WAITS)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # A shell's background job ignores SIGQUIT, and the command leaves an ignored signal so.
    before = signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    command = subprocess.Popen([*WATCH, "train.py", str(int(number)), habit], start_new_session=True, **pipes)
    signal.signal(signal.SIGQUIT, before)
    return command, psutil.Process(int(command.stdout.readline()))


@pytest.mark.parametrize(
    ("number", "send", "habit"),
    [
        (signal.SIGQUIT, os.kill, ""),
        (signal.SIGXCPU, os.killpg, ""),
        (signal.SIGINT, os.killpg, "leaves the group"),
    ],
)
def test_a_signal_reaches_the_program_once(number, send, habit):
    command, _ = start_waiting(number, habit)
    send(command.pid, number)
    assert command.stdout.readline() == "got it\n"
    with pytest.raises(subprocess.TimeoutExpired):
        command.wait(0.5)  # A second one would come within this time.
    assert "got it" not in command.communicate(timeout=60)[0]
    assert command.returncode == 1  # It has trained nothing.


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux ends a process with its parent.")
def test_killing_the_command_leaves_no_orphan():
    command, program = start_waiting(signal.SIGKILL)
    with command:
        command.kill()
        assert command.stdout.read() == ""  # It ends once no process has the pipe.
        deadline = time.monotonic() + 60  # A process closes its files before it has ended.
        with suppress(psutil.NoSuchProcess):
            while program.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.01)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("run.sh", '#!/bin/sh\nexec "$PYTHON" train.py "$@"', ["./run.sh"]),
        ("run.sh", '"$PYTHON" train.py "$@"', ["run.sh"]),
        ("train", "#!/usr/bin/env python-that-is-absent\nimport runpy; runpy.run_path('train.py')", ["train"]),
        ("unused", "", [sys.executable, "train.py"]),
    ],
)
def test_a_launcher_is_run_by_its_path(name, text, words, monkeypatch, capfd):
    monkeypatch.setenv("PYTHON", sys.executable)
    Path("train.py").write_text(f"import os, sys; print(sys.argv[1:], {FOLDER_VARIABLE!r} in os.environ)")
    Path(name).write_text(text)
    Path(name).chmod(0o755)
    assert main(["watch", *words, "a b"]) == 1  # It has trained nothing.
    assert "['a b'] True" in capfd.readouterr().out


def test_files_with_the_names_of_the_watchers_imports_are_the_programs_alone():
    for name in ("secrets", "psutil", "tomlkit", "difflib", "yaml"):
        Path(f"{name}.py").write_text(f"print('ran {name}')")
    Path("train.py").write_text(f"import tomlkit\n{LOOP}\nprint('trained')\nimport secrets, difflib, tomlkit")
    ran = run(*WATCH, "train.py")
    assert ran.stdout.partition("\n\n")[0] == run(sys.executable, "train.py").stdout.rstrip()
    assert (ran.returncode, backward_passes()) == (0, 4), ran.stdout


def test_an_installed_package_adds_an_integration():
    files = {
        "my_loop.py": "import torch\ndef fit():\n    torch.ones(1, requires_grad=True).sum().backward()",
        "my_watching.py": """
            from conformance.watching.integration import Integration
            class MyLoop(Integration):
                modules = ("my_loop",)
                def attach(self, module):
                    self.context.position.name_trainer("my loop", "1.0")
        """,
        "my_watching-1.dist-info/METADATA": "Name: my-watching\nVersion: 1",
        "my_watching-1.dist-info/entry_points.txt": "[hook_conformance.integrations]\nmine = my_watching:MyLoop",
    }
    for name, text in files.items():
        Path("installed", name).parent.mkdir(exist_ok=True, parents=True)
        Path("installed", name).write_text(textwrap.dedent(text))
    os.environ["PYTHONPATH"] += os.pathsep + str(Path("installed").resolve())
    Path("train.py").write_text("import my_loop; my_loop.fit()")
    assert "PASSED (my loop 1.0)" in run(*WATCH, "train.py").stdout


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


def test_one_watcher_for_each_task_reports_its_own_rank_and_loses_no_file():
    Path("train.py").write_text(textwrap.dedent(RANKS))
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    tasks = [subprocess.Popen([*WATCH, "train.py", "sound"], env=os.environ | job | {"RANK": rank}) for rank in "01"]
    assert [task.wait(300) for task in tasks] == [0, 0]
    for name in ("report.json", "report-1.json"):
        report = read_report(Path(name))
        assert report.complete
        assert "fetch/epoch_told" in with_status(report, "pass")
        assert "saw 1 of the job's 2 ranks" in with_status(report, "unsupported")["effects/replicas_equal"]


def test_a_record_that_is_larger_than_the_store_takes_arrives(monkeypatch):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    os.environ.update(job, TORCHELASTIC_USE_AGENT_STORE="True")
    large = ProcessRecord(rank=1, faults=[os.urandom(9 * 2**20).hex()])  # It does not compress to under 8 MiB.
    for rank, record in (("1", large), ("0", ProcessRecord())):
        monkeypatch.setenv("RANK", rank)
        gathered = gather([record], 0, succeeded=False)
    assert [record.faults for record in gathered.records] == [[], large.faults]


def test_blocks_on_two_ranks_find_just_their_mistakes():
    ran = run(sys.executable, *TORCHRUN, ranks.__file__)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout.splitlines()[-1]) == {name: ids for name, (_, ids) in ranks.PROGRAMS.items()}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Name the program"),
        (["missing.py"], "no such file"),
        (["."], "folder without"),
        (["run.sh"], "chmod"),
        (["-m", "missing"], "no module named"),
        (["--json", "train.py", "train.py"], "same file"),
        (["--html", ".", "train.py"], "it is a folder"),
        (["--known-failures", "missing.toml", "train.py"], "missing.toml"),
    ],
)
def test_wrong_usage_is_refused_before_the_program_runs(arguments, cause, capsys):
    Path("train.py").write_text("open('ran', 'w')")
    Path("run.sh").write_text("#!/bin/sh\ntouch ran")
    assert main(["watch", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("ran").exists()


def test_its_checks_are_listed_and_explained_and_share_no_id_with_the_suites(capsys):
    assert main(["explain", "fetch/epoch_told"]) == 0
    assert "set_epoch(epoch)" in capsys.readouterr().out
    assert main(["list", "--watch"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == sorted(watched_checks())
    assert watched_checks().keys().isdisjoint(all_checks(()))


def test_the_architecture_pages_check_is_one_file_that_works(tmp_path):
    page = (ROOT / "docs/architecture.md").read_text("utf-8").partition("### Adding a check to the watcher")[2]
    for package in ("conformance", "spec"):
        shutil.copytree(ROOT / package, tmp_path / "copy" / package)
    Path("copy/conformance/watching/checks/has_batches.py").write_text(page.split("```")[1].removeprefix("python"))
    Path("train.py").write_text(LOOP + "list(torch.utils.data.DataLoader([1], 2, drop_last=True))")
    os.environ["PYTHONPATH"] = str(tmp_path / "copy")
    ran = run(*WATCH, "train.py")
    assert list(with_status(read_report(Path("report.json")), "fail")) == ["fetch/has_batches"], ran.stdout
    assert "The epoch trains on nothing." in ran.stdout

"""Jobs under a real SLURM, submitted and interrupted as users and schedulers do it."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from reference_trainer.plugins import SLURMEnvironment
from tests.conftest import ROOT
from tests.slurm.cluster import NODES, Unavailable, running_cluster, wait_for

EXAMPLES = ROOT / "docs/examples/distributed"
SBATCH = EXAMPLES / "train.sbatch"
PROGRAM = Path(__file__).with_name("train.py")
ONE_NODE = ("--nodes=1", "--ntasks-per-node=2")
TWO_NODES = ("--nodes=2", "--ntasks-per-node=1")


@pytest.fixture(scope="module")
def running():
    try:
        with running_cluster() as cluster:
            yield cluster
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture
def cluster(running, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    shutil.copy(PROGRAM, "train.py")
    yield running
    running.cancel_all()


@pytest.fixture(scope="module")
def two_ranks(running, tmp_path_factory):
    """The weights and the log of an uninterrupted job, whose first rank has started the second."""
    folder = tmp_path_factory.mktemp("plain")
    command = f"PYTHONPATH={ROOT} OMP_NUM_THREADS=1 {sys.executable} {PROGRAM} --devices 2"
    job = running.submit("--ntasks=2", f"--chdir={folder}", "--wrap", command, cwd=folder)
    assert running.wait_for_end(job)["JobState"] == "COMPLETED", output(folder)
    return noted("result", job, folder)


def output(folder=Path()):
    return "".join(path.read_text() for path in folder.glob("slurm-*.out"))


def noted(name, job, folder=Path()):
    return [json.loads(line) for line in (folder / f"{name}-{job}.txt").read_text().splitlines()]


def wait_for_pause(cluster, job, restarts=0):
    wait_for(lambda: Path(f"paused-{job}-{restarts}").exists() or cluster.has_ended(job))
    assert not cluster.has_ended(job), output()


def check_end(cluster, job, restarts, steps=12):
    end = cluster.wait_for_end(job)
    assert (end["JobState"], end["Restarts"]) == ("COMPLETED", str(restarts)), output()
    assert noted("steps", job) == list(range(steps))
    assert noted("first", job) == list(range(restarts + 1))
    return noted("result", job)


def test_the_example(cluster):
    shutil.copy(EXAMPLES / "train.py", "train.py")
    assert SBATCH.read_text() in (ROOT / "docs/slurm.md").read_text()
    assert cluster.wait_for_end(cluster.submit(SBATCH))["JobState"] == "COMPLETED", output()
    assert re.findall(r"^  samples +(\S+)$", output(), re.MULTILINE) == ["101"]


def test_a_job_on_two_nodes_is_warned_twice(cluster, two_ranks):
    os.environ["PAUSES"] = "[2, 7]"
    job = cluster.submit(*TWO_NODES, SBATCH)
    for restarts in range(2):
        wait_for_pause(cluster, job, restarts)
        cluster.run("scancel", "--signal=USR1", job)
    assert check_end(cluster, job, restarts=2) == two_ranks
    assert output().count(f"SLURM job {job} is requeued.") == 2
    assert [path.name for path in Path().rglob("*.ckpt")] == ["epoch=2-step=12.ckpt"]
    assert not list(Path().glob("*.finished"))


@pytest.mark.parametrize("partition", ["usual", "gentle"])
def test_a_job_that_is_pre_empted(cluster, two_ranks, partition):
    os.environ["PAUSES"] = "[5]"
    job = cluster.submit(f"--partition={partition}", *ONE_NODE, SBATCH)
    wait_for_pause(cluster, job)
    cluster.submit("--partition=urgent", "--nodes=2", "--exclusive", "--wrap", "true")
    assert check_end(cluster, job, restarts=1) == two_ranks
    assert (f"SLURM job {job} is requeued." in output()) == (partition == "gentle")


def test_a_cancelled_job_saves_and_stays_cancelled(cluster):
    os.environ["PAUSES"] = "[2]"
    job = cluster.submit("--wrap", "srun python train.py")
    wait_for_pause(cluster, job)
    cluster.run("scancel", job)
    end = cluster.wait_for_end(job)
    assert (end["JobState"], end["Restarts"]) == ("CANCELLED", "0")
    assert Path("lightning_logs/version_0/checkpoints/last.ckpt").exists()


def test_a_sharded_job_is_warned_in_its_fit_and_in_its_test(cluster):
    os.environ["STRATEGY"] = "fsdp"
    expected = check_end(cluster, cluster.submit(*ONE_NODE, SBATCH), restarts=0)
    os.environ["PAUSES"] = '[5, "test"]'
    job = cluster.submit(*ONE_NODE, SBATCH)
    for restarts in range(2):
        wait_for_pause(cluster, job, restarts)
        cluster.run("scancel", "--signal=USR1", job)
    assert check_end(cluster, job, restarts=2) == expected
    assert not [*Path().glob("*.finished"), *Path().glob("*.ckpt")]


def test_torchrun_under_srun(cluster, two_ranks):
    os.environ["PAUSES"] = "[5]"
    launcher = "python -m torch.distributed.run --signals-to-handle=SIGTERM,SIGINT,SIGUSR1 --nproc-per-node=2"
    job = cluster.submit("--ntasks-per-node=1", "--wrap", f"srun {launcher} train.py --devices 2")
    wait_for_pause(cluster, job)
    cluster.run("scancel", "--signal=USR1", job)
    assert check_end(cluster, job, restarts=1) == two_ranks


def test_an_array_without_srun_in_one_folder(cluster):
    os.environ["PAUSES"] = "[11]"
    array = cluster.submit("--array=1,2", "--wrap", "exec python train.py")
    wait_for(lambda: len(list(Path().glob("paused-*"))) == 2)
    jobs = [cluster.describe(f"{array}_{index}")["JobId"] for index in (1, 2)]
    for index in (1, 2):
        cluster.run("scancel", "--batch", "--signal=USR1", f"{array}_{index}")
    results = [check_end(cluster, job, restarts=1, steps=24) for job in jobs]

    os.environ["PAUSES"] = "[]"
    job = cluster.submit("--array=2", "--wrap", "python train.py")
    assert results[0] != results[1] == check_end(cluster, job, restarts=0, steps=24)
    assert len(os.listdir("lightning_logs")) == 3


def test_a_job_that_may_not_be_requeued_keeps_its_checkpoint(cluster):
    os.environ["PAUSES"] = "[2]"
    job = cluster.submit("--no-requeue", "--wrap", "srun python train.py")
    wait_for_pause(cluster, job)
    cluster.run("scancel", "--signal=USR1", job)
    assert cluster.wait_for_end(job)["ExitCode"] == "138:0"
    assert "could not be requeued: `scontrol` exited with status 1." in output()
    assert Path(re.search(r"Saved (\S+\.ckpt)\.", output())[1]).exists()


def test_a_mismatch(cluster):
    said = cluster.run("salloc", "--ntasks=2", "srun", "python", "train.py", "--devices", "3", check=False)
    assert said.count("Pass `devices=2, num_nodes=1`") == 2


def test_a_command_in_an_interactive_shell_is_no_task(cluster):
    # The package's root would import torch, which this does not need.
    Path("show.py").write_text(
        "import sys, types\n"
        "sys.modules['reference_trainer'] = package = types.ModuleType('reference_trainer')\n"
        f"package.__path__ = [{str(ROOT / 'reference_trainer')!r}]\n"
        "from reference_trainer._base import slurm\n"
        "print(sys.argv[1], slurm.is_task(), file=open('seen.txt', 'a'))\n"
    )
    typed = "python show.py typed; srun --overlap --ntasks=2 python show.py step; exit\n"
    cluster.run_in_terminal("srun", "--ntasks=2", "--job-name=work", "--pty", "bash", "--norc", typed=typed)
    cluster.run_in_terminal("srun", "--ntasks=2", "--pty", "python", "show.py", "direct")
    cluster.run("salloc", "--ntasks=2", "python", "show.py", "allocation")
    expected = ["typed False", *["step True"] * 2, *["direct True"] * 2, "allocation False"]
    assert Path("seen.txt").read_text().splitlines() == expected


@pytest.mark.parametrize("nodes", ["gpu[01-03,07],x5", "x5,gpu[01-03]", "a[3,7]-b[08-11],c[1-2]", ",".join(NODES)])
def test_the_first_node_is_the_one_that_scontrol_lists_first(cluster, nodes):
    assert (
        SLURMEnvironment.resolve_root_node_address(nodes)
        == cluster.run("scontrol", "show", "hostnames", nodes).split()[0]
    )

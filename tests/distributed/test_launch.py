"""Whole jobs, started as a user would start them."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

import reference_trainer as L
from reference_trainer import MisconfigurationException
from tests.conftest import ROOT
from tests.distributed.forks import HANG, LOOPBACK, LOOPBACK_INTERFACE, on_ranks
from tests.distributed.test_training import by_hand, shards
from tests.programs import Regression, loader, trainer

JOB = Path(__file__).with_name("job.py")
# `torchrun`, whose store would listen on every interface. It shares one that is there already.
TORCHRUN = """
import sys, torch.distributed as dist, torch.distributed.run as run
port, listener = map(int, sys.argv[1:3])
if listener:
    store = dist.TCPStore("127.0.0.1", port, None, True, wait_for_workers=False, multi_tenant=True,
                          master_listen_fd=listener)
run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[3:]])
"""


@pytest.fixture
def start(tmp_path):
    def job_processes():
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("JOB_OF_TEST") == str(tmp_path):
                    yield process

    def start(*arguments, pass_fds=(), **variables):
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "JOB_OF_TEST": str(tmp_path), **variables}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, pass_fds=pass_fds, **output)

    yield start
    for process in job_processes():
        process.kill()


def finish(process):
    """The output ends only when every rank has ended, since they all hold the pipe."""
    output = process.communicate(timeout=HANG)[0]
    return process.returncode, output


def reports():
    return [json.loads(path.read_text()) for path in sorted(Path().glob("rank*.json"))]


def test_the_example_from_plain_python(start):
    status, output = finish(start(ROOT / "docs/examples/distributed/train.py"))
    assert status == 0, output
    assert re.findall(r"^  samples +(\S+)$", output, re.MULTILINE) == ["101"]
    assert float(re.search(r"^  test_loss +(\S+)$", output, re.MULTILINE)[1]) < 1e-4
    assert output.count("Slowest: rank") == 2


def test_two_torchrun_agents_act_as_two_nodes(start):
    with socket.create_server((LOOPBACK, 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        agents = [
            start(
                *("-c", TORCHRUN, port, 0 if node else descriptor, "--nnodes=2", f"--node-rank={node}", JOB, 1, 2, "-"),
                pass_fds=() if node else (descriptor,),
                GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE,
            )
            for node in range(2)
        ]
    for status, output in map(finish, agents):
        assert status == 0, output

    def work():
        torch.distributed.init_process_group("gloo")
        return by_hand(Regression().net, shards(loader(8).dataset), epochs=2)

    expected = on_ranks(work)[0]
    assert [each["prepared"] for each in reports()] == [["once", "on each node"], ["on each node"]]
    for node, report in enumerate(reports()):
        assert (report["weights"], report["node"], report["gathered"]) == (expected, node, [0, 1])
        assert not report["group_at_exit"]
        assert all(address.endswith(LOOPBACK) for address in report["addresses"])


def test_sigterm_to_one_rank_stops_both_and_leaves_a_checkpoint(start):
    Path("job.py").write_text(JOB.read_text())  # A relative path, and a script that changes its folder.
    status, output = finish(start("job.py", 2, 1, "SIGTERM"))
    assert status == 143, output
    assert [(each["steps"], each["prepared"]) for each in reports()] == [(3, ["once", "on each node"]), (3, [])]
    assert torch.load("elsewhere/checkpoints/last.ckpt")["global_step"] == 3


@pytest.mark.parametrize(("rank", "hook"), [(1, "on_train_batch_start"), (0, "setup"), (1, "setup"), (1, "teardown")])
def test_a_schedulers_warning_gives_the_status_that_one_process_would(start, rank, hook):
    sending = f"""
def warn(self, *args, **kwargs):
    if self.global_rank == {rank}:
        os.kill(os.getpid(), signal.SIGUSR1)


Model.{hook} = warn
model = Model()"""
    Path("job.py").write_text(JOB.read_text().replace("model = Model()", sending))
    status, output = finish(start("job.py", 2, 1, "-"))
    assert status == 138, output


def test_the_others_end_when_the_first_rank_is_killed(start):
    Path("job.py").write_text(JOB.read_text().replace("== (1, 2) and ending.", "== (0, 2) and ending."))
    assert finish(start("job.py", 2, 1, "SIGKILL"))[0] == -9


@pytest.mark.parametrize(
    ("ending", "message"),
    [("raise", r"Rank 1 of 2 failed first:(?s:.*)planted in rank 1"), ("SIGKILL", "Rank 1 was killed by signal 9")],
)
def test_a_failure_of_one_rank_ends_the_job(start, ending, message):
    status, output = finish(start(JOB, 2, 1, ending))
    assert status == 1
    assert re.search(message, output), output


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ({"num_nodes": 2}, {}, "needs a launcher"),
        ({"devices": 2, "strategy": L.strategies.DDPStrategy(start_method="clone")}, {}, "start methods"),
        ({"devices": 2, "strategy": L.strategies.SingleDeviceStrategy()}, {}, "for several devices"),
        ({"devices": [0, 0]}, {}, "different indices"),
        ({"devices": "two"}, {}, "a number from 1 up"),
        ({"devices": 2, "strategy": L.strategies.DDPStrategy(process_group_backend="nccl")}, {}, "no 'nccl' backend"),
        ({"devices": 2, "strategy": L.strategies.DDPStrategy(process_group_backend="cuda:gloo")}, {}, "for cpu"),
        ({"strategy": "ddp"}, {"WORLD_SIZE": 2}, "no number for RANK"),
        ({"devices": 2}, {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2, "RANK": 3, "LOCAL_RANK": 1}, "num_nodes=2"),
        ({"strategy": "ddp"}, {"WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 2, "RANK": 0, "LOCAL_RANK": 0}, "every node"),
        ({"devices": 2}, {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "RANK": 0, "LOCAL_RANK": 0}, "MASTER_ADDR"),
        ({"devices": 2}, {"OMPI_COMM_WORLD_SIZE": 2}, "mpirun"),
    ],
)
def test_a_job_that_cannot_work_is_refused(monkeypatch, flags, variables, message):
    monkeypatch.setattr("reference_trainer._distributed.launch._start_others", pytest.fail)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(MisconfigurationException, match=message):
        trainer(**flags).fit(Regression(), loader())


def test_a_prompt_cannot_launch(monkeypatch):
    monkeypatch.setattr("reference_trainer._distributed.launch._start_others", pytest.fail)
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    with pytest.raises(MisconfigurationException, match="Use a script or"):
        trainer(devices=2, strategy="ddp").fit(Regression(), loader())

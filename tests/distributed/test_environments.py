"""The ranks that SLURM's variables and cluster environments describe. `tests/slurm` has the real scheduler."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch
from lightning_fabric.plugins import environments as fabric

import reference_trainer as L
from reference_trainer import MisconfigurationException
from reference_trainer._base import rank_zero
from reference_trainer._distributed.layout import find_layout
from reference_trainer._distributed.rendezvous import connect
from reference_trainer.plugins import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from tests.distributed.forks import LOOPBACK, ddp, on_ranks
from tests.programs import Regression, loader, trainer, weights

BATCH = {"ENVIRONMENT": "BATCH", "SLURM_JOB_ID": 7, "SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
TORCHRUN = {"RANK": 5, "LOCAL_RANK": 2, "WORLD_SIZE": 6, "LOCAL_WORLD_SIZE": 3, "TORCHELASTIC_RUN_ID": "a"}


def task(rank=3, local=1, node=1, size=4, spread="2(x2)", **more):
    names = ("PROCID", "LOCALID", "NODEID", "NTASKS", "STEP_NUM_TASKS", "STEP_TASKS_PER_NODE", "STEP_ID")
    values = (rank, local, node, size, size, spread, 0)
    return BATCH | {f"SLURM_{name}": value for name, value in zip(names, values, strict=True)} | more


def enter(variables):
    os.environ.update({name: str(value) for name, value in variables.items()})


def place(made):
    return made.global_rank, made.local_rank, made.node_rank, made.world_size


@pytest.fixture(autouse=True)
def _first_rank_again():
    yield
    rank_zero.set_rank(0)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu[01-03,07],x5", "gpu01"),
        ("x5,gpu[01-03]", "x5"),
        ("a[3,7]-b[08-11],c[1-2]", "a3-b08"),
        ("gpu-a-[9]", "gpu-a-9"),
        ("host0 host1", "host0"),
    ],
)
def test_the_ranks_meet_on_the_first_node_of_their_step(nodes, first):
    enter({"SLURM_NODELIST": "other[1-9]", "SLURM_STEP_NODELIST": nodes})
    assert SLURMEnvironment().main_address == first
    enter({"MASTER_ADDR": "chosen"})
    assert SLURMEnvironment().main_address == "chosen"


@pytest.mark.parametrize(
    ("variables", "flags", "expected"),
    [
        (task(), {"devices": 2, "num_nodes": 2}, (3, 1, 1, 4)),
        (task(), {"num_nodes": 2}, (3, 1, 1, 4)),
        (task(rank=1, local=0), {"num_nodes": 2}, (1, 0, 1, 4)),  # Dealt out in turn.
        (task(WORLD_SIZE=4, RANK=0), {"num_nodes": 2}, (3, 1, 1, 4)),  # Exported by the batch script.
        (task(SLURM_JOB_NAME="interactive"), {"num_nodes": 2}, (3, 1, 1, 4)),  # `srun` after `salloc`.
        (task(SLURM_NTASKS_PER_NODE=8, SLURM_NNODES=5), {"num_nodes": 2}, (3, 1, 1, 4)),  # A part of the allocation.
        (task(1, 0, 1, 2, "1(x2)") | TORCHRUN, {"num_nodes": 2}, (5, 2, 1, 6)),
        (task(1, 0, 1, 2, "1(x2)") | TORCHRUN, {"num_nodes": 2, "plugins": SLURMEnvironment()}, (5, 2, 1, 6)),
        (TORCHRUN, {"num_nodes": 2, "plugins": TorchElasticEnvironment()}, (5, 2, 1, 6)),
        (task(), {"num_nodes": 2, "plugins": fabric.SLURMEnvironment()}, (3, 1, 1, 4)),
        (task(), {"plugins": LightningEnvironment()}, (0, 0, 0, 1)),
        (task(), {"plugins": fabric.LightningEnvironment(), "devices": 3}, (0, 0, 0, 3)),
        (BATCH | {"WORLD_SIZE": 4}, {}, (0, 0, 0, 1)),
        (BATCH, {"devices": 3}, (0, 0, 0, 3)),
        (BATCH | {"SLURM_STEP_ID": 0xFFFFFFFA, "ENVIRONMENT": ""}, {"devices": 3}, (0, 0, 0, 3)),  # `salloc`'s shell.
        (task(0, 0, 0, 1, "1"), {"devices": 3}, (0, 0, 0, 3)),
        (
            {"LOCAL_RANK": 1, "NODE_RANK": 1},  # Started by hand.
            {"devices": 2, "num_nodes": 2, "plugins": LightningEnvironment()},
            (3, 1, 1, 4),
        ),
        ({}, {"devices": 3, "plugins": SLURMEnvironment()}, (0, 0, 0, 3)),
    ],
)
def test_a_process_finds_its_place(variables, flags, expected):
    enter(variables)
    rank_zero.set_rank(rank_zero._launchers_rank())
    if "plugins" not in flags:
        assert rank_zero.rank_zero_only.rank == expected[0]
    assert place(trainer(**flags)) == expected
    assert rank_zero.rank_zero_only.rank == expected[0]


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        (task(), {"devices": 2}, "Pass `devices=2, num_nodes=2`"),
        (task(), {}, "Pass `devices=2, num_nodes=2`"),
        (task(), {"devices": 4}, "--nodes=1 --ntasks-per-node=4"),
        (task(), {"devices": 1}, "LightningEnvironment"),
        (task(spread="3,1"), {"devices": 2, "num_nodes": 2}, r"have \[3, 1\] tasks"),
        (task(0, 0, 0, 1, "1", SLURM_NTASKS_PER_NODE=1), {"devices": 2}, "Pass `devices=1, num_nodes=1`"),
        (task(local="x"), {"num_nodes": 2}, "no number for SLURM_LOCALID"),
        (BATCH, {"devices": 2, "num_nodes": 2}, "srun --nodes=2 --ntasks-per-node=2"),
        ({}, {"plugins": [SLURMEnvironment(), LightningEnvironment()]}, "only one `ClusterEnvironment`"),
    ],
)
def test_a_mismatch_is_refused(variables, flags, message):
    enter(variables)
    with pytest.raises(MisconfigurationException, match=message):
        trainer(**flags).fit(Regression(), loader())


def test_a_strategy_brings_its_environment():
    enter(task())
    strategy = partial(L.strategies.DDPStrategy, cluster_environment=(environment := LightningEnvironment()))
    made = trainer(strategy=strategy(), devices=3)
    assert (place(made), made.strategy.cluster_environment) == ((0, 0, 0, 3), environment)
    with pytest.raises(MisconfigurationException, match="not both"):
        trainer(strategy=strategy(), plugins=SLURMEnvironment())


def test_a_signal_that_cannot_be_caught_is_refused():
    with pytest.raises(MisconfigurationException, match="requeue_signal"):
        SLURMEnvironment(requeue_signal=signal.SIGKILL)


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (2, 1)])
def test_a_task_takes_the_gpu_that_it_sees(monkeypatch, visible, index):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    enter(task())
    strategy = L.strategies.DDPStrategy(process_group_backend="gloo")
    made = trainer(accelerator="cuda", strategy=strategy, devices=2, num_nodes=2)
    assert (made.strategy.root_device, made.local_rank) == (torch.device("cuda", index), 1)


def test_the_ranks_pass_over_a_port_that_is_another_programs(monkeypatch):
    with socket.create_server((LOOPBACK, 0)) as free:
        monkeypatch.setattr("reference_trainer._distributed.step_store._SPARE_PORTS", [free.getsockname()[1]])
    enter(task(0, 0, 0, 2, "2"))
    first = find_layout(2, 1)
    with socket.create_server((LOOPBACK, 0)) as taken, ThreadPoolExecutor() as threads:
        enter({"MASTER_PORT": taken.getsockname()[1]})
        second = threads.submit(connect, first._replace(rank=1), timedelta(seconds=60))
        taken.settimeout(60)
        with taken.accept()[0] as visitor:
            visitor.sendall(b"step 1.0.0 1\n")  # As another job's rank 0 would.
            assert visitor.recv(1) == b""
        store = connect(first, timedelta(seconds=60))
        store.set("said", "hello")
        assert second.result().get("said") == b"hello"


def test_a_task_that_never_comes_is_an_error():
    enter(task(0, 0, 0, 2, "2", MASTER_PORT=0))
    with pytest.raises(RuntimeError, match="Only 1 of the 2 tasks"):
        connect(find_layout(2, 1), timedelta(seconds=1))


class OwnCluster(ClusterEnvironment):
    creates_processes_externally = True
    main_address = LOOPBACK
    main_port = 0

    def __init__(self, node, port):
        self.node = node
        self.main_port = port
        self.teardowns = 0

    def detect():
        return True

    def world_size(self):
        return 2

    def set_world_size(self, size):
        pass

    def global_rank(self):
        return self.rank

    def set_global_rank(self, rank):
        self.rank = rank

    def local_rank(self):
        return 0

    def node_rank(self):
        return self.node

    def teardown(self):
        self.teardowns += 1


def test_an_environment_of_ones_own_gives_the_ranks():
    def work(is_own):
        flags = {}
        if is_own:
            cluster = OwnCluster(int(os.environ["RANK"]), int(os.environ["MASTER_PORT"]))
            flags = {"plugins": cluster, "num_nodes": 2}
            for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
                del os.environ[name]
        made = trainer(**flags) if is_own else ddp()
        made.fit(model := Regression(), loader())
        return weights(model), place(made), is_own and cluster.teardowns

    expected = on_ranks(partial(work, False))[0][0]
    assert on_ranks(partial(work, True)) == [(expected, (0, 0, 0, 2), 1), (expected, (1, 0, 1, 2), 1)]
    with pytest.raises(MisconfigurationException, match="`OwnCluster` says that this process is rank 0 of 2"):
        trainer(plugins=OwnCluster(0, 0), devices=3)

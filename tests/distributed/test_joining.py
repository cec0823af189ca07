"""How ranks find each other: after restarts, with other back ends, and on other builds of torch."""

import multiprocessing
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from reference_trainer._distributed.layout import Layout
from reference_trainer._distributed.rendezvous import new_attempt, tcp_store
from reference_trainer.strategies import DDPStrategy
from tests.distributed.forks import LOOPBACK, caught, ddp, on_ranks, rank
from tests.programs import Regression, loader, trainer, weights
from tests.trainer.helpers import module

PATIENCE = timedelta(seconds=30)


def fitted_weights(**flags):
    ddp(**flags).fit(model := Regression(), loader())
    return weights(model)


@pytest.mark.parametrize("counts", ["00", "10"])
def test_ranks_meet_after_a_restart_whatever_each_node_has_counted(counts):
    def fails():
        assert "planted" in caught(ddp().fit, module(on_train_end=lambda self: {}["planted"]), loader())

    def works():
        os.environ["TORCHELASTIC_RESTART_COUNT"] = counts[rank()]
        time.sleep(rank() * 0.3)  # Rank 0 first sees what the earlier process has left.
        fitted_weights(strategy=DDPStrategy(timeout=PATIENCE), max_epochs=2)

    def agent():
        """The store outlives the workers, as `torchrun`'s does."""
        statuses = []
        for worker in (fails, works):
            process = multiprocessing.get_context("fork").Process(target=worker)
            process.start()
            process.join()
            statuses.append(process.exitcode)
        return statuses

    assert on_ranks(agent) == [[0, 0]] * 2


def test_a_late_first_rank_shares_no_key_with_an_earlier_attempt():
    store = dist.HashStore()

    def join(number):
        time.sleep(0 if number else 0.1)
        return new_attempt(store, Layout(number, number, 3, 1), PATIENCE).add("arrived", 1)

    with ThreadPoolExecutor(3) as pool:
        assert [sorted(pool.map(join, range(3))) for _ in range(2)] == [[1, 2, 3]] * 2
    with pytest.raises(dist.DistStoreError, match=r"ranks \[1, 2\] have not joined"):
        new_attempt(store, Layout(0, 0, 3, 1), timedelta(seconds=0.05))


def test_a_back_end_for_each_device():
    def work():
        found = []
        for backend in ("gloo", "cpu:gloo", "cpu:gloo,cuda:gloo"):
            found.append(fitted_weights(strategy=DDPStrategy(process_group_backend=backend)))
            dist.destroy_process_group()
        return found

    for plain, *others in on_ranks(work):
        assert others == [plain] * 2


def test_gloo_beside_nccl_is_accepted_where_there_is_nccl(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    assert trainer(devices=2, strategy=DDPStrategy(process_group_backend="cpu:gloo,cuda:nccl")).world_size == 2


def test_a_group_of_the_programs_own_is_used_and_outlives_a_failure():
    def work():
        dist.init_process_group("cpu:gloo")
        error = caught(ddp().fit, module(on_train_end=lambda self: {}["planted"]), loader())
        dist.all_reduce(total := torch.ones(1))
        return "planted" in error, total.item(), fitted_weights()

    first, second = on_ranks(work)
    assert first == second
    assert first[:2] == (True, 2)


def test_send_and_recv_between_two_of_three_ranks_are_no_divergence():
    def on_train_batch_end(self, *args):
        if rank() < 2:
            (dist.recv if rank() else dist.send)(torch.ones(1), 1 - rank())

    errors = on_ranks(lambda: caught(ddp().fit, module(on_train_batch_end=on_train_batch_end), loader(6)), 3)
    assert errors == ["Nothing was raised."] * 3


def without_libuv(real):
    def store(*args, use_libuv=True, **options):
        if use_libuv:
            raise dist.DistStoreError("use_libuv was requested but PyTorch was built without libuv support")
        return real(*args, use_libuv=False, **options)

    return store


def test_a_build_without_libuv(monkeypatch):
    def work():
        dist.TCPStore = without_libuv(dist.TCPStore)
        return fitted_weights()

    first, second = on_ranks(work)
    assert first == second
    monkeypatch.setattr(dist, "TCPStore", without_libuv(dist.TCPStore))
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    host = tcp_store(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    tcp_store(LOOPBACK, port).set("key", "value")
    assert host.get("key") == b"value"

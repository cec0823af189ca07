"""The tests' child processes can train, whatever the test's own process has done on a device."""

import multiprocessing

import torch

from tests.distributed.forks import ddp, on_ranks
from tests.programs import Regression, loader, trainer
from tests.trainer.children import exit_status


def fit(build=trainer):
    (fitted := build()).fit(Regression(), loader())
    return fitted.global_step


def test_after_a_backward_pass_with_a_device_registered():
    def program():
        torch.utils.backend_registration._setup_privateuseone_for_python_backend()
        torch.ones(1, requires_grad=True).sum().backward()
        fork = multiprocessing.get_context("fork").Process(target=fit)
        fork.start()
        fork.join()
        assert fork.exitcode == 1  # As on a machine with a GPU.
        assert exit_status(fit) == 0
        assert on_ranks(lambda: fit(ddp)) == [2, 2]
        trainer().fit(Regression(), torch.utils.data.DataLoader(loader().dataset, num_workers=1))

    assert exit_status(program) == 0

"""The code for several ranks, on a real group of one: NCCL on a card, which refuses two ranks, and gloo on the CPU."""

import os

import pytest
import torch
import torch.distributed as dist

from reference_trainer._distributed.process_groups import count_collectives
from reference_trainer.strategies import DDPStrategy
from tests.distributed.forks import LOOPBACK_INTERFACE, caught, on_ranks
from tests.programs import Regression, loader, trainer, weights, with_hooks

BACKENDS = {"cuda": "nccl", "cpu": "gloo"}


class GroupOfOne(DDPStrategy):
    """The trainer makes no group for one process, so this claims two. The group itself has the true size."""

    def place(self, layout):
        super().place(layout)
        self.world_size = 2


class Sharing(Regression):
    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), on_step=False, on_epoch=True, sync_dist=True)
        return loss


def on_one_rank(work):
    os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    return on_ranks(work, size=1)[0]


def fit(model, device, *, grouped=True, ckpt_path=None, **flags):
    strategy = GroupOfOne(process_group_backend=BACKENDS[device]) if grouped else "single_device"
    flags = {"accumulate_grad_batches": 2, "use_distributed_sampler": False, "max_epochs": 2, **flags}
    fitted = trainer(accelerator=device, devices=1, strategy=strategy, **flags)
    fitted.fit(model, loader(5), loader(2), ckpt_path=ckpt_path)
    return weights(model), {name: value.item() for name, value in fitted.callback_metrics.items()}


def test_training_collectives_and_resuming(device):
    def work():
        seen = {}

        def on_train_epoch_end(self):
            if not self.current_epoch:
                seen["wrapped"] = isinstance(self.trainer.model, torch.nn.parallel.DistributedDataParallel)
                gathered = self.all_gather(torch.arange(3, device=self.device))
                reduced = self.trainer.strategy.reduce(torch.tensor(4.0), reduce_op="max")
                seen["collectives"] = gathered.device.type, gathered.tolist(), reduced.item()
                before = count_collectives(1, but_for=None)
                dist.all_reduce(reduced)
                seen["counted"] = [now - then for now, then in zip(count_collectives(1, None), before, strict=True)]
                self.trainer.save_checkpoint("first.ckpt")

        whole = fit(with_hooks(Sharing, on_train_epoch_end=on_train_epoch_end)(), device)
        resumed = fit(Sharing(), device, ckpt_path="first.ckpt")
        return dist.get_backend(), seen, whole, resumed, fit(Sharing(), device, grouped=False)

    backend, seen, whole, resumed, alone = on_one_rank(work)
    assert backend == BACKENDS[device]
    # The trainer finds ranks that have gone different ways by these counts, which torch keeps privately.
    assert seen == {"wrapped": True, "collectives": (device, [[0, 1, 2]], 4), "counted": [1, int(device == "cuda")]}
    assert resumed == whole
    assert whole[0] == alone[0] != weights(Sharing())
    assert whole[1] == pytest.approx(alone[1])


@pytest.mark.parametrize("own_group", [False, True], ids=["the trainer's group", "the program's group"])
def test_a_failure_is_raised_and_leaves_the_device_usable(device, own_group):
    def on_before_backward(self, loss):
        if self.global_step == 2:
            raise ValueError("planted")

    def work():
        if own_group:
            dist.init_process_group(BACKENDS[device])
        error = caught(fit, with_hooks(Sharing, on_before_backward=on_before_backward)(), device)
        has_group = dist.is_initialized()
        # The program's own NCCL group has been aborted. The trainer makes its own again.
        return error, has_group, fit(Sharing(), device, grouped=not own_group), fit(Sharing(), device, grouped=False)

    error, has_group, again, alone = on_one_rank(work)
    assert error.splitlines() == ["ValueError: planted", "Raised on rank 0 of 1."]
    assert has_group == own_group
    assert again[0] == alone[0]

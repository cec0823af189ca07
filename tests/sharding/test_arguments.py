"""What the sharding strategies refuse, and by which name."""

import subprocess
import sys

import pytest
import torch
from torch.distributed.fsdp import BackwardPrefetch, MixedPrecision, ShardingStrategy

import reference_trainer as L
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer.callbacks import EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging
from reference_trainer.plugins import TorchCheckpointIO
from reference_trainer.strategies import FSDPStrategy, ModelParallelStrategy
from reference_trainer.tuner import Tuner
from tests.distributed.forks import caught, on_ranks
from tests.programs import Regression, loader, trainer
from tests.sharding.programs import Network, alone, assert_close, by_data, fitted, fsdp, sharded


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"use_orig_params": False}, r"use_orig_params=False\)` has no meaning on FSDP2"),
        ({"forward_prefetch": True}, "forward_prefetch=True"),
        ({"backward_prefetch": BackwardPrefetch.BACKWARD_POST}, "backward_prefetch"),
        ({"param_init_fn": print}, "param_init_fn.*`reset_parameters`"),
        ({"mixed_precision": MixedPrecision(keep_low_precision_grads=True)}, "keep_low_precision_grads"),
        ({"mixed_precision": "bf16"}, "mixed_precision='bf16'"),
        ({"auto_wrap_policy": {"Block"}}, "auto_wrap_policy.*a set of layers' classes"),
        ({"sharding_strategy": "ZERO"}, "sharding_strategy='ZERO'.*FULL_SHARD"),
        ({"state_dict_type": "local"}, "state_dict_type='local'"),
        ({"device_mesh": (2, 2)}, r"device_mesh=\(2, 2\).*the 2 ranks"),
        ({"timeout": 5}, r"FSDPStrategy\(timeout=5\)"),
    ],
)
def test_an_argument_without_a_meaning_is_refused_by_name(arguments, message):
    with pytest.raises(MisconfigurationException, match=message):
        trainer(strategy=FSDPStrategy(**arguments), devices=2)


def test_arguments_that_say_what_happens_anyway_are_taken():
    usual = {"use_orig_params": True, "limit_all_gathers": True, "backward_prefetch": BackwardPrefetch.BACKWARD_PRE}
    strategy = FSDPStrategy(sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, **usual)
    assert strategy.sharding_strategy == "SHARD_GRAD_OP"
    assert not isinstance(strategy, L.strategies.DDPStrategy)


@pytest.mark.parametrize(("sizes", "shares"), [((), 1), ((2,), 2), (("auto", 1), 4), ((2, 2), 2)])
def test_the_sizes_of_the_mesh(sizes, shares):
    built = trainer(strategy=ModelParallelStrategy(*sizes), devices=4)
    assert built.distributed_sampler_kwargs == {"num_replicas": shares, "rank": 0}


@pytest.mark.parametrize(("sizes", "message"), [((3,), "=3` times `tensor_parallel_size=1` is not"), ((0,), "=0` is")])
def test_sizes_that_do_not_fit_the_ranks(sizes, message):
    with pytest.raises(MisconfigurationException, match=f"`data_parallel_size{message}"):
        trainer(strategy=ModelParallelStrategy(*sizes), devices=4)


def test_what_cannot_be_done_with_a_sharded_module():
    class Failing(Network):
        def on_train_epoch_end(self):
            raise ValueError("planted")

    class Stale(Network):
        def __init__(self):
            super().__init__()
            self.trained = list(self.head.parameters())

        def configure_optimizers(self):
            return torch.optim.SGD(self.trained)

    def work():
        saving = {"callbacks": ModelCheckpoint(".", save_on_exception=True), "enable_checkpointing": True}
        failed = Failing()
        return [
            caught(sharded(by_data()).fit, Regression(), loader()),
            caught(sharded(by_data(), plugins=type("Own", (TorchCheckpointIO,), {})()).fit, Network()),
            caught(sharded(fsdp(), callbacks=EMAWeightAveraging()).fit, Network()),
            caught(sharded(fsdp(), callbacks=StochasticWeightAveraging(0.1)).fit, Network()),
            caught(sharded(fsdp(), **saving).fit, failed),
            caught(sharded(fsdp()).validate, failed),
            caught(sharded(fsdp()).fit, Stale()),
        ]

    messages = (
        "needs `Regression.configure_model`",
        "A `Own` cannot write sharded checkpoints",
        "`EMAWeightAveraging` cannot run with `FSDPStrategy`",
        "cannot copy a sharded module",
        "cannot be saved after a failure",
        "sharded over a process group that has failed",
        "has `head.weight` as it was before the module was sharded",
    )
    for message, error in zip(messages, on_ranks(work)[0], strict=True):
        assert message in error


def test_a_search_for_the_rate_leaves_a_sharded_module_as_it_was():
    def work():
        running, model = sharded(fsdp(), accumulate_grad_batches=2), Network()
        sweep = Tuner(running).lr_find(model, num_training=4, update_attr=False)
        return len(sweep.results["lr"]), fitted(running, model)

    rates, found = on_ranks(work)[1]
    assert rates == 4
    assert_close(found, fitted(alone(accumulate_grad_batches=2), Network()))


def test_only_a_run_that_shards_imports_torchs_engines():
    program = "import sys, reference_trainer; print([name for name in sys.modules if '.fsdp' in name])"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout == "['reference_trainer.strategies.fsdp']\n"

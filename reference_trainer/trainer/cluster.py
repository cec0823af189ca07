"""How a trainer comes by its cluster environment, and what each call owes to it."""

import os
from typing import Any

import torch

from reference_trainer._distributed import job
from reference_trainer._distributed.environments import ClusterEnvironment, is_environment
from reference_trainer._distributed.layout import choose_environment, is_one_of_several
from reference_trainer.strategies import Strategy
from reference_trainer.trainer.arguments import bad_argument


def take_environment(strategy: Any, plugins: list[Any]) -> tuple[ClusterEnvironment, list[Any]]:
    """Return the environment that is given or found, and the other plugins."""
    given = [plugin for plugin in plugins if is_environment(plugin)]
    if len(given) > 1:
        raise bad_argument("plugins", plugins, "only one `ClusterEnvironment`")
    own = getattr(strategy, "cluster_environment", None)
    if own is not None and not is_environment(own):
        raise bad_argument("strategy", strategy, f"a `ClusterEnvironment` as its `cluster_environment`, not {own!r}")
    if given and own is not None and type(own) is not type(given[0]):
        raise bad_argument("plugins", plugins, "either a `ClusterEnvironment` or the strategy's, not both")
    return choose_environment(given[0] if given else own), [plugin for plugin in plugins if not is_environment(plugin)]


def sees_only_own_gpu(environment: ClusterEnvironment) -> bool:
    """Whether SLURM has hidden the other tasks' GPUs, as under `--gpus-per-task=1`. Each task's is then number 0."""
    return is_one_of_several(environment) and torch.cuda.device_count() == 1


def refuse_lone_fit(strategy: Strategy) -> None:
    """Every task of `srun` would train the same model, and write the same files.

    A trainer for one device may still evaluate, or train beside or after one for all tasks.
    """
    is_in_group = job.has_met() or (torch.distributed.is_available() and torch.distributed.is_initialized())
    if strategy.world_size == 1 and not is_in_group and is_one_of_several(strategy.cluster_environment):
        strategy.cluster_environment.validate_settings(num_devices=1, num_nodes=1)


def tear_down_environment(strategy: Strategy) -> None:
    """One of Lightning's classes removes `WORLD_SIZE`, which the ranks need for as long as they run."""
    size = os.environ.get("WORLD_SIZE")
    strategy.cluster_environment.teardown()
    if size is not None:
        os.environ.setdefault("WORLD_SIZE", size)

"""How the processes of a job come to be: by running the script again, or as children of each call."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from reference_trainer._distributed.launch import is_interactive
from reference_trainer._distributed.layout import launched_as
from reference_trainer.strategies import Strategy
from reference_trainer.trainer.arguments import bad_argument

_BY_PREFIX = {"ddp_spawn": "spawn", "ddp_fork": "fork", "ddp_notebook": "fork"}
_SUFFIXES = ("", "_find_unused_parameters_true", "_find_unused_parameters_false")
_ASKS_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


class StrategyChoice(NamedTuple):
    strategy: Any
    """The trainer's argument, without what a name says of the start method."""
    start_method: str


def read_start_method(given: Any) -> StrategyChoice:
    choice = StrategyChoice(given, getattr(given, "start_method", "popen"))
    if isinstance(given, str):
        named = {
            prefix + suffix: StrategyChoice(f"ddp{suffix}", method)
            for prefix, method in _BY_PREFIX.items()
            for suffix in _SUFFIXES
        }
        if is_interactive() and "fork" in multiprocessing.get_all_start_methods():
            named["auto"] = StrategyChoice("auto", "fork")
        choice = named.get(given.lower(), StrategyChoice(given.lower(), "popen"))
    known = ["popen", *multiprocessing.get_all_start_methods()]
    if choice.start_method not in known:
        raise bad_argument("strategy", given, f"one of the start methods {known}, not {choice.start_method!r}")
    return choice


@contextmanager
def sparing_cuda(start_method: str) -> Iterator[None]:
    """Torch's usual way of looking for GPUs leaves CUDA unusable in this process's forks."""
    is_needed = start_method == "fork" and _ASKS_NVML not in os.environ
    if is_needed:
        os.environ[_ASKS_NVML] = "1"
    try:
        yield
    finally:
        if is_needed:
            del os.environ[_ASKS_NVML]


def has_to_spawn(strategy: Strategy) -> bool:
    """Whether a call in this process has to start its ranks as children. It has not if it is one of them."""
    if strategy.world_size == 1 or strategy.start_method == "popen":
        return False
    return launched_as(strategy.cluster_environment, strategy.num_nodes) is None

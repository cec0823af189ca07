"""Seeds for loader workers under `seed_everything(workers=True)`.

torch derives a worker's seed from the main process's generator, so ranks that are seeded alike would all draw the same
augmentations. These seeds take in the rank too. They equal Lightning's, so that a program's results carry over.
"""

import random
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from reference_trainer._base.randomness import seeds_workers

_MURMUR3_MULTIPLIERS = (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53)
_MMIX_MULTIPLIER = 6364136223846793005


def add_worker_seeding(loaders: Iterable[Any], rank: int) -> None:
    """Have each loader seed its workers, if `seed_everything` has asked for that.

    A loader that has a `worker_init_fn` of its own keeps it, and is left to torch's seeds.
    """
    if seeds_workers():
        for loader in loaders:
            if getattr(loader, "worker_init_fn", False) is None:
                loader.worker_init_fn = partial(seed_worker, rank=rank)


def seed_worker(worker_id: int, rank: int) -> None:
    pass_seed = torch.initial_seed() - worker_id  # torch has added the id to what it drew for this pass.
    for_torch = _successor(_scrambled(pass_seed << 32 | worker_id << 16 | rank))
    high = _successor(for_torch)
    torch.manual_seed(for_torch)
    random.seed(high << 32 | _successor(high))
    np.random.seed(np.random.SeedSequence([pass_seed, worker_id, rank]).generate_state(4))


def _scrambled(number: int) -> int:
    """MurmurHash3's 64-bit finalizer."""
    for multiplier in _MURMUR3_MULTIPLIERS:
        number = (number ^ number >> 33) * multiplier % 2**64
    return number ^ number >> 33


def _successor(number: int) -> int:
    """One step of a linear congruential generator."""
    return (number * _MMIX_MULTIPLIER + 1) % 2**64

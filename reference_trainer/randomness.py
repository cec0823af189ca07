"""Seeding, and keeping the random streams apart."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from reference_trainer.errors import MisconfigurationException

_SEED_VARIABLE = "PL_GLOBAL_SEED"


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed Python, NumPy and torch, and return the seed. Without one, use `PL_GLOBAL_SEED`, else 0.

    Loader workers are seeded whatever `workers` says, because torch derives their seeds from this one.
    """
    given = os.environ.get(_SEED_VARIABLE, 0) if seed is None else seed
    try:
        seed = int(given)
    except (TypeError, ValueError):
        seed = -1
    if not 0 <= seed < 2**32:
        raise MisconfigurationException(f"The seed must be a whole number from 0 to {2**32 - 1}, not {given!r}.")
    os.environ[_SEED_VARIABLE] = str(seed)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if verbose:
        print(f"Seed set to {seed}")
    return seed


@contextmanager
def isolated_randomness(device: torch.device) -> Iterator[None]:
    """Undo whatever the block draws from the global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

"""Seeding, saving the random state, and keeping the random streams apart."""

import os
import random
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from reference_trainer._base.errors import MisconfigurationException

_SEED_VARIABLE = "PL_GLOBAL_SEED"
_WORKERS_VARIABLE = "PL_SEED_WORKERS"
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed Python, NumPy and torch, and return the seed. Without one, use `PL_GLOBAL_SEED`, else 0.

    torch derives the seeds of loader workers from this one. With `workers`, they also differ from rank to rank, in each
    loader that has no `worker_init_fn`.
    """
    given = os.environ.get(_SEED_VARIABLE, 0) if seed is None else seed
    try:
        seed = int(given)
    except (TypeError, ValueError):
        seed = -1
    if not 0 <= seed < 2**32:
        raise MisconfigurationException(f"The seed must be a whole number from 0 to {2**32 - 1}, not {given!r}.")
    os.environ[_SEED_VARIABLE] = str(seed)
    os.environ[_WORKERS_VARIABLE] = "1" if workers else "0"
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if verbose:
        print(f"Seed set to {seed}")
    return seed


def global_seed() -> int:
    """Return the latest seed that `seed_everything` has set, or else 0."""
    return int(os.environ.get(_SEED_VARIABLE, 0))


def seeds_workers() -> bool:
    """Whether the latest `seed_everything` had `workers=True`."""
    return os.environ.get(_WORKERS_VARIABLE) == "1"


def capture(device: torch.device) -> dict[str, Any]:
    """Return the global generators' state, as values that can be compared, and loaded with `weights_only`."""
    version, words, gauss = random.getstate()
    state = {
        "python": (version, array("I", words).tobytes(), gauss),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
        "cpu": as_bytes(torch.get_rng_state()),
    }
    if device.type in ("cuda", "mps"):
        state[device.type] = as_bytes(getattr(torch, device.type).get_rng_state(device))
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    """Put the global generators back to a state from `capture`."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(array("I", words)), gauss))
    np.random.set_state(_with_arrays(state["numpy"]))
    torch.set_rng_state(from_bytes(state["cpu"]))
    if device.type != "cpu" and device.type in state:
        getattr(torch, device.type).set_rng_state(from_bytes(state[device.type]), device)


def is_generator(value: Any) -> bool:
    """Whether it is a generator of Python, NumPy or torch that has a state."""
    return issubclass(type(value), _GENERATORS) and not issubclass(type(value), random.SystemRandom)


def capture_generator(generator: Any) -> Any:
    """Return the state of one generator, as plain values whose types tell its kind."""
    if isinstance(generator, torch.Generator):
        return as_bytes(generator.get_state())
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return _without_arrays(generator.get_state(legacy=False))
    version, words, gauss = random.Random.getstate(generator)
    return version, array("I", words).tobytes(), gauss


def is_generator_state(state: Any) -> bool:
    return isinstance(state, bytes | tuple) or (isinstance(state, dict) and "bit_generator" in state)


def new_generator_for(state: Any) -> Any:
    """Return a generator of the kind that the state is from."""
    if isinstance(state, bytes):
        is_for_cpu = len(state) == len(torch.get_rng_state())
        return torch.Generator("cpu" if is_for_cpu else torch.accelerator.current_accelerator())
    if isinstance(state, tuple):
        return random.Random()
    bits = _BIT_GENERATORS[state["bit_generator"]]()
    if "has_gauss" in state:  # Only NumPy's older class keeps a spare normal value.
        return np.random.RandomState(bits)
    return np.random.Generator(bits)


def restore_generator(generator: Any, state: Any) -> None:
    """Put a generator back to a state from `capture_generator`.

    A state of another kind of generator is passed over: the program has changed.
    """
    if isinstance(generator, torch.Generator) and isinstance(state, bytes):
        generator.set_state(from_bytes(state))
    elif isinstance(generator, np.random.Generator) and isinstance(state, dict):
        generator.bit_generator.state = _with_arrays(state)
    elif isinstance(generator, np.random.RandomState) and isinstance(state, dict):
        generator.set_state(_with_arrays(state))
    elif isinstance(generator, random.Random) and isinstance(state, tuple):
        version, words, gauss = state  # Release 0.1.0 saved the words as a tuple, and not as bytes.
        random.Random.setstate(generator, (version, tuple(array("I", words)), gauss))


def as_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def from_bytes(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _without_arrays(state: Any) -> Any:
    """Return a NumPy generator's state with each array as its bytes and its dtype. `_with_arrays` undoes that."""
    if isinstance(state, dict):
        return {name: _without_arrays(part) for name, part in state.items()}
    if isinstance(state, np.ndarray):
        return state.tobytes(), state.dtype.str
    return state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _with_arrays(part) for name, part in state.items()}
    if isinstance(state, tuple):
        return np.frombuffer(state[0], dtype=state[1])
    return state


@contextmanager
def isolated_randomness(device: torch.device) -> Iterator[None]:
    """Undo whatever the block draws from the global generators."""
    before = capture(device)
    try:
        yield
    finally:
        restore(before, device)


class SetupDraws:
    """What `setup` and `configure_model` have drawn in a search, whose draws are undone while their work stays.

    In the next call, hooks that do their work each time draw the same again. Those that do it only once draw nothing,
    and the generators then have to go to where the search's hooks had left them.
    """

    def __init__(self) -> None:
        self._before: dict[str, Any] | None = None
        self._after: dict[str, Any] = {}

    def note(self, before: dict[str, Any], device: torch.device) -> None:
        """Remember the random state from before those hooks, and the one that they have left."""
        self._before = before
        self._after = capture(device)

    def make_up(self, device: torch.device) -> None:
        """Go to where the search's hooks had left the generators, if the hooks have now run and drawn nothing."""
        if self._before is not None and capture(device) == self._before:
            restore(self._after, device)
        self._before = None

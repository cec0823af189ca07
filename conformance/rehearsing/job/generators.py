"""Reads and sets the states of a process's random generators."""

import pickle
import random
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import torch

from conformance.watching.startup.imports import PRELUDE_MODULE


class Generators:
    """A process's random generators, by name."""

    def __init__(self, own: Mapping[str, Any]) -> None:
        """Take the global generators, and the program's `own` by their names."""
        self._generators = {"torch": torch.default_generator, "random": random, "numpy": np.random}
        if torch.cuda.is_initialized():
            self._generators["torch.cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
        for name, generator in own.items():
            if generator is not torch.default_generator:
                self._generators[f"`{name}`"] = generator

    def digests(self) -> dict[str, int]:
        """Return a digest of each that has been seeded or drawn from."""
        untouched = getattr(sys.modules.get(PRELUDE_MODULE), "untouched", {})
        digests = {name: _digest(_state_of(generator)) for name, generator in self._generators.items()}
        return {
            name: digest
            for name, digest in digests.items()
            if name not in untouched or digest != _digest(untouched[name])
        }

    def keep(self, path: Path) -> None:
        """Write their states to a file, for `restore`."""
        states = {name: _state_of(generator) for name, generator in self._generators.items()}
        plain = {name: state.numpy() if isinstance(state, torch.Tensor) else state for name, state in states.items()}
        path.write_bytes(pickle.dumps(plain))

    def restore(self, path: Path) -> None:
        for name, state in pickle.loads(path.read_bytes()).items():
            generator: Any = self._generators.get(name)
            if isinstance(generator, torch.Generator):
                generator.set_state(torch.from_numpy(state))
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif hasattr(generator, "setstate"):
                generator.setstate(state)
            elif generator is not None:
                generator.set_state(state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _digest(state: Any) -> int:
    if isinstance(state, torch.Tensor):
        state = state.numpy()
    if isinstance(state, np.ndarray):
        return crc32(state.tobytes())
    if isinstance(state, dict):
        state = list(state.values())
    if isinstance(state, list | tuple):
        is_plain = all(type(item) is int for item in state)
        return hash(tuple(state if is_plain else map(_digest, state)))
    return crc32(repr(state).encode())
